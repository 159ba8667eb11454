"""The manual's table of pairs that make no sense. Each stops a fit before its first step."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import PGD, SWAG, AdversarialTraining, HumbleError, Laplace, MCDropout, MultiHeadCNN
from humble_lightning.conformance import Case
from tests.helpers import Project, loader, mlp, monitor, trainer

REGRESSION = Case("mean", "tuples")


def tokens(rows, seed):
    return DataLoader(TensorDataset(torch.randint(9, (rows, 4)), torch.randint(3, (rows,))), 8)


def embedding():
    return Project(nn.EmbeddingBag(9, 3))


def images(rows, seed):
    return loader(rows, seed, shape=(3, 32, 32))


@pytest.mark.parametrize(
    ("methods", "options", "module", "data", "cause"),
    [
        (lambda: [SWAG(), MCDropout()], {}, Project, loader, "cannot be combined"),
        (lambda: [Laplace()], {}, MultiHeadCNN, images, "cannot be combined"),
        (lambda: [MCDropout()], {}, lambda: Project(mlp(dropout=0)), loader, "no dropout call"),
        (lambda: [Laplace()], {}, embedding, tokens, "needs a Linear layer"),
        (lambda: [AdversarialTraining(0.1)], {}, embedding, tokens, "Tokens cannot"),
        (list, {"attacks": [PGD(0.1)]}, embedding, tokens, "Tokens cannot"),
        (list, {"shifts": ["blur"]}, Project, loader, "need images"),
        (list, {"temperature": True}, REGRESSION.module, REGRESSION.loader, "is for classification"),
        (list, {"score": "boundary_distance"}, REGRESSION.module, REGRESSION.loader, "for classification"),
        (list, {"score": "mutual_information"}, Project, loader, "only one"),
    ],
)
def test_it_is_refused_before_training(methods, options, module, data, cause):
    run = trainer(*methods(), monitor(**options))
    with pytest.raises(HumbleError, match=cause):
        run.fit(module(), data(32, 0), data(16, 1))
    assert run.global_step == 0
