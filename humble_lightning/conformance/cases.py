"""Small projects: each kind of prediction, on each kind of batch. A new task or kind joins by one line in a table."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

# Every example is this many items, such as tokens or nodes, of this many features in [0, 1].
ITEMS = 4
FEATURES = 4
WIDTH = 12

type Example = tuple[Tensor, Tensor]


class Problem(NamedTuple):
    """A task with one kind of output: how many outputs, the target for three signals, and the step's loss."""

    outputs: int
    target: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]


PROBLEMS = {
    "classes": Problem(3, torch.argmax, F.cross_entropy),
    "one_logit": Problem(1, lambda signals: (signals[:1] > 0).float(), F.binary_cross_entropy_with_logits),
    "mean": Problem(2, lambda signals: signals[:2], F.mse_loss),
    "mean_logvar": Problem(
        2, lambda signals: signals[:1], lambda out, y: F.gaussian_nll_loss(out[:, :1], y, out[:, 1:].exp())
    ),
}


class Project(LightningModule):
    """Takes ``(inputs, target)`` tuples. Its last layer is ``head``."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        self.encoder = self.make_encoder()
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(WIDTH, problem.outputs)

    def make_encoder(self) -> nn.Module:
        """All that comes before the dropout."""
        return nn.Sequential(nn.Flatten(), nn.Linear(ITEMS * FEATURES, WIDTH), nn.Tanh())

    @staticmethod
    def collate(examples: list[Example]) -> Any:
        """A batch of this kind."""
        return default_collate(examples)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.encoder(x)))

    def loss(self, batch: Any) -> Tensor:
        """What every step computes."""
        return self.problem.loss(self(batch[0]), batch[1])

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("loss", self.loss(batch), batch_size=1)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


class _Images(Project):
    """A convolution with BatchNorm, on dictionaries with unusual keys."""

    def make_encoder(self) -> nn.Module:
        return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten())

    @staticmethod
    def collate(examples: list[Example]) -> Any:
        items, target = default_collate(examples)
        return {"scan": items[:, None], "site": torch.zeros(len(target), dtype=torch.long), "finding": target}

    def loss(self, batch: Any) -> Tensor:
        return self.problem.loss(self(batch["scan"]), batch["finding"])


class _Sequences(Project):
    """Two inputs, of which the second is optional, and a bare ``squeeze()``."""

    def make_encoder(self) -> nn.Module:
        return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh())

    @staticmethod
    def collate(examples: list[Example]) -> Any:
        items, target = default_collate(examples)
        return items, items[:, :, 0] > 0.2, target

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        features = self.encoder(x) if mask is None else self.encoder(x) * mask[:, :, None]
        return self.head(self.dropout(features.mean(1, keepdim=True).squeeze()))

    def loss(self, batch: Any) -> Tensor:
        return self.problem.loss(self(batch[0], mask=batch[1]).reshape(len(batch[2]), -1), batch[2])


@dataclass
class Graphs:
    """Several graphs as one, which cannot be cut along its first axis."""

    x: Tensor
    edge_index: Tensor
    batch: Tensor
    y: Tensor


class _Graphs(_Sequences):
    @staticmethod
    def collate(examples: list[Example]) -> Any:
        nodes = [items[: 2 + int(items[0, 0] * 2.9)] for items, _ in examples]
        membership = torch.arange(len(nodes)).repeat_interleave(torch.tensor(list(map(len, nodes))))
        sources = (membership[:-1] == membership[1:]).nonzero()[:, 0]
        target = torch.stack([target for _, target in examples])
        return Graphs(torch.cat(nodes), torch.stack([sources, sources + 1]), membership, target)

    def forward(self, graphs: Graphs) -> Tensor:  # type: ignore[override]
        features = self.dropout(self.encoder(graphs.x))
        features = features.index_add(0, graphs.edge_index[1], features[graphs.edge_index[0]])
        pooled = features.new_zeros(int(graphs.batch[-1]) + 1, WIDTH).index_add(0, graphs.batch, features)
        return self.head(pooled / ITEMS)

    def loss(self, batch: Any) -> Tensor:
        return self.problem.loss(self(batch), batch.y)


BATCHES: dict[str, type[Project]] = {"tuples": Project, "images": _Images, "sequences": _Sequences, "graphs": _Graphs}


@dataclass(frozen=True)
class Case:
    """One of ``PROBLEMS`` on one of ``BATCHES``."""

    problem: str
    batches: str

    def __str__(self) -> str:
        return f"{self.problem}-{self.batches}"

    def module(self) -> Project:
        """A new, untrained one."""
        return BATCHES[self.batches](PROBLEMS[self.problem])

    def examples(self, count: int, seed: int) -> list[Example]:
        """Rows whose target follows from their inputs, with some noise."""
        generator = torch.Generator().manual_seed(seed)
        items = torch.rand(count, ITEMS, FEATURES, generator=generator)
        signals = 3 * (items[:, :2, 1:].mean(1) - 0.5) + 0.1 * torch.randn(count, 3, generator=generator)
        return list(zip(items, map(PROBLEMS[self.problem].target, signals), strict=True))

    def collate(self, examples: list[Example]) -> Any:
        """One batch of them."""
        return BATCHES[self.batches].collate(examples)

    def loader(self, count: int, seed: int, shuffle: bool = False) -> DataLoader:
        """Batches of 16 such rows."""
        examples: Any = self.examples(count, seed)
        return DataLoader(examples, batch_size=16, shuffle=shuffle, collate_fn=BATCHES[self.batches].collate)


CASES = list(itertools.starmap(Case, itertools.product(PROBLEMS, BATCHES)))
