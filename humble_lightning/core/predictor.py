"""The one object that is tested, attacked, saved and exported."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.calibration.conformal import Conformal
from humble_lightning.core.draws import Draws
from humble_lightning.core.inputs import Inputs, InputSpec, join_rows, map_tensors
from humble_lightning.core.savable import Savable
from humble_lightning.core.task import Mixture, Prediction, Task, at_least_float32
from humble_lightning.errors import HumbleError, check_choice
from humble_lightning.tasks.classification import Classification
from humble_lightning.tasks.regression import Regression

# Mixing makes many passes over the outputs, so on a CPU it takes as many at a time as stay in the cache.
MIX_LIMIT = 2**19


class Score(Savable):
    """A score that needs more than the draws' outputs, such as further passes through the network."""

    name: str
    #: A differentiable score of the task's that attacks follow in its place.
    stand_in: str

    def __call__(self, predictor: "Predictor", inputs: Inputs, mixture: Mixture) -> Tensor:
        raise NotImplementedError


def make_task(
    output: str, temperature: bool = False, conformal: Conformal | None = None, names: list[str] | None = None
) -> Task:
    check_choice("output", output, ("logits", "probs", "mean", "mean_var", "mean_logvar"))
    if output in ("logits", "probs"):
        return Classification(output, conformal, names, temperature=1.0 if temperature else None)
    if temperature:
        raise HumbleError("Temperature scaling is for classification. Regression intervals are calibrated conformally.")
    return Regression(output, conformal, names)


def check_score(score: str | Score | None, task: Task, several: bool, own_names: tuple[str, ...] = ()) -> None:
    """``several`` says whether there is more than one draw."""
    if isinstance(score, str):
        check_choice("score", score, (*task.scores, *(name for name in own_names if name != "aleatoric")))
    supplied = score == "mutual_information" and "aleatoric" in own_names
    if score in task.disagreement_scores and not several and not supplied:
        raise HumbleError(
            f"The score {score!r} measures how draws disagree, and a plain network has only one. Add a method such "
            f"as MCDropout, or use the score {task.scores[0]!r}."
        )


class Predictor(nn.Module, Savable):
    """Draws, their calibration and a gate: a differentiable module that gives the same answer in any batch.

    Args:
        draws: The plausible models.
        task: Classification or regression, with what calibration fitted for it.
        score: What the gate ranks inputs by. The task's first by default.
        threshold: Inputs that score above it are deferred.
        inputs: What inputs must look like.
        info: Plain values that travel with it: how it was calibrated, and how files become its inputs.
    """

    kind = "predictor"

    def __init__(
        self,
        draws: Draws,
        task: Task | None = None,
        score: str | Score | None = None,
        threshold: float = math.inf,
        inputs: dict[str, Any] | None = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.draws, self.task = draws, task or Classification()
        self.score = score or self.task.scores[0]
        self.threshold, self.inputs, self.info = threshold, InputSpec(**inputs or {}), info or {}
        check_score(self.score, self.task, draws.count > 1, draws.own_names)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.draws.network.reference.device

    @property
    def score_name(self) -> str:
        return self.score if isinstance(self.score, str) else self.score.name

    def forward(self, *args: Inputs, **kwargs: Tensor) -> Prediction:
        """Takes what the module's own ``forward`` takes, on any device, and answers on the predictor's."""
        inputs = kwargs or (args[0] if len(args) == 1 else args)
        if not torch.compiler.is_exporting():
            self.inputs.check(inputs)
        return self.decide(self.observe(inputs))

    def mixture(self, inputs: Inputs) -> Mixture:
        reference = self.draws.network.reference
        inputs = map_tensors(lambda t: t.to(reference) if t.is_floating_point() else t.to(reference.device), inputs)
        if torch.is_autocast_enabled(reference.device.type):
            # A threshold fitted in one precision does not hold in another.
            with torch.autocast(reference.device.type, enabled=False):
                return self.mixture(inputs)
        outputs = at_least_float32(self.draws(inputs))
        if torch.compiler.is_exporting() or outputs.numel() <= MIX_LIMIT or not outputs.is_cpu:
            return self._mix(outputs)
        return join_rows([self._mix(part) for part in outputs.split(max(1, MIX_LIMIT // outputs[:, 0].numel()), 1)])

    def _mix(self, outputs: Tensor) -> Mixture:
        return self.task.mix(outputs, self.draws.own(outputs), self.score_name)

    def observe(self, inputs: Inputs) -> Mixture:
        """All that ``decide`` needs: the mixture, and a score that has to run the network."""
        mixture = self.mixture(inputs)
        if isinstance(self.score, Score):
            mixture[self.score.name] = self.score(self, inputs, mixture)
        return mixture

    def decide(self, mixture: Mixture) -> Prediction:
        score = self.task.score(self.score_name, mixture)
        return self.task.predict(mixture, score, ~(score <= self.threshold))

    def differentiable_score(self, mixture: Mixture) -> Tensor:
        return self.task.score(self.score if isinstance(self.score, str) else self.score.stand_in, mixture)

    def save(self, path: str | Path) -> None:
        """Writes one file, atomically, that ``load_predictor`` reads without any training data."""
        from humble_lightning.deployment.predictor_file import save_predictor

        save_predictor(self, path)

    def arguments(self) -> dict[str, Any]:
        return {
            "draws": self.draws,
            "task": self.task,
            "score": self.score,
            "threshold": self.threshold,
            "inputs": vars(self.inputs),
            "info": self.info,
        }
