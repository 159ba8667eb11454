"""Lets each row stop at the first draws that settle it."""

from collections.abc import Callable

import torch
from torch import Tensor

from humble_lightning.core.draws import Draws
from humble_lightning.core.savable import Savable
from humble_lightning.core.task import Mixture, Task
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs, take_rows

#: Before the names in a mixture that holds every stage's along its second axis.
STAGED = "staged_"


class EarlyExit(Savable):
    """A row stops at the first stage where its score so far is at most ``low``, or at least ``high``.

    Args:
        counts: How many draws have run by the end of each stage. The last has all.
        low: For each stage but the last. ``None`` until it is fitted: then all draws run, and every stage is kept.
        high: See ``low``.
    """

    kind = "early_exit"

    def __init__(self, counts: list[int], low: list[float] | None = None, high: list[float] | None = None) -> None:
        self.counts = counts
        self.low = low
        self.high = high

    def pool(self, draws: Draws, task: Task, score: str, inputs: Inputs) -> Mixture:
        """Each row's mixture of the draws that it needs, whose number is under ``draws``."""

        def mix(outputs: Tensor) -> Mixture:
            mixture = task.mix(outputs, draws.own(outputs), score)
            return mixture | {"draws": torch.full_like(outputs[0].flatten(1)[:, 0], len(outputs), dtype=torch.int64)}

        def run(part: Inputs, start: int, stop: int) -> Tensor:
            outputs = at_least_float32(draws.some(part, start, stop))
            return outputs if outputs.ndim > 2 else outputs[:, :, None]

        if (
            self.low is not None
            and draws.network.architecture.batch(inputs).cuttable
            and not torch.compiler.is_exporting()
        ):
            return self._dropping_rows(inputs, run, mix, lambda mixture: task.score(score, mixture))
        outputs = run(inputs, 0, draws.count)
        stages = [mix(outputs[:count]) for count in self.counts]
        if self.low is None:
            return stages[-1] | {STAGED + name: torch.stack([each[name] for each in stages], 1) for name in stages[0]}
        return self.first_settled(stages, task, score)

    def first_settled(self, stages: list[Mixture], task: Task, score: str) -> Mixture:
        """The same from the mixtures of all stages."""
        chosen = stages[-1]
        for number in reversed(range(len(stages) - 1)):
            stops = self._settles(number, task.score(score, stages[number]))
            chosen = {
                name: torch.where(stops.reshape(-1, *[1] * (later.ndim - 1)), stages[number][name], later)
                for name, later in chosen.items()
            }
        return chosen

    def _dropping_rows(
        self,
        inputs: Inputs,
        run: Callable[[Inputs, int, int], Tensor],
        mix: Callable[[Tensor], Mixture],
        score: Callable[[Mixture], Tensor],
    ) -> Mixture:
        outputs = run(inputs, 0, self.counts[0])
        result = mixture = mix(outputs)
        rows = torch.arange(outputs.shape[1], device=outputs.device)
        for number, count in enumerate(self.counts[1:]):
            going = (~self._settles(number, score(mixture))).nonzero()[:, 0]
            if not len(going):
                break
            rows = rows[going]
            outputs = torch.cat([outputs[:, going], run(take_rows(inputs, rows), len(outputs), count)])
            mixture = mix(outputs)
            result = {name: values.index_copy(0, rows, mixture[name]) for name, values in result.items()}
        return result

    def _settles(self, stage: int, score: Tensor) -> Tensor:
        assert self.low is not None
        assert self.high is not None
        return (score <= self.low[stage]) | (score >= self.high[stage])
