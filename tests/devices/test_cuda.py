"""What takes a real GPU to show."""

import pytest
import torch
from torch import distributed, nn

import humble_lightning as H
from humble_lightning.trainer.ranks import PIECE_BYTES, gather_through
from tests.helpers import trainer

pytestmark = pytest.mark.only_on("cuda")


@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_tf32_does_not_reach_the_predictor(matmul):
    network = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 16))
    x = 5 * torch.randn(256, 64, 8, 8)
    predictor = H.calibrate(network, [(x, torch.randint(16, (256,)))])
    expected = predictor(x).probs
    torch.set_float32_matmul_precision(matmul)
    try:
        assert (predictor.cuda()(x).probs.cpu() - expected).abs().max() < 1e-5
        assert (network.cuda()(x.cuda()).softmax(1).cpu() - expected).abs().max() > 1e-4
        assert torch.get_float32_matmul_precision() == matmul
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


class Overflowing(H.BaselineCNN):
    def training_loss(self, inputs, target):
        # Memory that is handed out next holds NaN, so that an uninitialised buffer shows.
        for weight in [weight.clone() for weight in self.parameters() for _ in range(4)]:
            weight.data.fill_(torch.nan)
        return super().training_loss(inputs, target) * (1e9 if self.global_step == 0 else 1)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_overflow_in_the_first_step_is_skipped(optimizer):
    module = Overflowing(in_channels=1, image_size=8, widths=(8,), optimizer=optimizer)
    trainer(accelerator="cuda", precision="16-mixed", max_epochs=1).fit(module, datamodule=H.Digits())
    assert all(weight.isfinite().all() for weight in module.parameters())


def test_nccl_stages_a_piece_of_a_checkpoint_at_a_time():
    device = torch.device("cuda", 0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        weights = torch.rand(2 * PIECE_BYTES)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert torch.equal(gather_through(device, weights)[0], weights)
        assert torch.cuda.max_memory_allocated() - before < 3 * PIECE_BYTES < weights.nbytes
    finally:
        distributed.destroy_process_group()
