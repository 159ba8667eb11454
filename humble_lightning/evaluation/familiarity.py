"""Fits a Predictor's detector of unfamiliar inputs: its score on training rows, and its threshold on others."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import conformal_quantile
from humble_lightning.core import features
from humble_lightning.core.batch import Batch
from humble_lightning.core.features import Reading
from humble_lightning.core.novelty import Detector, NoveltyScore
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.tags import lots
from humble_lightning.core.trees import Inputs, Rows, join_rows, take_rows, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.methods.laplace_heads import find_head
from humble_lightning.scores import novelty_class

#: The most training rows that are read, and the fewest that will do.
BANK_ROWS = 10_000
LEAST_ROWS = 20
#: Without training rows, this share of the calibration rows stands in for them, and calibrates nothing.
STAND_IN_SHARE = 1 / 3


def feature_layer(predictor: Predictor, inputs: Inputs) -> tuple[str | None, bool]:
    """The layer that gives the prediction; else the last linear one to see each row; ``None`` if there is neither.

    Returns:
        Its name, and whether its outputs are the logits of one label a row.
    """
    network = predictor.draws.network
    task = predictor.task
    inputs = network.architecture.batch(predictor.placed(inputs)).sample(3)
    candidates = features.layers_over_rows(predictor.draws, inputs)
    is_categorical = task.likelihood == "categorical"
    with suppress(HumbleError):
        if (name := find_head(network, task, inputs).name) in candidates:
            return name, is_categorical
    if candidates and candidates[-1]:
        return candidates[-1], False
    # The module is a single layer, or gives stored outputs. Logarithms of probabilities all have one energy.
    outputs = features.read(predictor.draws, None, inputs).logits
    are_logits = is_categorical and task.output == "logits" and bool(outputs.logsumexp(1).abs().max() > 1e-3)
    return candidates[-1] if candidates else None, are_logits


def start_detector(predictor: Predictor, old: Predictor, inputs: Inputs, training: Iterable[Batch] | None) -> None:
    """Gives ``predictor`` its detector: the old one's, one fitted on ``training``, or one that is yet to be."""
    if (aim := predictor.aims.novelty) is None:
        return
    kind = novelty_class(aim.score, predictor.task)
    former = old.detector
    if training is None and former and type(former.score) is kind and not former.from_calibration:
        predictor.detector = copy.deepcopy(former)
        return
    layer, has_logits = feature_layer(predictor, inputs)
    if kind.needs_logits and not has_logits:
        raise HumbleError(f"The novelty score {kind.kind!r} needs a last layer that gives logits. Choose another.")
    detector = Detector(layer, has_logits)
    if kind.needs_logits:
        detector.score = kind.fit(Reading(torch.empty(0), torch.empty(0)), torch.empty(0))
    elif training is not None:
        detector.score = _fitted(predictor, detector, join_rows(list(_read(predictor, layer, training))))
    detector.from_calibration = detector.score is None
    predictor.detector = detector.to(predictor.device)


def fit_on_calibration(predictor: Predictor, rows: Rows, identities: Tensor) -> Rows:
    """Fits the score on some of the calibration rows, which hold their ``Reading``. Returns the others, scored."""
    assert predictor.detector is not None
    standing_in = lots(identities, "novelty") < min(STAND_IN_SHARE, BANK_ROWS / len(identities))
    bank = take_rows(rows, standing_in)
    score = _fitted(predictor, predictor.detector, bank | {"classes": _classes(predictor, bank["target"])})
    rest = take_rows(rows, ~standing_in)
    rest["novelty"] = score(Reading(rest.pop("features"), rest.pop("logits")))
    predictor.detector.score = score.to(predictor.device)
    return rest


def fit_threshold(predictor: Predictor, rows: Rows) -> list[str]:
    """So that a new familiar row is flagged with at most the chance asked for. Returns notes for the user."""
    aims = predictor.aims
    if predictor.detector is None or aims.novelty is None:
        return []
    rate = aims.novelty.rate
    if aims.max_risk is None and aims.deferral_cost is None:
        rate = min(rate, aims.share)
    threshold = conformal_quantile(rows["novelty"], 1 - rate, rows.get("group"))
    # A little higher, so that rows tied at it pass in any precision.
    predictor.detector.threshold = threshold + 1e-5 * abs(threshold)
    if threshold < math.inf or not rate:
        return []
    needed = f"{math.ceil(1 / rate) - 1} {'groups' if 'group' in rows else 'rows'}"
    return [f"No input is flagged as unfamiliar: a rate of {rate:.1%} needs {needed} for its threshold alone."]


def thinned(batches: Iterable[Batch], loader: Any) -> Iterator[Batch]:
    """About ``BANK_ROWS`` rows from all over a loader, which may be sorted by class; of a stream, its first."""
    share = 1.0
    with suppress(AttributeError, TypeError):
        share = BANK_ROWS / len(loader.dataset)
    generator = torch.Generator().manual_seed(0)
    wanted = BANK_ROWS if share >= 1 else math.inf
    for batch in batches:
        if len(batch := batch.take(torch.rand(len(batch), generator=generator) < share)):
            yield batch
        if (wanted := wanted - len(batch)) <= 0:
            return


def _read(predictor: Predictor, layer: str | None, batches: Iterable[Batch]) -> Iterator[Rows]:
    for batch in batches:
        batch, _ = predictor.task.labelled(batch)
        if len(batch):
            reading = features.read(predictor.draws, layer, predictor.placed(batch.inputs))
            yield to_device(batch.select(reading._asdict() | {"classes": _classes(predictor, batch.target)}), "cpu")


def _classes(predictor: Predictor, target: Tensor) -> Tensor:
    """A training target may be soft, or one-hot."""
    target = target.reshape(len(target), -1)
    if predictor.task.likelihood != "categorical":
        return torch.zeros(len(target), dtype=torch.int64)
    return target.argmax(1) if target.shape[1] > 1 else target[:, 0].float().round().long()


def _fitted(predictor: Predictor, detector: Detector, rows: Rows) -> NoveltyScore:
    assert predictor.aims.novelty is not None
    rows = take_rows(rows, rows["features"].isfinite().all(1))
    if (count := len(rows["classes"])) < LEAST_ROWS:
        raise HumbleError(f"Novelty needs {LEAST_ROWS} familiar rows to compare with, and has {count}. Pass training=.")
    logits = rows["logits"] if detector.has_logits else rows["logits"][:, :0]
    kind = novelty_class(predictor.aims.novelty.score, predictor.task)
    return kind.fit(Reading(rows["features"], logits), rows["classes"])
