"""Rewrites the tables of docs/results.md from the JSON files in docs/results."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
#: Clean and attacked risk, in percent.
PUBLISHED = {
    "baseline": ("21.39", "78.91"),
    "baseline + confidence": ("", "78.70"),
    "baseline + boundary distance": ("", "77.06"),
    "MC dropout + variance": ("12.51", "17.15"),
    "ensemble + variance": ("10.31", "15.42"),
    "SWAG + variance": ("20.94", "25.95"),
    "variational + variance": ("90.62", "89.69"),
    "multi-head + variance": ("", "19.86"),
    "evidential + vacuity": ("", "21.31"),
}


def read(name):
    return json.loads((DOCS / f"results/{name}.json").read_text())


def measured(key, interval=False):
    def cell(run):
        condition, metric = key.split("/")
        value, low, high = (100 * part for part in run["conditions"][condition]["metrics"][metric].values())
        return f"{value:.2f} ({low:.1f} to {high:.1f})" if interval else f"{value:.1f}"

    return cell


def against_control(study, title, metric):
    pairs = next(each for each in study["comparisons"] if each["condition"].startswith(title))["differences"]

    def cell(run):
        pair = next(p for p in pairs if (p["first"], p["second"], p["metric"]) == ("control", run["name"], metric))
        text = f"{-100 * pair['value']:+.1f} ({-100 * pair['high']:+.1f} to {-100 * pair['low']:+.1f})"
        return (text if pair["verdict"] == "within noise" else f"**{text}**").replace("-", "−")

    return cell


def table(runs, columns):
    rows = [["Run", *columns], ["---"] * (len(columns) + 1)]
    rows += [[run["name"], *(cell(run) for cell in columns.values())] for run in runs]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def clean_columns():
    columns = {"Accuracy": measured("clean/accuracy"), "Deferred": measured("clean/deferral")}
    return columns | {"Risk": measured("clean/risk", True)}


def risks(attack, published=False):
    columns = clean_columns()
    if published:
        columns["Published"] = lambda run: PUBLISHED.get(run["name"], ("", ""))[0]
    columns |= {
        "Attacked: deferred": measured(f"{attack}/deferral"),
        "Attacked: risk": measured(f"{attack}/risk", True),
    }
    if published:
        columns["Attacked: published"] = lambda run: PUBLISHED.get(run["name"], ("", ""))[1]
    return columns


def having(study, condition):
    return [run for run in study["runs"] if condition in run["conditions"]]


def tables():
    published, best, foolbox = read("published"), read("best"), read("foolbox")
    default = having(published, "adaptive")
    attacks = {
        "Transferred": measured("transfer/wrong_answered"),
        "Direct": measured("pgd/wrong_answered"),
        "Adaptive": measured("adaptive/wrong_answered"),
        "Worst case": measured("worst/wrong_answered", True),
        "Direct, 8/255": measured("pgd_eps0.0314/wrong_answered"),
    }
    unfamiliar = {"CIFAR-100: AUROC": measured("ood/auroc"), "CIFAR-100: deferred": measured("ood/deferral")}
    shifts = {
        f"{shift.title()}: {heading}": measured(f"{shift}/{metric}")
        for shift in ("noise", "blur")
        for heading, metric in (("accuracy", "accuracy"), ("deferred", "deferral"))
    }
    differences = {
        "Clean risk": against_control(published, "Clean", "risk"),
        "Transferred risk": against_control(published, "Transferred", "risk"),
        "Adaptive: wrong and answered": against_control(published, "Adaptive", "wrong_answered"),
    }
    scores = {"Risk": measured("clean/risk", True), "Transferred risk": measured("transfer/risk", True)}
    counts = {"Our adaptive attack": "ours", "foolbox: PGD": "untargeted", "foolbox: all ten attacks": "foolbox"}
    counts |= {"Any of them": "either", "Wrong under foolbox, answered or not": "wrong"}
    return {
        "direct": table([r for r in published["runs"] if "transfer" not in r["conditions"]], risks("pgd", True)),
        "their scores": table(
            [run for run in having(published, "transfer") if run["score"] in ("variance", "vacuity")],
            risks("transfer", True),
        ),
        "default score": table(default, risks("transfer")),
        "differences": table(default[1:], differences),
        "scores": table(
            [run for run in published["runs"] if run["name"].startswith("ensemble")],
            scores | {"CIFAR-100: AUROC": measured("ood/auroc")},
        ),
        "attacks": table(default, attacks),
        "elsewhere": table(default, {"ECE": measured("clean/ece")} | unfamiliar | shifts),
        "best": table(having(best, "adaptive"), risks("transfer") | {"ECE": measured("clean/ece", True)}),
        "best attacks": table(having(best, "adaptive"), attacks | {"CIFAR-100: AUROC": measured("ood/auroc")}),
        "fine tuned": table(read("fine_tuned")["runs"], clean_columns() | {"ECE": measured("clean/ece", True)}),
        "foolbox": table(
            [foolbox | {"name": foolbox["run"]}],
            {h: lambda run, key=key: f"{100 * run['counts'][key] / run['rows']:.1f}" for h, key in counts.items()},
        ),
    }


if __name__ == "__main__":
    page = (DOCS / "results.md").read_text()
    for name, text in tables().items():
        page, found = re.subn(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\g<2>", page)
        assert found == 1, f"The page has no place for the table {name!r}."
    (DOCS / "results.md").write_text(page)
