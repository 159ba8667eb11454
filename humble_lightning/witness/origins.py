"""What a trace records."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from humble_lightning.core.task import Scored
from humble_lightning.core.trees import Path


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a tensor came from. The three sets are bit masks, since each operation joins them.

    Attributes:
        fields: The batch's tensors that it was computed from.
        weights: The parameters that it was computed from.
        given: The batch's tensors that were handed to the calls behind it, whether or not those read them.
        recipe: The last step that made it.
        basis: For a decision such as an ``argmax``, the values that it was taken from.
        selection: For a part of one of the batch's tensors, what picked it.
    """

    fields: int = 0
    weights: int = 0
    given: int = 0
    recipe: Field | Attribute | Operation | Returned | Tensor | None = None
    basis: tuple[Tensor, Origin] | None = None
    selection: Selection | None = None


@dataclass(frozen=True, eq=False)
class Selection:
    """What picks some of a target's rows or positions.

    Attributes:
        values: A mask, indices of rows, or a number of first rows.
        origin: Where they came from.
        applied: Whether only those were scored. If not, all were, and the mask then chose among the losses.
    """

    values: Tensor | int
    origin: Origin
    applied: bool = True


@dataclass(frozen=True)
class Field:
    """A part of the batch."""

    path: Path


@dataclass(frozen=True)
class Attribute:
    """A tensor that the module holds."""

    name: str


@dataclass(frozen=True, eq=False)
class Operation:
    """A torch function. Each tensor among its arguments is replaced by its ``Origin``."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: Path
    shape: torch.Size


@dataclass(frozen=True, eq=False)
class Call:
    """A call of one of the module's layers, or with the name ``""``, of the module. Arguments as in ``Operation``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    depth: int


@dataclass(frozen=True, eq=False)
class Returned:
    """A part of a call's result."""

    call: Call
    part: Path
    #: The step inside the call that made it.
    inner: Any = None


@dataclass(frozen=True, eq=False)
class Scoring:
    """One comparison of a prediction with a target: by a loss, or else by a metric."""

    is_loss: bool
    scored: Scored
    prediction: Origin
    target: Origin
    variance: Origin | None = None
    ignore_index: int | None = None
    selection: Selection | None = None


class Sample(NamedTuple):
    """A few of the outputs of a layer with weights of its own, and the step that made them."""

    layer: nn.Module
    values: Tensor
    recipe: Any
