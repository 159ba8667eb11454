"""Which split each row belongs to: by its position in fixed data, by its own identity, or as a checkpoint recorded."""

import torch
from torch import Tensor

from humble_lightning.core.tags import lots, mixed
from humble_lightning.errors import HumbleError

#: A split's place here is its code in checkpoints.
SPLITS = ("train", "val", "calibration", "test")
TRAIN = 0
UNKNOWN = -1

#: The row indices of each split.
type Parts = dict[str, Tensor]
#: A fraction or a number of rows for each split, in the order in which they are drawn.
type Sizes = dict[str, int | float]


def numbered(identities: Tensor) -> Tensor:
    """Returns distinct identities: of equal ones, the first, the second and so on each get their own."""
    ordered, order = identities.sort(stable=True)
    occurrence = torch.empty_like(order)
    occurrence[order] = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return mixed(identities, occurrence)


def by_position(given: Parts, sizes: Sizes, calibration_from: str, seed: int) -> Parts:
    """Draws splits of exact sizes from a shuffle of the rows' positions, as version 0.1.0 did for all data.

    Args:
        given: The parts that the source sets apart.
        sizes: Of the splits to draw where the source has none.
        calibration_from: The part that the calibration rows come from.
        seed: Of the shuffle.
    """
    generator = torch.Generator().manual_seed(seed)
    parts = dict(given)
    for split, size in sizes.items():
        if split in parts:
            continue
        origin = calibration_from if split == "calibration" else "train"
        remaining = parts[origin]
        # A fraction of the training rows counts those that earlier splits took.
        whole = given["train"] if origin == "train" else remaining
        count = _row_count(size, len(whole))
        _check_count(split, count, origin, len(remaining))
        shuffled = remaining[torch.randperm(len(remaining), generator=generator)]
        parts[split] = shuffled[:count]
        parts[origin] = shuffled[count:]
    return parts


def by_identity(given: Parts, sizes: Sizes, calibration_from: str, seed: int, identities: Tensor) -> Parts:
    """Gives each row a lot between 0 and 1 from its identity and the seed, and each fraction a range of lots.

    A number of rows is met exactly, from the highest lots. So is a fraction whose range would hold no row or all.
    The other arguments are those of ``by_position``.

    Args:
        identities: Integers of shape ``(rows,)``.
    """
    parts = dict(given)
    # In the unit of lots: where the next fraction of each origin begins.
    starts = {"train": 0.0, "test": 0.0}
    for split, size in sizes.items():
        if split in parts:
            continue
        origin = calibration_from if split == "calibration" else "train"
        drawn, order = lots(identities[parts[origin]], f"{seed} {origin}").sort(stable=True)
        remaining = parts[origin][order]
        if isinstance(size, int):
            count = size
            remaining = remaining.flip(0)
        else:
            starts[origin] += size
            count = int((drawn < starts[origin]).sum())
            if count in (0, len(remaining)):
                count = _row_count(size, len(given.get(origin, remaining)))
        if count and count < len(remaining):  # rows of one identity stay together
            count += int((identities[remaining[count:]] == identities[remaining[count - 1]]).sum())
        _check_count(split, count, origin, len(remaining))
        parts[split] = remaining[:count]
        parts[origin] = remaining[count:]
    return parts


def split_codes(parts: Parts, row_count: int) -> Tensor:
    """Returns the index in ``SPLITS`` of each row's split, of shape ``(rows,)``."""
    codes = torch.full((row_count,), UNKNOWN, dtype=torch.int8)
    for code, split in enumerate(SPLITS):
        codes[parts[split]] = code
    return codes


def recognise(keys: Tensor, recorded_keys: Tensor) -> Tensor:
    """Finds rows again, by the first of their keys that matches a recorded row which is not yet found.

    Args:
        keys: Integers of shape ``(rows, keys)``, the surest key first.
        recorded_keys: The same of the recorded rows.

    Returns:
        The index of each row's record, or ``UNKNOWN``, of shape ``(rows,)``.
    """
    records = torch.full((len(keys),), UNKNOWN)
    is_free = torch.ones(len(recorded_keys), dtype=torch.bool)
    for column, recorded_column in zip(keys.T, recorded_keys.T, strict=True):
        rows = (records == UNKNOWN).nonzero()[:, 0]
        free = is_free.nonzero()[:, 0]
        if not len(rows) or not len(free):
            break
        wanted = numbered(column[rows])
        offered, order = numbered(recorded_column[free]).sort()
        places = torch.searchsorted(offered, wanted).clamp(max=len(free) - 1)
        is_found = offered[places] == wanted
        found = free[order[places[is_found]]]
        records[rows[is_found]] = found
        is_free[found] = False
    return records


def with_codes(parts: Parts, codes: Tensor) -> Parts:
    """Returns the parts with each row moved to the split of its code. The rows keep their order."""
    order = torch.cat([parts[split] for split in SPLITS])
    return {split: order[codes[order] == code] for code, split in enumerate(SPLITS)}


def _row_count(size: int | float, whole: int) -> int:
    if isinstance(size, int):
        return size
    return max(1, round(size * whole))


def _check_count(split: str, count: int, origin: str, left: int) -> None:
    if count >= left:
        raise HumbleError(f"The {split} split asks for {count} rows, and only {left} {origin} rows are left.")
