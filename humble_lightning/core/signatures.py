"""Reads signatures without evaluating their annotations, which may name what only a type checker imports."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Signature:
    """``names`` leaves out ``self``, ``*args`` and ``**kwargs``. ``open_ended`` says that any keyword is taken."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    open_ended: bool


def signature_of(callee: Any) -> Signature:
    """The signature of a module's ``forward``, of a class's constructor, or of any other callable."""
    callee = getattr(callee, "_orig_mod", callee)
    if isinstance(callee, type):
        return _read(callee.__init__, skip=1)  # type: ignore[misc]
    if isinstance(callee, nn.Module):
        return _read(type(callee).forward, skip=1)
    if inspect.ismethod(callee):
        return _read(callee.__func__, skip=1)
    return _read.__wrapped__(callee, skip=0)


@functools.lru_cache(maxsize=64)
def _read(function: Callable[..., Any], skip: int) -> Signature:
    parameters = list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())[skip:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return Signature(
        names=tuple(each.name for each in named),
        required=tuple(each.name for each in named if each.default is each.empty),
        open_ended=any(each.kind is each.VAR_KEYWORD for each in parameters),
    )
