"""Settings as built-in values, whatever a config system or library handed over."""

import enum
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """Converts containers such as Hydra's, NumPy values, paths and enums. Anything else is returned as it is."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    for builtin in (bool, int, float, str, bytes):
        if isinstance(value, builtin):
            return builtin(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, Sequence | Set):
        return list(map(plain, value))
    return value
