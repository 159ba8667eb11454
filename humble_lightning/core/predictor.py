"""The one object that is tested, attacked, saved and exported."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.aims import Aims
from humble_lightning.core.draws import Draws
from humble_lightning.core.early_exit import EarlyExit
from humble_lightning.core.encoding import save_predictor
from humble_lightning.core.features import read_alongside
from humble_lightning.core.input_spec import InputSpec, is_tensor_slot
from humble_lightning.core.novelty import Detector
from humble_lightning.core.savable import Savable
from humble_lightning.core.task import Mixture, Prediction, Task
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs, map_tensors, tensors_in
from humble_lightning.errors import HumbleError, check_choice


class Score(Savable):
    """A score that needs more than the draws' outputs, such as further passes through the network."""

    name: str
    #: A differentiable score of the task's that attacks follow in its place. ``None`` if it has a gradient itself.
    stand_in: str | None

    def check(self, task: Task) -> None:
        """Refuses a ``task`` that the score makes no sense for."""

    def __call__(self, predictor: Predictor, inputs: Inputs, mixture: Mixture) -> Tensor:
        """One number for each row. Larger means less sure."""
        raise NotImplementedError


def check_score(score: str | Score | None, task: Task, several: bool, own_names: tuple[str, ...] = ()) -> None:
    """Refuses a score that the task or the draws cannot give. ``several`` says whether there is more than one draw."""
    if isinstance(score, Score):
        score.check(task)
        score = score.stand_in
    if score in (None, task.default_score):
        return
    check_choice("score", score, (*task.scores, *(name for name in own_names if name != "aleatoric")))
    supplied = score == "mutual_information" and "aleatoric" in own_names
    if score in task.disagreement_scores and not several and not supplied:
        raise HumbleError(
            f"The score {score!r} measures how draws disagree, and a plain network has only one. Add a method such "
            f"as MCDropout, or use the score {task.scores[0]!r}."
        )


class Predictor(nn.Module, Savable):
    """Draws, their calibration and a gate: a differentiable module that gives the same answer in any batch.

    ``calibrate``, ``load_predictor`` and the monitor make one.

    In its methods:

    - ``inputs`` are the network's arguments for one batch.
    - ``mixture`` is what ``observe`` gave for them, and ``score`` what ``gate`` did.

    Args:
        draws: The plausible models.
        task: The kind of prediction, with what calibration fitted for it.
        score: What the gate ranks inputs by. The task's first by default.
        threshold: Inputs that score above it are deferred.
        aims: What it was calibrated for.
        inputs: What inputs must look like.
        info: Plain values that travel with it: how it was calibrated, and how files become its inputs.
        detector: What flags unfamiliar inputs, which are deferred too.
        early_exit: The rule by which a row stops at its first draws.
    """

    kind = "predictor"

    def __init__(
        self,
        draws: Draws,
        task: Task,
        score: str | Score | None = None,
        threshold: float = math.inf,
        aims: Aims | dict[str, Any] | None = None,
        inputs: dict[str, Any] | None = None,
        info: dict[str, Any] | None = None,
        detector: Detector | None = None,
        early_exit: EarlyExit | None = None,
    ) -> None:
        super().__init__()
        self.draws = draws
        self.task = task
        self.score = score or task.default_score
        self.threshold = threshold
        self.aims = aims if isinstance(aims, Aims) else Aims(**aims or {})
        self.inputs = InputSpec(**inputs or {})
        self.info = info or {}
        self.detector = detector
        self.early_exit = early_exit
        #: The fingerprints and the groups of the rows that calibrated it in this process. Its file holds none of them.
        self.calibration_rows = torch.empty(0, dtype=torch.int64)
        self.calibration_groups = torch.empty(0, dtype=torch.int64)
        check_score(self.score, task, draws.count > 1, draws.own_names)
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.draws.network.reference.device

    @property
    def score_name(self) -> str:
        """The name of what the gate ranks by."""
        return self.score if isinstance(self.score, str) else self.score.name

    def forward(self, *args: Inputs, **kwargs: Inputs) -> Prediction:
        """Takes what the network takes, on any device.

        Returns:
            The task's prediction, on the predictor's device: a named tuple of tensors with one entry for each row.
        """
        inputs = self._as_inputs(args, kwargs)
        if not torch.compiler.is_exporting():
            self.inputs.check(inputs)
        return self.decide(self.observe(inputs))

    def mixture(self, inputs: Inputs) -> Mixture:
        """What the draws say together, before any calibration."""
        with self._without_autocast():
            return self.pooled(inputs)

    def pooled(self, inputs: Inputs, draws: int | None = None) -> Mixture:
        """The same under the caller's autocast; or that of the first ``draws``, a count of one of their stages."""
        inputs = self.placed(inputs)
        if draws is not None:
            outputs = at_least_float32(self.draws.some(inputs, 0, draws))
            return self.task.mix(outputs, self.draws.own(outputs), self._task_score)
        if self.early_exit is not None:
            return self.early_exit.pool(self.draws, self.task, self._task_score, inputs)
        return self.task.pool(self.draws, inputs, self._task_score)

    def placed(self, inputs: Inputs) -> Inputs:
        """The inputs on the predictor's device, with floating-point ones in its type."""
        reference = self.draws.network.reference
        return map_tensors(
            lambda tensor: tensor.to(reference if tensor.is_floating_point() else reference.device), inputs
        )

    def observe(self, inputs: Inputs, differentiable: bool = False) -> Mixture:
        """All that ``decide`` needs: the mixture, the novelty, a score that runs the network, and cells out of range.

        With ``differentiable``, a score that has no gradient is left out.
        """
        with self._without_autocast():
            mixture = self.mixture(inputs) if self.detector is None else self._with_novelty(self.detector, inputs)
            if isinstance(self.score, Score) and not (differentiable and self.score.stand_in):
                mixture[self.score.name] = self.score(self, inputs, mixture)
        if (limits := (self.info.get("input_format") or {}).get("limits")) is not None:
            cells = tensors_in(inputs)[0].to(self.device)
            low, high = cells.new_tensor(limits)
            mixture["out_of_range"] = ((cells < low) | (cells > high)).any(1)
        return mixture

    def gate(self, mixture: Mixture) -> tuple[Tensor, Tensor]:
        """Each row's score, and whether it is deferred. One whose score is NaN is."""
        score = mixture[self.score.name] if isinstance(self.score, Score) else self.task.score(self.score, mixture)
        if "out_of_range" in mixture:  # far from its training rows a network is at its most confident
            score = score.masked_fill(mixture["out_of_range"], math.inf)
        return score, ~(self.rank(score, mixture) <= self.threshold)

    def rank(self, score: Tensor, mixture: Mixture) -> Tensor:
        """The score, or NaN for a row that is deferred under any threshold."""
        if "out_of_range" in mixture:
            score = score.masked_fill(mixture["out_of_range"], math.nan)
        if self.detector is not None and "novelty" in mixture:
            score = score.masked_fill(self.detector.flags(mixture["novelty"]), math.nan)
        return score

    def decide(self, mixture: Mixture) -> Prediction:
        """The calibrated prediction, with the gate's decision."""
        prediction = self.task.predict(mixture, *self.gate(mixture))
        if self.detector is None:
            return prediction
        return prediction._replace(novelty=mixture["novelty"], unfamiliar=self.detector.flags(mixture["novelty"]))

    def differentiable_score(self, mixture: Mixture) -> Tensor:
        """The gate's score, or what stands in for one that has no gradient."""
        if isinstance(self.score, Score) and self.score.stand_in is None:
            return mixture[self.score.name]
        return self.task.score(self._task_score, mixture)

    def save(self, path: str | Path, frozen: bool = True) -> None:
        """Writes one file, atomically, that ``load_predictor`` reads without any training data.

        Args:
            path: The file.
            frozen: Whether it holds the frozen weights too. If not, as suits adapters on a pretrained model, they
                come from the module that it is opened with, and are checked by their digests.
        """
        save_predictor(self, path, frozen)

    def arguments(self) -> dict[str, Any]:
        return {"inputs": vars(self.inputs)}

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """A threshold fitted in one precision does not hold in another."""
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()

    def _with_novelty(self, detector: Detector, inputs: Inputs) -> Mixture:
        inputs = self.placed(inputs)
        mixture, reading = read_alongside(self.draws, detector.layer, inputs, lambda: self.mixture(inputs))
        if detector.score is None:
            return mixture | reading._asdict()
        with self.draws.network.architecture.evaluating(exact=True):
            return mixture | {"novelty": detector.score(reading)}

    @property
    def _task_score(self) -> str:
        return self.score if isinstance(self.score, str) else self.score.stand_in or self.task.default_score

    def _as_inputs(self, args: tuple[Inputs, ...], kwargs: dict[str, Inputs]) -> Inputs:
        """Arguments may come by position or by name, whichever way calibration saw them."""
        layout = self.inputs.layout
        while len(args) > (len(layout) if isinstance(layout, tuple) else 1) and args[-1] is None:
            args = args[:-1]
        seen_by_name = isinstance(layout, dict) and not is_tensor_slot(layout)
        if not kwargs and (not seen_by_name or isinstance(args[0], Mapping)):
            return args[0] if len(args) == 1 else args
        architecture = self.draws.network.architecture
        names = architecture.adapter.signature(architecture.module).names
        if len(args) > len(names) or kwargs.keys() & set(names[: len(args)]):
            raise HumbleError(f"The predictor takes the arguments {list(names or layout or ())}, each of them once.")
        by_name = dict(zip(names, args, strict=False)) | kwargs
        if seen_by_name or layout is None or by_name.keys() != set(names[: len(by_name)]):
            return by_name
        in_order = tuple(by_name[name] for name in names[: len(by_name)])
        return in_order[0] if len(in_order) == 1 else in_order
