"""What the user asks of a Predictor. It keeps these, and aims at them again when it is recalibrated."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from humble_lightning.core.plain import plain
from humble_lightning.errors import HumbleError, check_choice, check_fraction

DEFAULT_DEFERRAL = 0.25


@dataclass(frozen=True)
class Conformal:
    """Asks for prediction sets or, in regression, sets the intervals' coverage.

    Args:
        coverage: The probability that the set or interval holds the truth.
        method: ``lac`` gives the smallest sets (Sadinle et al., 2019). ``aps`` gives larger ones to hard inputs
            (Romano et al., 2020); it is not randomised, so it covers more than asked.
        per_class: Whether the coverage must hold within each class, not only on average.
    """

    coverage: float = 0.9
    method: Literal["lac", "aps"] = "lac"
    per_class: bool = False

    def __post_init__(self) -> None:
        check_fraction("coverage", self.coverage)
        check_choice("method", self.method, ("lac", "aps"))


def as_conformal(value: Conformal | Mapping[str, Any] | float | None) -> Conformal | None:
    """A number is the coverage."""
    if value is None or isinstance(value, Conformal):
        return value
    return Conformal(**value) if isinstance(value, Mapping) else Conformal(plain(value))


@dataclass(frozen=True)
class Aims:
    """What calibration aims at.

    Args:
        deferral: The share of inputs to hand to a human. 0.25 unless ``max_risk`` is set.
        max_risk: Instead, a bound on the error rate among the inputs that are answered.
        confidence: With which ``max_risk`` holds.
        temperature: Whether to fit a temperature.
        conformal: The prediction sets or intervals.
    """

    deferral: float | None = None
    max_risk: float | None = None
    confidence: float = 0.95
    temperature: bool = False
    conformal: Conformal | None = None

    def __post_init__(self) -> None:
        if self.deferral is not None and self.max_risk is not None:
            raise HumbleError("Set either deferral or max_risk, not both: each decides the threshold alone.")
        if self.deferral is not None:
            check_fraction("deferral", self.deferral, ends=True)
        if self.max_risk is not None:
            check_fraction("max_risk", self.max_risk)
        check_fraction("confidence", self.confidence)
        check_choice("temperature", self.temperature, (False, True))
        object.__setattr__(self, "conformal", as_conformal(self.conformal))

    @property
    def share(self) -> float:
        """The share to defer, where no risk is set."""
        return DEFAULT_DEFERRAL if self.deferral is None else self.deferral

    def updated(self, **changes: Any) -> Aims:
        """These aims with some changed. A new ``deferral`` or ``max_risk`` replaces the other."""
        for name in changes:
            check_choice("An aim", name, list(vars(self)))
        new_gate = changes.get("deferral") is not None or changes.get("max_risk") is not None
        cleared: dict[str, Any] = {"deferral": None, "max_risk": None} if new_gate else {}
        return dataclasses.replace(self, **cleared | changes)
