"""What is done to the test inputs before the Predictor sees them, and under which name."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from humble_lightning.attacks import PGD
from humble_lightning.core.batch import Batch
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.shifts import Shift

ATTACKS = ("transfer", "pgd", "adaptive")


@dataclass(frozen=True)
class Condition:
    """``threat`` is ``clean``, ``shift``, ``ood``, ``worst`` or one of ``ATTACKS``. ``rows`` caps the rows used."""

    name: str
    threat: str
    settings: dict[str, Any] = field(default_factory=dict)
    alter: Callable[[Batch], Inputs] = lambda batch: batch.inputs
    rows: int | None = None


def as_attacks(attacks: PGD | Sequence[PGD]) -> list[PGD]:
    """One attack or several, as a list."""
    listed = [attacks] if isinstance(attacks, PGD) else list(attacks)
    if strays := [attack for attack in listed if not isinstance(attack, PGD)]:
        raise HumbleError(f"attacks takes objects such as PGD(epsilon=2 / 255), not {strays[0]!r}.")
    return listed


def as_shifts(shifts: str | Shift | Sequence[str | Shift]) -> list[Shift]:
    """One shift or several, by name or not, as a list."""
    listed = [shifts] if isinstance(shifts, str | Shift) else shifts
    return [Shift(shift) if isinstance(shift, str) else shift for shift in listed]


def conditions_for(predictor: Predictor, attacks: Sequence[PGD] = (), shifts: Sequence[Shift] = ()) -> list[Condition]:
    """The clean condition first, then one for each budget of each attack and each severity of each shift."""
    conditions = {"clean": Condition("clean", "clean")}
    for attack in attacks:
        attack.prepare(predictor)
        for variant in attack.budgets():
            name = attack_name(variant.condition, variant.settings(), conditions)
            alter = functools.partial(_attacked, variant, predictor)
            conditions[name] = Condition(name, variant.condition, variant.settings(), alter, variant.rows)
    for shift in shifts:
        shift.check_task(predictor.task)
        for severity in shift.severities:
            is_middle = severity == shift.severities[len(shift.severities) // 2]
            name = shift.name if is_middle else f"{shift.name}_{severity}"
            settings = {"shift": shift.name, "severity": severity}
            conditions[name] = Condition(name, "shift", settings, functools.partial(_shifted, shift, severity))
    return list(conditions.values())


def attack_name(threat: str, settings: dict[str, Any], taken: Collection[str]) -> str:
    """The first of its kind has the plain name; later ones add their norm and budget."""
    norm = "_l2" if settings["norm"] == "l2" else ""
    detailed = f"{threat}{norm}_eps{settings['epsilon']:.3g}"
    numbered = (f"{detailed}_{number}" for number in range(2, len(taken) + 2))
    return next(name for name in (threat, detailed, *numbered) if name not in taken)


def _attacked(attack: PGD, predictor: Predictor, batch: Batch) -> Inputs:
    return attack(predictor, batch.inputs if batch.kept is None else batch, batch.target)


def _shifted(shift: Shift, severity: int, batch: Batch) -> Inputs:
    return shift(batch.inputs, severity)
