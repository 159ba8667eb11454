"""An ensemble's calibration as it trains, on its first validation rows."""

from collections.abc import Iterable, Iterator

import torch
from lightning.pytorch import Trainer

from humble_lightning.core.batch import Batch
from humble_lightning.core.labels import target_tensor
from humble_lightning.core.network import Network
from humble_lightning.core.task import Task
from humble_lightning.core.trees import to_device
from humble_lightning.evaluation.scorecard import Scorecard
from humble_lightning.trainer.sources import Sources

#: It stops at the batch that reaches so many rows, or outputs of one member.
ROWS = 1000
OUTPUTS = 2**20


@torch.no_grad()
def validated(trainer: Trainer, task: Task, members: list[Network], loader: Iterable[object]) -> list[dict[str, float]]:
    """The figures that need no gate: of all members together, and then of each."""
    cards = [Scorecard() for _ in range(len(members) + 1)]
    rows = numbers = 0
    for batch in _labelled(task, Sources(trainer, members[0].architecture).batches(loader)):
        each = [member(batch.inputs) for member in members]
        each, target = to_device(batch.select((each, target_tensor(batch.target, each[0]))), "cpu")
        outputs = torch.stack(each)
        for card, part in zip(cards, [outputs, *outputs.split(1)], strict=True):
            card.update_ungated(task, part, target, rows + torch.arange(len(target)))
        rows += len(batch)
        numbers += outputs[0].numel()
        if rows >= ROWS or numbers >= OUTPUTS:
            break
    return [card.values("val_clean") for card in cards]


def _labelled(task: Task, batches: Iterable[Batch]) -> Iterator[Batch]:
    return filter(len, (task.labelled(batch)[0] for batch in batches))
