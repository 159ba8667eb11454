import pytest
import torch
from lightning.pytorch import seed_everything

from humble_lightning import PGD, SWAG, AdversarialTraining
from tests.helpers import Project, blobs, mlp, monitor, trainer


def test_the_step_sees_harder_inputs_within_the_budget_and_the_data_is_put_back():
    seen = []

    class Watching(Project):
        def training_step(self, batch, batch_idx):
            seen.append(batch[0].clone())
            return self.loss(batch)

    (x, y), module = blobs(64), Watching(mlp(norm=True), lr=0.0)
    trainer(AdversarialTraining(0.1, start=1, share=0.5), max_epochs=2).fit(module, iter_again([(x, y)]))
    assert torch.equal(x, blobs(64)[0])
    assert torch.equal(seen[0], x)
    assert torch.equal(seen[1][32:], x[32:])
    assert 0.099 < (seen[1] - x).abs().max() <= 0.1 + 1e-6
    assert module.eval().loss((seen[1], y)) > module.loss((x, y))
    assert module.net[1].num_batches_tracked == 2


def iter_again(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


@pytest.mark.slow
def test_it_makes_a_model_robust_and_composes_with_a_method():
    def rows(seed):
        """One strong feature, and seven exact ones that are too faint to survive the attack."""
        y = torch.randint(2, (256,), generator=(generator := torch.Generator().manual_seed(seed)))
        strong = (0.2 + 0.6 * y + 0.15 * torch.randn(256, generator=generator)).clamp(0, 1)
        return iter_again([(torch.cat([strong[:, None], (0.45 + 0.1 * y[:, None]).expand(-1, 7)], 1), y)])

    accuracy = []
    for extra in ([], [AdversarialTraining(0.1)]):
        seed_everything(0)
        module, watch = Project(mlp(dropout=0, outputs=2), lr=0.05), monitor(attacks=[PGD(0.1, 5)], calibration=rows(1))
        run = trainer(*extra, SWAG(3), watch, max_epochs=120)
        run.fit(module, rows(0))
        accuracy.append(run.test(module, rows(2), verbose=False)[0]["test_pgd/accuracy"])
    assert accuracy[1] > max(0.8, accuracy[0] + 0.2)
