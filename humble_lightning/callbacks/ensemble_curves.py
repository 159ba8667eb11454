"""An ensemble's calibration as it trains, on its first validation rows."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from lightning.pytorch import Trainer

from humble_lightning.core.batch import Batch
from humble_lightning.core.network import Network
from humble_lightning.core.task import Task
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import to_device
from humble_lightning.evaluation.scorecard import Scorecard
from humble_lightning.trainer.sources import Sources

#: It stops at the batch that reaches so many rows, or outputs of one member.
ROWS = 1000
OUTPUTS = 2**20


@torch.no_grad()
def validated(trainer: Trainer, task: Task, members: list[Network], loader: Iterable[object]) -> list[dict[str, float]]:
    """The figures that need no gate: of all members together, and then of each."""
    cards = [Scorecard(task.ungated) for _ in range(len(members) + 1)]
    rows = numbers = 0
    for batch in _labelled(task, Sources(trainer, members[0].architecture).batches(loader)):
        outputs = at_least_float32(torch.stack([member(batch.inputs) for member in members]))
        for card, part in zip(cards, itertools.chain([outputs], outputs.split(1)), strict=True):
            mixture = task.mix(part, {}, None)
            mixture, target = to_device(batch.select((mixture, task.targets(batch.target, mixture))), "cpu")
            nothing = torch.zeros(len(target))
            card.feed(
                task.measures(task.predict(mixture, nothing, nothing.bool()), target), rows + torch.arange(len(target))
            )
        rows += len(batch)
        numbers += outputs[0].numel()
        if rows >= ROWS or numbers >= OUTPUTS:
            break
    return [{f"val_clean/{name}": each.value for name, each in card.estimates().items()} for card in cards]


def _labelled(task: Task, batches: Iterable[Batch]) -> Iterator[Batch]:
    return filter(len, (task.labelled(batch)[0] for batch in batches))
