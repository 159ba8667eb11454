"""What the user asks of a Predictor. It keeps these, and aims at them again when it is recalibrated."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from humble_lightning.core.plain import plain
from humble_lightning.errors import HumbleError, check_choice, check_fraction, check_positive

DEFAULT_DEFERRAL = 0.25
DEFAULT_CONFIDENCE = 0.95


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
class Costs:
    """What each outcome costs, in any one unit. The label, and the gate too, then minimise the expected cost.

    Args:
        errors: ``errors[true][said]``, for each pair of classes.
        deferral: The cost of handing a row to a human. Without it, the gate defers the costliest rows up to its aim.
    """

    errors: list[list[float]]
    deferral: float | None = None

    def __post_init__(self) -> None:
        errors = plain(self.errors.tolist() if hasattr(self.errors, "tolist") else self.errors)
        rows = errors if isinstance(errors, list | tuple) else []
        if len(rows) < 2 or any(not isinstance(row, list | tuple) or len(row) != len(rows) for row in rows):
            raise HumbleError(f"The costs' errors need a row and a column for each class, and are {errors!r}.")
        checked = [[check_positive("A cost", cost, zero=True) for cost in row] for row in rows]
        object.__setattr__(self, "errors", checked)
        if self.deferral is not None:
            object.__setattr__(self, "deferral", check_positive("The cost of deferral", self.deferral, zero=True))


def as_costs(value: Costs | Mapping[str, Any] | None) -> Costs | None:
    """A file holds them as a dictionary."""
    if not isinstance(value, Costs | Mapping | None):
        raise HumbleError(f"costs takes Costs(errors, deferral), not {value!r}.")
    return Costs(**value) if isinstance(value, Mapping) else value


@dataclass(frozen=True)
class Novelty:
    """Asks for a second reason to defer: the input is unlike the training rows.

    Args:
        score: ``knn``, ``mahalanobis``, ``energy``, or ``combined`` for all of them that apply.
        rate: At most this share of familiar inputs is flagged, on average over calibrations.
    """

    score: str = "combined"
    rate: float = 0.02

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", check_fraction("The novelty's rate", self.rate))


def as_novelty(value: Novelty | Mapping[str, Any] | str | bool | None) -> Novelty | None:
    """A text is the score."""
    if isinstance(value, Mapping):
        return Novelty(**value)
    if isinstance(value, str):
        return Novelty(value)
    if not isinstance(value, Novelty | bool | None):
        raise HumbleError(f"novelty takes True or Novelty(score, rate), not {value!r}.")
    return Novelty() if value is True else value or None


@dataclass(frozen=True)
class Aims:
    """What calibration aims at.

    Args:
        deferral: The share of inputs to hand to a human. 0.25 unless ``max_risk`` or a cost of deferral is set.
        max_risk: Instead, a bound on the error rate among the inputs that are answered.
        confidence: With which ``max_risk`` holds, 0.95 by default. If it is set, ``max_missed`` holds with it too.
        temperature: Whether to fit a temperature. ``"bias"`` fits an offset for each class too.
        conformal: The prediction sets or intervals.
        max_missed: Instead, a bound on the share of true labels that the sets miss.
        costs: What errors and deferral cost.
        novelty: Whether unfamiliar inputs are deferred too.
        early_exit: Whether a row stops at the first draws that settle it.
    """

    deferral: float | None = None
    max_risk: float | None = None
    confidence: float | None = None
    temperature: bool | Literal["bias"] = False
    conformal: Conformal | None = None
    max_missed: float | None = None
    costs: Costs | None = None
    novelty: Novelty | None = None
    early_exit: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "conformal", as_conformal(self.conformal))
        object.__setattr__(self, "costs", as_costs(self.costs))
        object.__setattr__(self, "novelty", as_novelty(self.novelty))
        if self.deferral is not None and self.max_risk is not None:
            raise HumbleError("Set either deferral or max_risk, not both: each decides the threshold alone.")
        if self.deferral_cost is not None and (self.deferral is not None or self.max_risk is not None):
            raise HumbleError("A cost of deferral decides the threshold alone. Leave deferral and max_risk unset.")
        if self.conformal is not None and self.max_missed is not None:
            raise HumbleError("Set either conformal or max_missed, not both: each decides the sets alone.")
        if self.deferral is not None:
            check_fraction("deferral", self.deferral, ends=True)
        for name in ("max_risk", "confidence", "max_missed"):
            if getattr(self, name) is not None:
                check_fraction(name, getattr(self, name))
        check_choice("early_exit", self.early_exit, (False, True))
        check_choice("temperature", self.temperature, (False, True, "bias"))

    @property
    def share(self) -> float:
        """The share to defer, where neither a risk nor a cost decides."""
        return DEFAULT_DEFERRAL if self.deferral is None else self.deferral

    @property
    def deferral_cost(self) -> float | None:
        """Rows whose expected cost is higher are deferred."""
        return self.costs.deferral if self.costs else None

    @property
    def sets(self) -> Conformal | None:
        """The sets that either ``conformal`` or ``max_missed`` asks for."""
        return self.conformal if self.max_missed is None else Conformal(1 - self.max_missed)

    @property
    def set_confidence(self) -> float | None:
        """With which the sets keep their promise. ``None`` where they do on average."""
        return None if self.max_missed is None else self.confidence

    def check_score(self, score: Any) -> None:
        """Refuses a score that a cost of deferral is no threshold on."""
        if self.deferral_cost is not None and score not in (None, "cost"):
            raise HumbleError("With a cost of deferral the gate ranks by the expected cost. Leave score unset.")

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults, by name."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def updated(self, **changes: Any) -> Aims:
        """These aims with some changed. A new aim for the gate, or for the sets, replaces the former one."""
        for name in changes:
            check_choice("An aim", name, list(vars(self)))
        new = Aims(**changes)
        cleared: dict[str, Any] = {}
        if new.deferral is not None or new.max_risk is not None or new.deferral_cost is not None:
            cleared |= {"deferral": None, "max_risk": None, "costs": self.costs and Costs(self.costs.errors)}
        if new.sets is not None:
            cleared |= {"conformal": None, "max_missed": None}
        return dataclasses.replace(self, **cleared | changes)
