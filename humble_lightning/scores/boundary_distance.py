"""Boundary distance: how far an input must move, along the sign of the gradient, for its label to change."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.gradients import Perturbed, by_rows, differentiating
from humble_lightning.core.inputs import Inputs, take_rows, to_device
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Mixture
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.tasks.classification import Classification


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
        self.steps, self.bounds = check_count("steps", steps), bounds

    def __call__(self, predictor: Predictor, inputs: Inputs, mixture: Mixture) -> Tensor:
        if not isinstance(predictor.task, Classification):
            raise HumbleError("Boundary distance is a score for classification.")
        if torch.compiler.is_exporting():
            raise HumbleError("Boundary distance needs gradients, which ONNX cannot take. Export another score.")
        inputs, log_probs = to_device(inputs, predictor.device), mixture["log_probs"].detach()
        label = log_probs.argmax(1)
        distance = by_rows(
            predictor, inputs, lambda rows: self._distance(predictor, take_rows(inputs, rows), label[rows])
        )
        return -distance.to(log_probs).masked_fill(log_probs.isnan().any(1), torch.nan)

    def _distance(self, predictor: Predictor, inputs: Inputs, label: Tensor) -> Tensor:
        task = predictor.task
        with differentiating():
            space, label = Perturbed(inputs, self.bounds), label.clone()
            start = space.clean.clone().requires_grad_()
            loss = task.attack_loss(predictor.mixture(space.inputs(start)), label)
            direction = torch.autograd.grad(loss.sum(), start)[0].nan_to_num().sign()
        near = torch.zeros_like(loss.detach())
        far = near + self.max_distance
        with torch.no_grad():
            for _ in range(self.steps):
                middle = (near + far) / 2
                moved = space.clip(space.clean + space.per_row(middle) * direction)
                changed = task.wrong(predictor.mixture(space.inputs(moved)), label)
                near, far = near.where(changed, middle), middle.where(changed, far)
        return far

    def arguments(self) -> dict[str, Any]:
        return {"max_distance": self.max_distance, "steps": self.steps, "bounds": self.bounds}
