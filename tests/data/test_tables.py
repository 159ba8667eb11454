from pathlib import Path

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
