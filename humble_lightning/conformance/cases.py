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


def _known_labels(signals: Tensor) -> Tensor:
    return (signals > 0).float().masked_fill(signals.abs() < 0.05, torch.nan)


def _loss_of_known_labels(outputs: Tensor, target: Tensor) -> Tensor:
    known = ~target.isnan()
    return F.binary_cross_entropy_with_logits(outputs[known], target[known])


PROBLEMS = {
    "classes": Problem(3, torch.argmax, F.cross_entropy),
    "one_logit": Problem(1, lambda signals: (signals[:1] > 0).float(), F.binary_cross_entropy_with_logits),
    "labels": Problem(3, _known_labels, _loss_of_known_labels),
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


class _Masks(Project):
    """Each feature of each item is a pixel, with a class of its own or the label 255."""

    CONVOLUTION: Any = nn.Conv2d
    SPACE: tuple[int, ...] = (ITEMS, FEATURES)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.head = self.CONVOLUTION(WIDTH, problem.outputs, 1)

    def make_encoder(self) -> nn.Module:
        return nn.Sequential(self.CONVOLUTION(1, WIDTH, 3, padding=1), nn.Tanh())

    @classmethod
    def collate(cls, examples: list[Example]) -> Any:
        images = default_collate(examples)[0].reshape(-1, 1, *cls.SPACE)
        return images, (3 * images[:, 0]).long().masked_fill(images[:, 0] < 0.1, 255)

    def loss(self, batch: Any) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)


class _Volumes(_Masks):
    """One channel, in three dimensions."""

    CONVOLUTION = nn.Conv3d
    SPACE = (2, 2, FEATURES)

    @classmethod
    def collate(cls, examples: list[Example]) -> Any:
        volumes, _ = super().collate(examples)
        return volumes, (volumes > 0.6).float()

    def loss(self, batch: Any) -> Tensor:
        return self.problem.loss(self(batch[0]), batch[1])


class _Tokens(_Sequences):
    """Each item is a token. The sequences are padded to one length, with the label -100."""

    @staticmethod
    def collate(examples: list[Example]) -> Any:
        items, _ = default_collate(examples)
        mask = torch.arange(ITEMS) < 2 + 2.9 * items[:, :1, 0]
        return items * mask[:, :, None], mask, items[:, :, 1:].argmax(2).masked_fill(~mask, -100)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.head(self.dropout(self.encoder(x)))

    def loss(self, batch: Any) -> Tensor:
        return self.problem.loss(self(batch[0], batch[1]).flatten(0, 1), batch[2].flatten())


BATCHES: dict[str, type[Project]] = {"tuples": Project, "images": _Images, "sequences": _Sequences, "graphs": _Graphs}
#: The projects with a target at each position of their input, and the one of ``PROBLEMS`` that each position poses.
DENSE: dict[str, tuple[type[Project], str]] = {
    "masks": (_Masks, "classes"),
    "volumes": (_Volumes, "one_logit"),
    "tokens": (_Tokens, "classes"),
}
_PROJECTS = BATCHES | {name: project for name, (project, _) in DENSE.items()}


@dataclass(frozen=True)
class Case:
    """A small project to check a method on.

    Args:
        problem: The kind of prediction, one of ``PROBLEMS``.
        batches: The kind of batch, one of ``BATCHES`` or ``DENSE``.
    """

    problem: str
    batches: str

    def __str__(self) -> str:
        return f"{self.problem}-{self.batches}"

    def module(self) -> Project:
        """A new, untrained one."""
        return _PROJECTS[self.batches](PROBLEMS[self.problem])

    def examples(self, count: int, seed: int) -> list[Example]:
        """``count`` rows, drawn by ``seed``, whose target follows from their inputs with some noise."""
        generator = torch.Generator().manual_seed(seed)
        items = torch.rand(count, ITEMS, FEATURES, generator=generator)
        signals = 3 * (items[:, :2, 1:].mean(1) - 0.5) + 0.1 * torch.randn(count, 3, generator=generator)
        return list(zip(items, map(PROBLEMS[self.problem].target, signals), strict=True))

    def collate(self, examples: list[Example]) -> Any:
        """One batch of these ``examples``."""
        return _PROJECTS[self.batches].collate(examples)

    def loader(self, count: int, seed: int, shuffle: bool = False) -> DataLoader:
        """Batches of 16 of the examples for ``count`` and ``seed``; with ``shuffle``, in random order."""
        examples: Any = self.examples(count, seed)
        return DataLoader(examples, batch_size=16, shuffle=shuffle, collate_fn=_PROJECTS[self.batches].collate)


CASES = list(itertools.starmap(Case, itertools.product(PROBLEMS, BATCHES)))
CASES += [Case(problem, batches) for batches, (_, problem) in DENSE.items()]
