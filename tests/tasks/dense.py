"""Modules whose inputs are their logits, so that every figure can be worked out apart from them."""

import lightning.pytorch as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import monitor, trainer


class Given(L.LightningModule):
    """``step`` takes the outputs and the rest of the batch."""

    def __init__(self, step=None):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.dropout = nn.Dropout(0.2)
        self.step = step

    def forward(self, x):
        return self.dropout(x) * self.scale

    def test_step(self, batch, batch_idx):
        if self.step is not None:
            self.step(self(batch[0]), *batch[1:])


def drawn(seed, *shape, axis=1, sharpness=1.0):
    """Logits, and classes drawn from them. Rows differ in how hard they are. Above 1 they are overconfident."""
    generator = torch.Generator().manual_seed(seed)
    ease = 0.5 + 3 * torch.rand(shape[0], *[1] * (len(shape) - 1), generator=generator)
    logits = ease * torch.randn(shape, generator=generator)
    noise = torch.rand(shape, generator=generator)
    target = (noise < logits.sigmoid()).float() if axis is None else (logits - (-noise.log()).log()).argmax(axis)
    return sharpness * logits, target


def hidden(target, value, share=0.2):
    return target.masked_fill(torch.rand(target.shape, generator=torch.Generator().manual_seed(5)) < share, value)


def batches(*tensors, size=7):
    return DataLoader(TensorDataset(*tensors), size)


def under_test(module, make, *methods, **settings):
    """``make`` gives the tensors of a seed. Returns the monitor."""
    watch = monitor(calibration=batches(*make(1)), **settings)
    trainer(*methods, watch).test(module, batches(*make(2)), verbose=False)
    return watch
