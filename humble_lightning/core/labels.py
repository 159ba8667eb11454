"""Checks of class labels and probabilities, shared by metrics, tasks and modules."""

from typing import Any

from torch import Tensor

from humble_lightning.errors import HumbleError

#: What marks a position without a label, whatever the project's own ``ignore_index``. It is torch's default.
IGNORED = -100

_ELSEWHERE = "If the batch holds it elsewhere, name it with `adapter=Adapter(target=...)`."


def target_tensor(target: Any, like: Tensor) -> Tensor:
    """``target`` on the device of ``like``, if it is a tensor with as many rows."""
    if not isinstance(target, Tensor) or target.shape[:1] != like.shape[:1]:
        found = f"has shape {tuple(target.shape)}" if isinstance(target, Tensor) else f"is {type(target).__name__}"
        raise HumbleError(
            f"The target {found}, and a tensor with one entry for each of {len(like)} rows is needed. {_ELSEWHERE}"
        )
    return target.to(like.device)


def class_indices(target: Any, scores: Tensor) -> Tensor:
    """One class index for each row of ``(rows, classes)`` scores, from indices of any type or from one-hot rows."""
    target = target_tensor(target, scores)
    classes = scores.shape[1]
    if target.shape == scores.shape and classes > 1:
        if not (((target == 0) | (target == 1)).all() and (target.sum(1) == 1).all()):
            raise HumbleError("The targets are soft or multi-label. Each row needs exactly one class.")
        return target.long().argmax(1)
    if target.shape[1:].numel() != 1:
        raise HumbleError(
            f"The target has shape {tuple(target.shape)}, and one label for each row is needed. {_ELSEWHERE}"
        )
    target = target.reshape(len(target))
    if target.is_floating_point() and (target != target.round()).any():
        if target.isnan().any():
            raise HumbleError("A label is NaN. Leave such rows out, or give them a number and set ignore_index to it.")
        raise HumbleError('The targets are not whole numbers. For regression, declare output="mean" or a sibling.')
    target = target.long()
    lowest, highest = map(int, target.aminmax()) if len(target) else (0, 0)
    if lowest < 0 or highest >= classes:
        raise HumbleError(
            f"The label {lowest if lowest < 0 else highest} is outside the {classes} classes that the model predicts "
            f"(0 to {classes - 1})."
        )
    return target


def position_classes(target: Any, scores: Tensor, ignore_index: int | None) -> Tensor:
    """A class for each position of ``(rows, classes or 1, *positions)`` scores, from indices or a one-hot tensor.

    NaN and ``ignore_index`` become ``IGNORED``, as does a one-hot position without any class.
    """
    target = target_tensor(target, scores)
    classes = max(2, scores.shape[1])
    shape = scores[:, 0].shape
    if target.shape == scores.shape and scores.shape[1] > 1:
        if not (((target == 0) | (target == 1)).all() and (target.sum(1) <= 1).all()):
            raise HumbleError("The targets are soft, or give a position several classes. Each needs at most one.")
        return target.byte().argmax(1).where(target.any(1).bool(), IGNORED)
    if target.squeeze().shape != scores[:, 0].squeeze().shape:
        raise HumbleError(f"The target has shape {tuple(target.shape)}, and {tuple(shape)} is needed. {_ELSEWHERE}")
    if target.is_floating_point():
        target = target.nan_to_num(IGNORED)
        if (target != target.round()).any():
            raise HumbleError(
                'The targets are not whole numbers. Round soft labels; for regression, set output="mean".'
            )
    target = target.reshape(shape).long()
    if ignore_index not in (None, IGNORED):
        target = target.masked_fill(target == ignore_index, IGNORED)
    outside = ((target < 0) & (target != IGNORED)) | (target >= classes)
    if outside.any():
        raise HumbleError(
            f"The label {int(target[outside][0])} is outside the {classes} classes that the model predicts (0 to "
            f"{classes - 1}). If it marks a missing label, set ignore_index to it."
        )
    return target


def check_probabilities(probs: Tensor, context: str) -> None:
    """Refuses rows that are no distribution. Those with NaN are counted elsewhere. The slack admits half precision."""
    if not probs.numel():
        return
    lowest, highest = (probs @ probs.new_ones(probs.shape[-1])).aminmax()
    if lowest.item() > 0.98 and highest.item() < 1.02 and probs.amin().item() >= 0:
        return  # the usual case, in few operations
    if (probs < 0).any() or ((probs.sum(-1) - 1).abs().nan_to_num(nan=0) > 0.02).any():
        raise HumbleError(f"{context} the values are not probabilities: a row is negative or does not sum to 1.")
