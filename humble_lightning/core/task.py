"""The contract of a task, which owns all that depends on the kind of prediction."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from humble_lightning.core.aims import Aims, Conformal, as_conformal
from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import Draws
from humble_lightning.core.savable import Savable
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs, Rows, join_rows
from humble_lightning.errors import HumbleError

# Mixing makes many passes over the outputs, so on a CPU it takes as many at a time as stay in the cache.
MIX_LIMIT = 2**19

#: What the draws say about each row, before any calibration.
type Mixture = Rows
#: A named tuple of tensors with rows first, among them ``score``, ``deferred``, ``aleatoric`` and ``epistemic``.
#: Its ``novelty`` and ``unfamiliar`` are ``None`` by default.
type Prediction = Any
#: For each metric by name: what makes it, then the tensors to update it with.
type Measures = dict[str, tuple[Callable[..., Any], *tuple[Tensor, ...]]]


@dataclass(frozen=True)
class Scored:
    """What a project's step compared with a target.

    Attributes:
        values: The prediction as a loss or a metric got it; for a decision, what it was taken from.
        target: The target as it got it.
        expects: What a known loss takes ``values`` for: ``logits``, ``log_probs``, ``probs``, ``mean``, or ``ranks``
            for a decision. ``None`` where that is unknown.
        variance: The variance that came with a mean.
        binary: Whether a known loss takes each value for a question of its own, as binary cross-entropy does.
        counted: Which of the target's positions ``values`` holds, if not all.
    """

    values: Tensor
    target: Tensor
    expects: str | None = None
    variance: Tensor | None = None
    binary: bool = False
    counted: Tensor | None = None


class Task(nn.Module, Savable):
    """Turns the draws' outputs into a prediction, and says how to calibrate, measure, attack and show it.

    In its methods:

    - ``inputs`` are a batch's, ``draws`` are the Predictor's, and ``outputs`` are what a network or the draws give.
    - ``mixture`` is what ``mix`` made of them, with the draws' ``own`` values; ``prediction`` is what ``predict`` gave.
    - ``target`` has each row's truth, and ``goal`` the wrong answer that an attack pursues.
    - ``score`` is the gate's, as its ``name`` or its values. Rows above ``threshold`` are ``deferred``.
    - ``rows`` holds the numbers that were kept of each row, and ``metrics`` the figures of all of them.

    Args:
        output: What the network's outputs are: one of ``outputs``.
        conformal: The prediction sets or intervals.
        names: Of the classes or targets.
        ignore_index: The target of rows that have no label.
    """

    #: The kinds of output that it takes. The first is the default.
    outputs: ClassVar[tuple[str, ...]]
    #: The scores that it computes. The first is the default.
    scores: ClassVar[tuple[str, ...]]
    #: Those that need several draws.
    disagreement_scores: ClassVar[tuple[str, ...]]
    #: The family of one draw's distribution, for methods whose mathematics depends on it.
    likelihood: ClassVar[str]
    #: The metrics that need no gate, and those that tables show first.
    ungated: ClassVar[tuple[str, ...]]
    headline: ClassVar[tuple[str, ...]]
    #: What a row's ``error`` is called, and where it needs saying, what makes a row wrong.
    error_name: ClassVar[str]
    wrong_means: ClassVar[str] = ""
    #: The fields of its answers that a drift alarm watches.
    watched: ClassVar[tuple[str, ...]] = ("score",)
    #: What a row's ``parts`` are called.
    part_name: ClassVar[str] = "class"
    #: Whether its outputs are separate yes-or-no questions. It decides between tasks that explain a step alike.
    independent: ClassVar[bool] = False
    #: Whether its targets lie on the input's own grid, so that the input must not be moved without them.
    spatial: ClassVar[bool] = False

    def __init__(
        self,
        output: str,
        conformal: Conformal | dict[str, Any] | None,
        names: list[str] | None,
        ignore_index: int | None,
    ) -> None:
        super().__init__()
        self.output = output
        self.conformal = as_conformal(conformal)
        self.names = names
        self.ignore_index = ignore_index

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        """A task that is yet to be calibrated. It refuses ``aims`` that make no sense for it."""
        raise NotImplementedError

    # Reading a project

    @property
    def paired(self) -> bool:
        """Whether the module returns a spread beside its mean."""
        return False

    def takes(self, outputs: Tensor, target: Any) -> bool:
        """Whether these shapes and values alone speak for this task."""
        return False

    def explains(self, outputs: Tensor, target: Any, scored: Scored) -> bool:
        """Whether a step that ``scored`` this meant the prediction that these outputs give, and this target."""
        raise NotImplementedError

    def check_outputs(self, outputs: Tensor, squashed: bool) -> None:
        """Refuses outputs that contradict ``output``. ``squashed`` ones came straight from a softmax or sigmoid."""

    def adopt(self, outputs: Tensor) -> None:
        """Sees a few rows' outputs before calibration. It refuses names and aims that do not fit them."""
        if self.names is not None and len(self.names) != (needed := self.name_count(outputs)):
            raise HumbleError(f"The model needs {needed} names, one for each class or target, and got {self.names}.")

    def name_count(self, outputs: Tensor) -> int:
        """How many ``names`` one network's outputs need."""
        raise NotImplementedError

    def labels(self, count: int) -> list[str]:
        """The ``names``, or without any the numbers below ``count``."""
        return self.names or list(map(str, range(count)))

    def observations(self, target: Any) -> float:
        """How many labels a row has on average, over which a step's loss is a mean too."""
        return 1.0

    def labelled(self, batch: Batch) -> tuple[Batch, Tensor | slice]:
        """The batch of the rows that have a label, and where they are in ``batch``."""
        if self.ignore_index is None or not isinstance(batch.target, Tensor):
            return batch, slice(None)
        ignored = batch.target == self.ignore_index
        if not ignored.any():
            return batch, slice(None)
        rows = ~batch.select(ignored.reshape(len(ignored), -1).all(1)).cpu()
        return dataclasses.replace(batch, target=self.filled(batch.target)).take(rows), rows

    def filled(self, target: Any) -> Any:
        """The target with a valid value for each one that is ignored, for rows that run without counting."""
        if self.ignore_index is None or not isinstance(target, Tensor):
            return target
        return target.masked_fill(target == self.ignore_index, 0)

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        """A batch's targets, checked and in the one form that the other methods take."""
        raise NotImplementedError

    # Predicting

    def pool(self, draws: Draws, inputs: Inputs, score: str | None) -> Mixture:
        """Runs the draws, and mixes their outputs."""
        outputs = at_least_float32(draws(inputs))
        if torch.compiler.is_exporting() or outputs.numel() <= MIX_LIMIT or not outputs.is_cpu:
            return self.mix(outputs, draws.own(outputs), score)
        rows = max(1, MIX_LIMIT // outputs[:, 0].numel())
        return join_rows([self.mix(part, draws.own(part), score) for part in outputs.split(rows, dim=1)])

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        """Pools outputs of shape ``(draws, rows, ...)``, with what ``Draws.own`` gave and ``score`` will need."""
        raise NotImplementedError

    @property
    def default_score(self) -> str:
        """What the gate ranks by, unless the user chooses."""
        return self.scores[0]

    def score(self, name: str, mixture: Mixture) -> Tensor:
        """One number for each row. Larger means less sure."""
        raise NotImplementedError

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> Prediction:
        """The answer that users get."""
        raise NotImplementedError

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        """Each row's loss, which the risk is the mean of: a boolean, or a share between 0 and 1."""
        raise NotImplementedError

    def uncertainty(self, prediction: Prediction) -> Rows:
        """One number for each row of ``aleatoric``, and one of ``epistemic``."""
        rows = len(prediction.score)
        return {name: getattr(prediction, name).reshape(rows, -1).sum(1) for name in ("aleatoric", "epistemic")}

    def columns(self, prediction: Prediction) -> dict[str, Any]:
        """The prediction as a table's columns: tensors of one number a row, or lists of texts or of maps."""
        raise NotImplementedError

    # Calibrating

    @property
    def tunes(self) -> bool:
        """Whether ``tune`` learns from labels, so that its rows cannot also back a guarantee."""
        raise NotImplementedError

    def condensed(self, mixture: Mixture, target: Tensor, seeds: Tensor) -> Rows:
        """What calibration keeps of each row, ``target`` among it. ``score`` and the next five methods get just that.

        To it is added each row's ``group``, where rows have one.

        ``seeds`` holds an integer for each row, for a task that keeps a random part.
        """
        return mixture | {"target": target}

    def outcomes(self, rows: Rows) -> Rows:
        """Each condensed row's loss ``wrong``, its ``error`` as in ``row_values``, and a finer ``loss`` without ties.

        ``kind`` is an integer by which data may be sorted without its rows being any less independent.
        """
        raise NotImplementedError

    def watched_values(self, rows: Rows, score: Tensor) -> Rows:
        """The ``watched`` fields of the answers to condensed rows."""
        answer = self.predict(rows, score, score.isnan())
        return {name: getattr(answer, name) for name in self.watched}

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        """Fits the temperature or the noise, and returns notes for the user."""
        raise NotImplementedError

    def conformalise(self, mixture: Mixture, target: Tensor, confidence: float | None) -> list[str]:
        """Fits the sets or intervals, to hold on average or with ``confidence``, and returns notes for the user."""
        raise NotImplementedError

    # Attacking

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        """What an untargeted attack raises, for each row."""
        raise NotImplementedError

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        """The most promising wrong answers for each row, to be pursued with ``goal_loss``."""
        raise NotImplementedError

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        """What rises as each row nears its goal."""
        raise NotImplementedError

    def winning_level(self, score: str, threshold: float, mixture: Mixture) -> float:
        """A ``goal_loss`` below which the goal cannot be a row's answer, under this gate."""
        return -math.inf

    # Measuring

    def measures(self, prediction: Prediction, target: Tensor) -> Measures:
        """The task's own metrics. Those of the gate are the same for every task."""
        raise NotImplementedError

    def likeness(self, prediction: Prediction, reference: Prediction) -> Measures:
        """The metrics of how close a prediction comes to ``reference``, which is another model's."""
        raise HumbleError(f"A reference can be compared with in classification and regression, not {self.kind}.")

    def row_values(self, prediction: Prediction, target: Tensor) -> Rows:
        """The few numbers kept for each row: ``target``, ``error``, ``nll``, ``aleatoric``, ``epistemic`` and more."""
        raise NotImplementedError

    def reliability(self, rows: Rows, metrics: dict[str, Any]) -> dict[str, Any]:
        """The reliability diagram, from the kept rows or from the metrics of ``measures``.

        It holds its ``axes``, and for each point what was ``stated``, its ``hits`` and ``rows``. Where those are not
        independent, it holds the ``low`` and ``high`` end of each point's interval too.
        """
        raise NotImplementedError

    def parts(self, rows: Rows) -> tuple[Tensor, list[str]] | None:
        """The class or range that each kept row counts in, and their names. ``None`` where a row is of several."""
        return None

    def part_figures(self, metrics: dict[str, Any]) -> list[dict[str, Any]]:
        """Where a row is of several parts: the ``name``, ``rows`` and ``metrics`` of each."""
        return []

    def checks(self, rows: Rows, metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """The name and the message of each fault that only this task can see."""
        yield from ()

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        """Whether the model is shown to do better than the best constant answer."""
        raise NotImplementedError

    def pictures(self, image: Tensor, mixture: Mixture, target: Tensor) -> dict[str, Tensor]:
        """What a gallery shows of a row's ``image``, by title. Each has the shape ``(1 or 3, height, width)``."""
        return {"image": image} if image.ndim == 3 and len(image) in (1, 3) else {}

    def caption(self, rows: Rows, row: int) -> str:
        """What a gallery says under the picture of the one numbered ``row``."""
        raise NotImplementedError
