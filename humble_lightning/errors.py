"""The error for faults that a user can mend, and the checks of settings that raise it.

Each check takes the setting's name, for the message, and its value.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class HumbleError(ValueError):
    """A bad setting, file or input. The message names the cause; the command line shows it without a traceback."""


def check_fraction(name: str, value: Any, *, ends: bool = False) -> float:
    """Returns ``value`` as a float if it lies between 0 and 1. ``ends`` admits 0 and 1 themselves."""
    message = f"{name} must be a fraction between 0 and 1, not {value!r}."
    if not _is_number(value):
        raise HumbleError(message)
    if 0 < value < 1 or (ends and value in (0, 1)):
        return float(value)
    if 1 < value < 100:
        message += f" For {value:g}%, write {value / 100:g}."
    raise HumbleError(message)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns ``value`` as an int if it is a whole number of at least ``minimum``."""
    is_whole = _is_number(value) and isinstance(value, Integral)
    if not is_whole or value < minimum:
        raise HumbleError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, zero: bool = False) -> float:
    """Returns ``value`` as a float if it is finite and above 0. ``zero`` admits 0 itself."""
    if _is_number(value) and (value > 0 or (zero and value == 0)):
        return float(value)
    bound = "of at least 0" if zero else "above 0"
    raise HumbleError(f"{name} must be a finite number {bound}, not {value!r}.")


def check_sides(name: str, value: Any) -> tuple[int, int]:
    """Returns an image's height and width, from both or from the side of a square."""
    height, width = (value, value) if isinstance(value, int) else value
    return check_count(name, height), check_count(name, width)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Returns ``value`` if it is one of ``choices``."""
    if value not in choices:
        raise HumbleError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
