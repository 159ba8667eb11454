"""The metrics of one condition, fed batch by batch, and the few numbers that are kept for each row."""

import torch
from torch import Tensor

from humble_lightning import metrics
from humble_lightning.core.digests import scramble
from humble_lightning.core.task import Measures, Prediction, Task
from humble_lightning.core.trees import Rows, join_rows, take_rows
from humble_lightning.metrics.base import JOINED_ROWS
from humble_lightning.metrics.deferral import MeanShare, ShareAURC
from humble_lightning.metrics.positions import Pooled


class Scorecard:
    """Lives on the CPU and in one process; ``merge`` joins those of several."""

    def __init__(self) -> None:
        self.metrics: dict[str, metrics.Estimator] = {}
        self.parts: list[Rows] = []

    def update(self, task: Task, prediction: Prediction, target: Tensor, wrong: Tensor, columns: Rows) -> None:
        """Feeds the task's metrics and the gate's, and keeps the rows' values with these further ``columns``."""
        units = scramble(scramble(columns["group"])) if "group" in columns else columns["position"]
        self.feed(task.measures(prediction, target), units)
        self.feed(gate_measures(wrong, prediction.deferred))
        self.feed({"aurc": (metrics.AURC if wrong.dtype == torch.bool else ShareAURC, prediction.score, wrong)})
        outcome = {"wrong": wrong, "deferred": prediction.deferred, "score": prediction.score}
        if prediction.novelty is not None:
            self.feed({"unfamiliar": (metrics.DeferralRate, prediction.unfamiliar)})
            outcome |= {"novelty": prediction.novelty, "unfamiliar": prediction.unfamiliar}
        rows = task.row_values(prediction, target) | columns | outcome
        if self.parts and len(self.parts[-1]["score"]) < JOINED_ROWS:
            rows = join_rows([self.parts.pop(), rows])
        self.parts.append(rows)

    def update_ungated(self, task: Task, outputs: Tensor, target: Tensor, positions: Tensor) -> None:
        """Feeds the metrics that need no gate, from outputs of shape ``(draws, rows, ...)``."""
        mixture = task.mix(outputs, {}, None)
        nothing = torch.zeros(len(positions))
        prediction = task.predict(mixture, nothing, nothing.bool())
        measures = task.measures(prediction, task.targets(target, mixture))
        self.feed({name: measures[name] for name in measures if name in task.ungated}, positions)

    def feed(self, measures: Measures, units: Tensor | None = None) -> None:
        """Updates each metric, which is made when it first comes. Rows of one sample have equal ``units``."""
        for name, (make, *values) in measures.items():
            if name not in self.metrics:
                self.metrics[name] = make(sync_on_compute=False)
            metric = self.metrics[name]
            metric.update(*values, **{"units": units} if isinstance(metric, Pooled) else {})

    def merge(self, other: Scorecard) -> None:
        """Adds what another process measured."""
        for name, metric in other.metrics.items():
            if self.metrics.setdefault(name, metric) is not metric:
                self.metrics[name].merge_state(metric)
        self.parts += other.parts

    def estimates(self) -> dict[str, metrics.Estimate]:
        """Each metric's value and interval."""
        return {name: metric.estimate() for name, metric in self.metrics.items()}

    def values(self, prefix: str) -> dict[str, float]:
        """Each metric's value, under the key that loggers get."""
        return {f"{prefix}/{name}": estimate.value for name, estimate in self.estimates().items()}

    def rows(self) -> Rows:
        """Every row's values, in the order of the data."""
        rows = join_rows(self.parts)
        return take_rows(rows, rows["position"].argsort(stable=True))


def gate_measures(wrong: Tensor, deferred: Tensor) -> Measures:
    """The metrics of the gate's decisions, which are the same for every task."""
    if wrong.dtype != torch.bool:
        return {
            "deferral": (metrics.DeferralRate, deferred),
            "risk": (MeanShare, wrong[~deferred]),
            "wrong_answered": (MeanShare, wrong * ~deferred),
        }
    return {
        "deferral": (metrics.DeferralRate, deferred),
        "risk": (metrics.Risk, wrong, deferred),
        "wrong_answered": (metrics.WrongAnswered, wrong, deferred),
    }
