"""Writes what a step computed as Python source, for the line that a user is asked to add."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import resolve_name

from humble_lightning.core.trees import Path
from humble_lightning.witness.origins import Attribute, Field, Operation, Origin, Returned

# A longer expression helps nobody, and one with shared parts could grow without bound.
LONGEST = 500
UNKNOWN = "..."
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "matmul": "@"}
_REFLECTED = {"__rsub__": "-", "__rdiv__": "/", "__rtruediv__": "/", "__rpow__": "**"}
_PRIVATE_PREFIXES = {"torch._C._nn.": "torch.nn.functional.", "torch.functional.": "torch."}


class _UnwritableError(Exception):
    pass


def key_of(path: Path) -> Any:
    """A path as an ``Adapter`` takes it."""
    return path[0] if len(path) == 1 and not isinstance(path[0], tuple) else path


def adapter_line(predictions: list[Origin], target: Origin | Path | None, batch: Any, **settings: Any) -> str:
    """The ``Adapter`` that gives one prediction, or a mean and a variance. What cannot be written is ``...``."""
    parts = {}
    try:
        used = list(dict.fromkeys(path for origin in predictions for path in _Writer({}).paths(origin)))
        names = {path: f"x[{number}]" if len(used) > 1 else "x" for number, path in enumerate(used)}
        keys = list(map(key_of, used))
        parts["inputs"] = repr(keys if len(used) > 1 else keys[0])
        written = [_Writer(names).write(origin) for origin in predictions]
        body = _bare(written[0]) if len(written) == 1 else f"({', '.join(map(_bare, written))})"
    except _UnwritableError, IndexError, RecursionError:
        body = UNKNOWN
    if isinstance(target, Origin):
        parts["target"] = f"lambda batch: {target_source(target, batch)}"
    elif target is not None:
        parts["target"] = repr(key_of(target))
    parts["forward"] = f"lambda module, x: {body}"
    parts |= {name: repr(value) for name, value in settings.items() if value is not None}
    return f"adapter=Adapter({', '.join(f'{name}={text}' for name, text in parts.items())})"


def access(root: str, value: Any, path: Path) -> str:
    """The source that leads from ``value``, which is called ``root``, to one of its parts."""
    by_attribute = bool(path) and isinstance(path[0], str) and not isinstance(value, dict) and hasattr(value, path[0])
    steps = [f".{key}" if by_attribute and not number else f"[{key!r}]" for number, key in enumerate(path)]
    return root + "".join(steps)


def target_source(target: Origin, batch: Any) -> str:
    """The source that computes a tensor from ``batch`` alone."""
    try:
        names = {path: access("batch", batch, path) for path in _Writer({}).paths(target)}
        return _bare(_Writer(names).write(target))
    except _UnwritableError, RecursionError:
        return UNKNOWN


class _Writer:
    def __init__(self, names: dict[Path, str]) -> None:
        self.names = names
        self.seen: list[Path] = []

    def paths(self, origin: Origin) -> list[Path]:
        """The parts of the batch that the source names."""
        self.write(origin)
        return self.seen

    def write(self, value: Any) -> str:
        text = self._write(value)
        if len(text) > LONGEST:
            raise _UnwritableError
        return text

    def _write(self, value: Any) -> str:
        match value:
            case Origin(recipe=None):
                raise _UnwritableError
            case Origin(recipe=recipe):
                return self.write(recipe)
            case Field(path):
                self.seen.append(path)
                return self.names.get(path, "x")
            case Attribute(name):
                return _member(name)
            case Returned(call, part):
                indices = "".join(f"[{key!r}]" for key in part)
                return f"{_member(call.name)}({self._arguments(call.args, call.kwargs)}){indices}"
            case Operation():
                return self._operation(value) + "".join(f"[{key}]" for key in value.part)
            case Tensor():
                return f"torch.tensor({value.tolist()})"
            case tuple() | list():
                return f"[{', '.join(map(self.write, value))}]"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self.write(part)}" for key, part in value.items()) + "}"
            case torch.device():
                return repr(str(value))
            case bool() | int() | float() | str() | torch.dtype() | None:
                return repr(value)
        raise _UnwritableError

    def _operation(self, operation: Operation) -> str:
        name = getattr(operation.function, "__name__", "")
        first, *rest = operation.args or [None]
        if name == "__get__":
            return f"{self.write(first)}.{operation.function.__self__.__name__}"
        if name == "__getitem__":
            return f"{self.write(first)}[{self._index(rest[0])}]"
        if name == "__setitem__":
            raise _UnwritableError
        if name in ("view", "reshape") and operation.shape:
            # The step's own sizes hold for this batch alone.
            return f"{self.write(first)}.reshape({', '.join(map(str, [-1, *operation.shape[1:]]))})"
        if len(rest) == 1 and not operation.kwargs:
            if symbol := _OPERATORS.get(name.rstrip("_")):
                return f"({self.write(first)} {symbol} {self.write(rest[0])})"
            if symbol := _REFLECTED.get(name):
                return f"({self.write(rest[0])} {symbol} {self.write(first)})"
        full_name = resolve_name(operation.function) or ""
        if full_name.startswith("torch.Tensor."):
            return f"{self.write(first)}.{name}({self._arguments(rest, operation.kwargs)})"
        if not full_name:
            raise _UnwritableError
        for private, public in _PRIVATE_PREFIXES.items():
            full_name = full_name.replace(private, public)
        kwargs = {key: part for key, part in operation.kwargs.items() if part is not None and not key.startswith("_")}
        return f"{full_name}({self._arguments(operation.args, kwargs)})"

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        positional = [_bare(self.write(value)) for value in args]
        return ", ".join([*positional, *(f"{name}={self.write(value)}" for name, value in kwargs.items())])

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple):
            return ", ".join(map(self._index, index))
        if isinstance(index, slice):
            ends = ["" if end is None else self.write(end) for end in (index.start, index.stop, index.step)]
            return ":".join(ends).removesuffix(":") or ":"
        return "..." if index is Ellipsis else self.write(index)


def _member(name: str) -> str:
    return "module" + "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in name.split(".") if step)


def _bare(text: str) -> str:
    """Without brackets that enclose the whole."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if not depth:
            return text[1:-1] if position == len(text) - 1 and position else text
    return text
