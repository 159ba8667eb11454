"""Boundary distance: how far an input must move, along the sign of the gradient, for its label to change."""

import functools

import torch
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.gradients import Perturbed, by_rows, differentiating, input_gradient
from humble_lightning.core.plain import plain
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Mixture, Task
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError, check_count, check_positive


class BoundaryDistance(Score):
    """Scores minus the distance, so that inputs near a decision boundary are deferred. It uses no label.

    Args:
        max_distance: The largest step tried, in the inputs' units.
        steps: Bisections, each one forward pass.
        bounds: The range of valid inputs, or ``None``.
    """

    kind = name = "boundary_distance"
    stand_in = "confidence"

    def __init__(
        self, max_distance: float = 0.25, steps: int = 12, bounds: tuple[float, float] | None = (0.0, 1.0)
    ) -> None:
        self.max_distance = check_positive("max_distance", max_distance)
        self.steps = check_count("steps", steps)
        self.bounds = plain(bounds)

    def check(self, task: Task) -> None:
        if task.likelihood != "categorical":
            raise HumbleError("Boundary distance is a score for classification.")

    def __call__(self, predictor: Predictor, inputs: Inputs, mixture: Mixture) -> Tensor:
        if torch.compiler.is_exporting():
            raise HumbleError("Boundary distance needs gradients, which ONNX cannot take. Export another score.")
        log_probs = mixture["log_probs"].detach()
        batch = predictor.draws.network.architecture.batch(inputs, log_probs.argmax(1)).to(predictor.device)
        distance = by_rows(predictor, batch, functools.partial(self._distance, predictor))
        return -distance.to(log_probs).masked_fill(log_probs.isnan().any(1), torch.nan)

    def _distance(self, predictor: Predictor, batch: Batch) -> Tensor:
        """The batch's target is the label that the predictor gives."""
        task = predictor.task
        with differentiating():
            space = Perturbed(batch, self.bounds)
            label = batch.target.clone()
            start = space.clean.clone().requires_grad_()
            loss = task.attack_loss(predictor.mixture(space.inputs(start)), label)
            direction = input_gradient(loss, start).sign()
        near = torch.zeros_like(loss.detach())
        far = near + self.max_distance
        with torch.no_grad():
            for _ in range(self.steps):
                middle = (near + far) / 2
                moved = space.clip(space.clean + space.per_row(middle) * direction)
                changed = task.wrong(predictor.mixture(space.inputs(moved)), label)
                near = near.where(changed, middle)
                far = middle.where(changed, far)
        return far
