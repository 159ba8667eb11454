"""The error for faults that a user can mend, and the checks of settings that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class HumbleError(ValueError):
    """A bad setting, file or input. The message names the cause; the command line shows it without a traceback."""


def check_fraction(name: str, value: Any, *, ends: bool = False) -> float:
    """``ends`` admits 0 and 1 themselves."""
    if not _is_number(value) or not (0 <= value <= 1 if ends else 0 < value < 1):
        hint = f" For {value:g}%, write {value / 100:g}." if _is_number(value) and 1 < value < 100 else ""
        raise HumbleError(f"{name} must be a fraction between 0 and 1, not {value!r}.{hint}")
    return float(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if not _is_number(value) or not isinstance(value, Integral) or int(value) < minimum:
        raise HumbleError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, zero: bool = False) -> float:
    if not _is_number(value) or value < 0 or (value == 0 and not zero):
        raise HumbleError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise HumbleError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
