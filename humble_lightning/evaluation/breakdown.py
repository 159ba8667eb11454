"""Figures for each class and each slice, and intervals that count groups of rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from humble_lightning.core.trees import Rows
from humble_lightning.metrics.intervals import Estimate, mean_estimate
from humble_lightning.metrics.shares import design_effect, share_estimate

#: A part fares much worse if its figure is shown to be this many times the rest's, and this far above it.
WORSE_FACTOR = 2.0
WORSE_GAP = 0.1
MOST_NAMED = 3
#: The figures that the check reads, each with its words and whether more is better.
CHECKED = {
    "deferral": ("is deferred", False),
    "misses": ("is answered wrongly", False),
    "set_coverage": ("is covered by its set", True),
}

#: Each row's value between 0 and 1, and which rows count.
type Share = tuple[Tensor, Tensor | slice]


def shares_of(rows: Rows) -> dict[str, Share]:
    """The figures that are a mean of one kept share a row."""
    everything = slice(None)
    shares: dict[str, Share] = {"deferral": (rows["deferred"], everything)}
    if "wrong" in rows:
        shares["risk"] = (rows["wrong"], ~rows["deferred"])
        shares["misses"] = (rows["wrong"] * ~rows["deferred"], everything)
    if "covered" in rows:
        shares["set_coverage"] = (rows["covered"], ~rows["covered"].isnan())
    return shares


def by_part(rows: Rows, parts: Tensor, names: Sequence[str]) -> list[dict[str, Any]]:
    """The ``name``, ``rows`` and ``metrics`` of each part that has rows. ``parts`` indexes ``names``."""
    columns: Rows = {name: rows[name] for name in ("deferred", "wrong", "covered", "group", "mse") if name in rows}
    members = parts.argsort(stable=True).split(parts.bincount(minlength=len(names)).tolist())
    found = []
    for name, chosen in zip(names, members, strict=True):
        if len(chosen):
            own = {column: values[chosen] for column, values in columns.items()}
            metrics = {metric: _estimate(share, own)._asdict() for metric, share in shares_of(own).items()}
            if "mse" in own:
                metrics = {"rmse": _root_mean(own)._asdict()} | metrics
            found.append({"name": name, "rows": len(chosen), "metrics": metrics})
    return found


def by_slice(rows: Rows, names: dict[int, str]) -> list[dict[str, Any]]:
    """``by_part`` for the slices, in the order of their names."""
    codes, parts = rows["slice"].unique(return_inverse=True)
    return sorted(by_part(rows, parts, [names[code] for code in codes.tolist()]), key=lambda part: part["name"])


def counting_groups(estimates: dict[str, Estimate], rows: Rows, done: Sequence[str]) -> dict[str, Estimate]:
    """Intervals for rows that err together within their groups.

    The gate's figures get their own. Any other is widened by the largest design effect among the rows' values, unless
    it is among those that are ``done``. ``group_risk`` is added: the risk with every group weighing the same.
    """
    groups = rows["group"]
    shares = shares_of(rows)
    shares["wrong_answered"] = shares.pop("misses")
    shares |= {"unfamiliar": (rows["unfamiliar"], slice(None))} if "unfamiliar" in rows else {}
    columns = [values for name, values in rows.items() if name in ("error", "nll", "score", "covered")]
    factor = math.sqrt(max(design_effect(values, groups) for values in [rows["wrong"], *columns]))
    widened = {}
    for name, (value, low, high) in estimates.items():
        if name in shares:
            widened[name] = _estimate(shares[name], rows)
        elif name not in done:
            low = value - factor * (value - low)
            high = value + factor * (high - value)
            is_share = name in ("accuracy", "missed", "interval_coverage") or name.startswith("ece")
            is_signed = name in ("nll", "cost", "overconfidence")
            widened[name] = Estimate(value, low if is_signed else max(low, 0.0), min(high, 1.0) if is_share else high)
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    answered = ~rows["deferred"]
    widened["group_risk"] = share_estimate(rows["wrong"][answered], groups[answered], 1 / sizes[numbers][answered])
    return estimates | widened


def much_worse(parts: list[dict[str, Any]], kind: str) -> Iterator[str]:
    """A sentence for each figure, on the parts that fare much worse than all others together."""
    for metric, (words, more_is_better) in CHECKED.items():
        known = [part for part in parts if part["metrics"].get(metric, {}).get("value", math.nan) >= 0]
        rows = sum(part["rows"] for part in known)
        total = sum(part["rows"] * part["metrics"][metric]["value"] for part in known)
        found = []
        for part in known if len(known) > 1 else ():
            own = Estimate(**part["metrics"][metric])
            rest = (total - part["rows"] * own.value) / (rows - part["rows"])
            least, usual = (1 - own.high, 1 - rest) if more_is_better else (own.low, rest)
            if least > max(WORSE_FACTOR * usual, usual + WORSE_GAP):
                figures = f"{own.value:.0%} of its {part['rows']:,} rows, against {rest:.0%} of the others"
                found.append((usual - least, f"The {kind} {part['name']!r} {words} in {figures}."))
        if found:
            more = f" {len(found) - MOST_NAMED} more fare much worse too." if len(found) > MOST_NAMED else ""
            yield " ".join(sentence for _, sentence in sorted(found)[:MOST_NAMED]) + more


def _root_mean(rows: Rows) -> Estimate:
    squares = rows["mse"][rows["mse"].isfinite()].double()
    if not len(squares):
        return Estimate()
    value, *ends = mean_estimate(
        len(squares), float(squares.sum()), float(squares @ squares), 0.0, float(squares.max())
    )
    factor = math.sqrt(design_effect(rows["mse"], rows["group"])) if "group" in rows else 1.0
    return Estimate(*(math.sqrt(max(value + factor * (end - value), 0.0)) for end in (value, *ends)))


def _estimate(share: Share, rows: Rows) -> Estimate:
    values, counted = share
    return share_estimate(values[counted], rows["group"][counted] if "group" in rows else None)
