"""The ways to choose that judge each row by itself."""

from collections.abc import Callable

from torch import Tensor

from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Inputs, Rows
from humble_lightning.errors import HumbleError
from humble_lightning.selection.strategy import Strategy


class Random(Strategy):
    """The control."""

    name = "random"

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        batch = self.predictor.draws.network.architecture.batch(inputs)
        return {"merit": lots(len(batch) if batch.cuttable else len(self.predictor.draws.plain(inputs)))}


class Margin(Strategy):
    """The rows whose two likeliest classes are the closest (Scheffer et al., 2001)."""

    name = "margin"

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        return {"merit": doubt(self.predictor, self.predictor.mixture(inputs))}


class BALD(Strategy):
    """The rows on which the draws disagree the most (Houlsby et al., 2011)."""

    name = "bald"

    def __init__(self, predictor: Predictor, count: int) -> None:
        super().__init__(predictor, count)
        if predictor.draws.count < 2:
            raise HumbleError(f"{self.name} needs several draws. Add a method such as MCDropout, or select by margin.")

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        task = self.predictor.task
        mixture = task.pool(self.predictor.draws, inputs, None)  # all draws, even if the predictor stops early
        score = task.score(task.default_score, mixture)
        return {"merit": task.uncertainty(task.predict(mixture, score, score.isnan()))["epistemic"]}


def doubt(predictor: Predictor, mixture: Mixture) -> Tensor:
    """One minus the margin; where a row has not just one label, the task's own score."""
    task = predictor.task
    score = task.score(task.default_score, mixture)
    if task.likelihood != "categorical":
        return score
    probs = task.predict(mixture, score, score.isnan()).probs
    top, places = probs.topk(2)
    return probs.scatter(1, places[:, :1], 0).sum(1) + top[:, 1]  # without rounding to 0 for a sure network
