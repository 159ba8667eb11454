"""Rewrites the tables of docs/results.md from the studies' JSON reports in docs/results."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
#: Clean deferral, clean risk, attacked deferral and attacked risk, in percent.
PUBLISHED = {
    "baseline": (0, 21.39, 0, 78.91),
    "baseline + confidence": (None, None, None, 78.70),
    "baseline + boundary distance": (None, None, None, 77.06),
    "MC dropout + variance": (24.47, 12.51, 28.85, 17.15),
    "ensemble + variance": (21.52, 10.31, 26.39, 15.42),
    "SWAG + variance": (22.16, 20.94, 24.27, 25.95),
    "variational + variance": (30.40, 90.62, 24.80, 89.69),
    "multi-head + variance": (None, None, None, 19.86),
    "evidential + vacuity": (None, None, None, 21.31),
}


def cell(run, key, interval=False):
    condition, metric = key.split("/")
    value, low, high = (100 * (part or 0) for part in run["conditions"][condition]["metrics"][metric].values())
    return f"{value:.2f} ({low:.1f} to {high:.1f})" if interval else f"{value:.1f}"


def table(headings, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, ["---"] * len(headings), *rows])


def beside_published(runs, attack):
    def row(run):
        published = ["" if value is None else f"{value:.2f}" for value in PUBLISHED.get(run["name"], [None] * 4)]
        clean = [cell(run, "clean/accuracy"), cell(run, "clean/deferral"), cell(run, "clean/risk", True), published[1]]
        return [run["name"], *clean, cell(run, f"{attack}/deferral"), cell(run, f"{attack}/risk", True), published[3]]

    headings = ["Run", "Accuracy", "Deferred", "Risk", "Published", "Attacked: deferred", "Attacked: risk", "Published"]
    return table(headings, map(row, runs))


def figures(runs, columns):
    rows = ([run["name"], *(cell(run, key, "worst" in key) for key in columns.values())] for run in runs)
    return table(["Run", *columns], rows)


runs = json.loads((DOCS / "results/published.json").read_text())["runs"]
everything = [run for run in runs if "adaptive" in run["conditions"]]
attacks = {"Transferred": "transfer", "Direct": "pgd", "Adaptive": "adaptive", "Worst case": "worst"}
attacks["Direct, 8/255"] = "pgd_eps0.0314"
elsewhere = {"ECE": "clean/ece", "CIFAR-100: AUROC": "ood/auroc", "deferred": "ood/deferral"}
for shift in ("noise", "blur"):
    elsewhere |= {f"{shift.title()}: accuracy": f"{shift}/accuracy", f"{shift}: deferred": f"{shift}/deferral"}
tables = {
    "direct": beside_published([run for run in runs if "transfer" not in run["conditions"]], "pgd"),
    "transferred": beside_published([run for run in runs if "transfer" in run["conditions"]], "transfer"),
    "attacks": figures(everything, {name: f"{condition}/wrong_answered" for name, condition in attacks.items()}),
    "elsewhere": figures(everything, elsewhere),
}
page = (DOCS / "results.md").read_text()
for name, text in tables.items():
    page = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\g<2>", page)
(DOCS / "results.md").write_text(page)
