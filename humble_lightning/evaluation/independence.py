"""Signs that calibration rows are no independent sample, on which no guarantee holds."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, WeightedRandomSampler

from humble_lightning.core.batch import Batch
from humble_lightning.core.trees import tensors_in

#: Independent rows look like neighbours in about 1 of 4,000 samples.
LARGEST_Z = 3.5
EXAMINED_ROWS = 50_000
LARGEST_REPEATED_SHARE = 0.05
#: Rows of this many numbers are not equal by chance.
RICH_ROW = 32

_NO_GUARANTEE = "No guarantee is claimed:"
_USE_GROUPS = "If several rows come from one source, such as a patient, name it with groups=."
GROUPS_LOST = f"{_NO_GUARANTEE} this predictor was calibrated with groups, and these rows have none. Pass groups=."


def sampler_doubt(loader: Any) -> str | None:
    """Whether a loader draws its rows with replacement, or with weights."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    repeats = False
    if isinstance(sampler, RandomSampler):
        repeats = sampler.replacement or sampler.num_samples > len(sampler.data_source)
    listed = [getattr(sampler, "indices", sampler), getattr(getattr(loader, "dataset", None), "indices", None)]
    for indices in (each for each in listed if isinstance(each, list | tuple | Tensor)):
        repeats = repeats or len(torch.as_tensor(indices).unique()) < torch.as_tensor(indices).numel()
    if repeats or isinstance(sampler, WeightedRandomSampler):
        return f"{_NO_GUARANTEE} the calibration loader repeats or reweights rows. Give each row once. {_USE_GROUPS}"
    return None


def repeats_doubt(fingerprints: Tensor, first: Batch) -> str | None:
    """Whether equal rows are copies. In a table of few values they are natural, unless all come equally often."""
    examined = fingerprints[:: len(fingerprints) // (4 * EXAMINED_ROWS) + 1]
    _, counts = examined.unique(return_counts=True)
    repeated = 1 - len(counts) / len(examined)
    if repeated <= LARGEST_REPEATED_SHARE:
        return None
    evenly = len(counts) > 4 and bool((counts % counts.min() == 0).all() and counts.min() > 1)
    if not (evenly or _is_rich(first)):
        return None
    return f"{_NO_GUARANTEE} {repeated:.0%} of the calibration rows are repeats. Give each row once. {_USE_GROUPS}"


def neighbours_doubt(losses: Tensor, kinds: Tensor) -> str | None:
    """Whether each row's loss, ranked among the rows of its own kind, goes with the next row's.

    Args:
        losses: In the loader's order.
        kinds: Such as the classes, by which data may be sorted without harm.
    """
    _, kinds, sizes = kinds[:EXAMINED_ROWS].unique(return_inverse=True, return_counts=True)
    _, places, ties = losses[:EXAMINED_ROWS].nan_to_num(torch.inf).unique(return_inverse=True, return_counts=True)
    ranks = (ties.cumsum(0) - ties / 2).double()[places]
    residuals = ranks - (kinds.bincount(ranks) / sizes)[kinds]
    products = residuals[1:] * residuals[:-1]
    if products.sum() <= LARGEST_Z * products.square().sum().sqrt():
        return None
    return (
        f"{_NO_GUARANTEE} neighbouring calibration rows err together, beyond what their classes explain, so they are "
        f"no independent sample. {_USE_GROUPS} If they are only sorted, shuffle them."
    )


def _is_rich(batch: Batch) -> bool:
    """Whether its first input has long rows, or numbers that hardly ever repeat between different rows."""
    if not batch.cuttable:
        return False
    rows = tensors_in(batch.inputs)[0][:EXAMINED_ROWS]
    rows = rows.reshape(len(rows), -1)
    if rows.shape[1] >= RICH_ROW:
        return True
    distinct = rows.cpu().unique(dim=0)
    return rows.is_floating_point() and distinct.shape[1] > 1 and len(distinct.unique()) > 0.95 * distinct.numel() > 30
