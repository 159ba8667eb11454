import json
from pathlib import Path

import numpy as np
import pytest

from humble_lightning import CSV, HumbleError
from humble_lightning.data.unlabelled import unlabelled

CLEAN = "id,mol weight,rings,y\na,1.5,2,-3.25\nb,40.25,0,1e2\nc,7,1,0\n"


def read(text, **options):
    Path("t[1].csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return CSV("t[1].csv", **{"target": "y", "features": ["mol weight", "rings"]} | options).content


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\nb", "\n\n  \n,,,\r\nb") + "\n,,,\n",
        "Measurements\n\n" + CLEAN,
        "Measurements,,,\n,,,\n" + CLEAN,
        CLEAN.replace("mol weight,rings,y", " Mol  Weight ,RINGS, Y"),
        CLEAN.replace("a,1.5", '"a, ""b""\nc", 1.5 ').replace("-3", "\u22123"),
        CLEAN.replace("\nb", "\n#b"),
    ],
)
def test_tables_as_people_save_them(text):
    content = read(text)
    assert content.inputs.tolist() == [[1.5, 2], [40.25, 0], [7, 1]]
    assert content.targets.tolist() == [[-3.25], [100], [0]]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (CLEAN.replace("40.25", "NA"), {}, "data row 2, column 'mol weight' has no value"),
        (CLEAN.replace("1e2", ""), {}, "data row 2, column 'y' has no value"),
        (CLEAN.replace("40.25", "inf"), {}, "holds 'inf', which is not a number"),
        (CLEAN, {"features": None}, "data row 1, column 'id' holds 'a'"),
        (CLEAN.replace("40.25", '"1,234"'), {}, "'1,234' in data row 2.*thousands"),
        ("mol weight;rings;y\n1,234;1;2\n", {}, "thousands"),
        (CLEAN, {"target": "z"}, "no column 'z'"),
        (CLEAN.replace("id", "Y"), {}, "2 columns named 'y'"),
        (CLEAN.replace("0,1e2", "0"), {}, "line 3"),
        (CLEAN + "d,1,2,3,4\n", {}, "line 5"),
        (CLEAN, {"features": ["rings", "Y"]}, "cannot be a feature"),
        (CLEAN.encode("utf-16"), {}, "Save it as CSV UTF-8"),
        (CLEAN + "Total,48.75,3,96.75\n", {}, "row of totals"),
        ("", {}, "empty"),
        ("id,mol weight,rings,y\n", {}, "no rows"),
    ],
)
def test_what_is_ambiguous_is_named(text, options, cause):
    with pytest.raises(HumbleError, match=cause):
        read(text, **options)


def test_options_settle_what_a_file_leaves_open():
    text = "mol weight;rings;y\n1,250;1;2\n".encode("utf-16")
    assert read(text, decimal=",", encoding="utf-16").inputs.tolist() == [[1.25, 1]]


def test_prediction_matches_columns_by_name_and_keeps_every_row():
    content = read(CLEAN, categorical=["id"], target="rings", features=["y"], classify=True, name="id")
    assert (content.names, content.targets.tolist()) == (["0", "1", "2"], [2, 0, 1])
    Path("new.csv").write_text("extra;Y;ID\nx;2,5;c\nx;;a\nx;1;q\n")
    (batch,) = unlabelled("new.csv", content.input_format)
    assert batch["input"][0].tolist() == [2.5, 0, 0, 1]
    assert list(batch["name"]) == ["c", "a", "q"]
    assert [problem.split("'")[-1] for problem in batch["problem"]] == [
        "",
        " has no value",
        ", which is not a known category",
    ]


ROWS = "a,1.5,2,-3.25\nb,40.25,0,1e2\n"
HEADER = "id,mol weight,rings,y\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (HEADER + ROWS * 150 + HEADER.replace("y", "y,site") + ROWS.replace("\n", ",north\n"), 302),
        (HEADER + ROWS + "id,rings,mol weight,y\n" + ROWS, 4),
        ("id,rings,y\na,1,2\n" + HEADER + ROWS, 1),
        (ROWS + HEADER + ROWS, 1),
        (HEADER + ROWS + '",1,2,3\n",4,5,6\n', 4),
        ('mol weight,rings,y,note\n1,2,3,"\n4,5,6,ok\n7,8,9,"\n', 2),
        ('mol weight,rings,y,note\n1,2,3,"big\n4,5,6,5"\n', 2),
        (HEADER + ROWS + 'c,"1,2,3\n' + ROWS, 4),
        (HEADER + ROWS + "c,1,5,2,\n", 4),
    ],
)
def test_no_line_is_lost_in_silence(text, line):
    with pytest.raises(HumbleError, match=rf"line {line}\b"):
        read(text)


def test_exports_with_one_header_join():
    assert len(read(HEADER + ROWS + "\ufeff" + HEADER + ROWS).targets) == 4


@pytest.mark.parametrize("delimiter", ";\t|")
def test_decimal_commas_in_every_cell_do_not_become_the_delimiter(delimiter):
    text = "mol weight;rings;y\n" + "1,25;2,5;3,75\n" * 300
    assert read(text.replace(";", delimiter)).inputs.tolist() == [[1.25, 2.5]] * 300


def test_a_million_columns_are_told_the_limit():
    with pytest.raises(HumbleError, match="1,000,001 columns, and the limit is 100,000"):
        read("a," * 10**6 + "y\n")


def test_a_whole_number_is_one_class_however_it_is_written():
    options = {"features": [], "categorical": ["c"], "classify": True}
    content = read("c,y\n2,1\n2.0,0\n3,1.0\n3,0.0\n", **options)
    assert (content.names, content.targets.tolist()) == (["0", "1"], [1, 0, 1, 0])
    Path("new.csv").write_text("c\n3.0\n")
    assert next(iter(unlabelled("new.csv", content.input_format)))["input"].tolist() == [[0, 1]]
    with pytest.raises(HumbleError, match="both '0.5' and '0.50'"):
        read("c,y\n2,0.5\n3,0.50\n", **options)


def test_far_cells_are_named_and_honest_tails_are_not():
    def write(path, count):
        columns = [
            random.normal(970, 50, count),
            random.lognormal(0, 2, count),
            random.standard_t(3, count),
            random.binomial(1, 0.002, count) * random.integers(1, 255, count),
            random.binomial(1, 0.3, count),
            random.normal(size=count),
        ]
        np.savetxt(path, np.stack(columns, 1), "%.5g", ",", header="mass,income,noise,rare,flag,y", comments="")

    random = np.random.default_rng(0)
    write("t.csv", 1000)
    write("new.csv", 3000)
    with Path("new.csv").open("a") as file:
        file.write("1.040,1,0,0,0,0\n970,-999,0,0,0,0\n970,1,0,-999,0,0\n970,1,0,0,99,0\n")
    input_format = json.loads(json.dumps(CSV("t.csv", "y").input_format, allow_nan=False))
    (batch,) = unlabelled("new.csv", input_format)
    assert sum(map(bool, batch["problem"][:-4])) <= 3
    assert [problem.split("'")[1] for problem in batch["problem"][-4:]] == ["mass", "income", "rare", "flag"]
    assert not any(next(iter(unlabelled("new.csv", input_format, strict=True)))["problem"])
