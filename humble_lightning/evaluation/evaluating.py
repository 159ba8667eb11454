"""Measures a Predictor on a loader, without Lightning."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from humble_lightning.attacks import PGD
from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.aims import Aims
from humble_lightning.core.predictor import Predictor
from humble_lightning.evaluation.conditions import as_attacks, as_shifts
from humble_lightning.evaluation.evaluator import Evaluator, unfamiliar_rows
from humble_lightning.evaluation.leaks import check_test_rows
from humble_lightning.evaluation.reading import batches_for, peek, uncalibrated, with_tensors
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.shifts import Shift

NOT_CALIBRATED = "The model was not calibrated, so it defers nothing and has no intervals. Pass it to calibrate first."


@torch.no_grad()
def evaluate(
    predictor: Predictor | nn.Module,
    loader: Iterable[Any],
    *,
    attacks: Sequence[PGD] = (),
    shifts: Sequence[str | Shift] = (),
    ood: Iterable[Any] | None = None,
    name: str | None = None,
    adapter: Adapter | Callable[[Any], Any] | None = None,
    task: str | None = None,
    output: str | None = None,
    ignore_index: int | None = None,
    trust_split: bool = False,
    groups: Any = None,
    slices: Any = None,
    reference: Predictor | None = None,
) -> Results:
    """Measures a Predictor as it is, on clean rows and under each attack and shift.

    Args:
        predictor: A Predictor, or a trained module, which is measured without a gate.
        loader: Batches of rows that neither trained nor calibrated it.
        attacks: Attacks to test under.
        shifts: Corruptions to test under, by name or as ``Shift``.
        ood: Batches of unfamiliar inputs.
        name: What reports call this run. The module's class by default.
        adapter: As for ``calibrate``.
        task: As for ``calibrate``.
        output: As for ``calibrate``.
        ignore_index: The target of rows that have no label, for a module.
        trust_split: Go on even if many of the rows calibrated this Predictor.
        groups: As for ``calibrate``, whose setting a Predictor keeps unless it is a function. Intervals count groups.
        slices: The same, for the parts that get figures of their own, such as sites.
        reference: A Predictor to compare with, such as HMC's, by ``total_variation`` and ``agreement``.

    Returns:
        The results, of which ``results["clean/risk"]`` is one figure. Nothing is written.

    >>> rows = [(torch.eye(2), torch.tensor([0, 0]))]
    >>> evaluate(nn.Identity(), rows)["clean/accuracy"]
    0.5
    """
    declared = as_adapter(
        adapter, task=task, output_kind=output, ignore_index=ignore_index, groups=groups, slices=slices
    )
    first, loader = peek(with_tensors(loader), "evaluation")
    if not isinstance(predictor, Predictor):
        predictor = uncalibrated(predictor, declared, first, Aims())
    evaluator = Evaluator(predictor, as_attacks(attacks), as_shifts(shifts), reference)
    for batch in batches_for(predictor, loader, declared, "test"):
        evaluator.update(batch.to(predictor.device))
    unfamiliar = None if ood is None else unfamiliar_rows(predictor, batches_for(predictor, ood, declared, None))
    name = name or type(predictor.draws.network.architecture.module).__name__
    results = evaluator.results(unfamiliar=unfamiliar, name=name, stage="test", step=0)
    results.warn("overlap", check_test_rows(results.rows["clean"], predictor, trust_split))
    if "calibration" not in predictor.info:
        results.warn("calibration", [NOT_CALIBRATED])
    return results
