"""Image corruptions of growing strength."""

import io
from collections.abc import Sequence

import torch
from torch import Tensor

from humble_lightning.attacks.pgd import per_channel
from humble_lightning.core.batch import Batch
from humble_lightning.core.gradients import Perturbed
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError, check_choice

#: The strength at severities 1 to 5.
STRENGTHS: dict[str, Sequence[float]] = {
    "noise": (0.04, 0.08, 0.12, 0.18, 0.26),  # standard deviation
    "blur": (0.4, 0.6, 0.8, 1.1, 1.5),  # sigma, for each 32 pixels of the shorter side
    "contrast": (0.75, 0.5, 0.4, 0.25, 0.15),  # factor
    "rotation": (5, 15, 30, 45, 60),  # degrees
    "jpeg": (80, 50, 25, 15, 7),  # quality
}


class Shift:
    """A corruption for the monitor to apply to the test images.

    Args:
        name: ``noise``, ``blur``, ``contrast``, ``rotation`` or ``jpeg``.
        severities: From 1 to 5. The middle one is logged under the plain name, the others as ``noise_1`` and so on.
        mean: With ``std``, what the loader has normalised by, for each channel.
        std: See ``mean``.
        key: The input that holds the images, where several are floating-point.
    """

    def __init__(
        self,
        name: str,
        severities: Sequence[int] = (1, 3, 5),
        mean: list[float] | float = 0.0,
        std: list[float] | float = 1.0,
        key: str | None = None,
    ) -> None:
        self.name = check_choice("shift", name, STRENGTHS)
        self.mean = per_channel(mean)
        self.std = per_channel(std)
        self.key = key
        self.severities = sorted({int(check_choice("severity", level, range(1, 6))) for level in severities})
        if not self.severities:
            raise HumbleError("A shift needs at least one severity.")

    def check(self, batch: Batch) -> None:
        """Refuses a kind of ``batch`` that holds no images."""
        shape = Perturbed(batch, None, self.mean, self.std, self.key).clean.shape
        if len(shape) != 4 or shape[1] not in (1, 3):
            raise HumbleError(f"Shifts need images of shape (rows, 1 or 3, height, width), not {tuple(shape)}.")

    def check_task(self, task: Task) -> None:
        """Refuses to move pixels away from their labels, in a ``task`` that has one at each."""
        if self.name == "rotation" and task.spatial:
            raise HumbleError(f"A rotation would move pixels away from their labels in {task.kind}. Use another shift.")

    def __call__(self, inputs: Inputs, severity: int) -> Inputs:
        """Returns the corrupted inputs, in the form of ``inputs``."""
        self.check(Batch.of(inputs))
        space = Perturbed(Batch.of(inputs), (0.0, 1.0), self.mean, self.std, self.key)
        shifted = self._corrupt(space.clean.nan_to_num(), STRENGTHS[self.name][severity - 1]).clamp(0, 1)
        return space.inputs(shifted.where(~space.clean.isnan(), torch.nan))

    def _corrupt(self, images: Tensor, strength: float) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode, functional

        if self.name == "noise":
            # Seeded by each image, so that its noise does not depend on its batch.
            seeds = Batch.of(images).fingerprints().tolist()
            generators = (torch.Generator().manual_seed(seed ^ seed >> 32) for seed in seeds)
            noise = torch.stack([torch.randn(images.shape[1:], generator=generator) for generator in generators])
            return images + strength * noise.to(images)
        if self.name == "blur":
            side = min(images.shape[2:])
            sigma = strength * max(1, side / 32)
            width = 2 * min(round(3 * sigma), side - 1) + 1
            return functional.gaussian_blur(images, [width, width], [sigma, sigma])
        if self.name == "contrast":
            return functional.adjust_contrast(images, strength)
        if self.name == "rotation":
            return functional.rotate(images, strength, InterpolationMode.BILINEAR)
        pixels = (images * 255).round().to("cpu", torch.uint8).contiguous()
        return torch.stack([_through_jpeg(image, int(strength)) for image in pixels]).to(images) / 255


def _through_jpeg(pixels: Tensor, quality: int) -> Tensor:
    from PIL import Image
    from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

    encoded = io.BytesIO()
    to_pil_image(pixels).save(encoded, "JPEG", quality=quality)
    return pil_to_tensor(Image.open(encoded))
