"""One file for each kind of prediction. A file that defines a ``Task`` joins by being here."""

from collections.abc import Iterator

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.aims import Aims
from humble_lightning.core.savable import Savable, import_parts
from humble_lightning.core.task import Task
from humble_lightning.errors import check_choice

import_parts(__name__)


def task_classes() -> dict[str, type[Task]]:
    """Every task by name. Where a step fits several, the first is taken."""
    return {name: cls for name, cls in Savable.kinds.items() if issubclass(cls, Task) and hasattr(cls, "outputs")}


def tasks_for(adapter: Adapter, aims: Aims | None = None, names: list[str] | None = None) -> Iterator[Task]:
    """Each task, with each kind of output, that ``adapter`` allows."""
    classes = task_classes()
    if adapter.task is not None:
        classes = {adapter.task: classes[check_choice("task", adapter.task, classes)]}
    if adapter.output_kind is not None:
        kinds = dict.fromkeys(kind for cls in classes.values() for kind in cls.outputs)
        check_choice("output", adapter.output_kind, kinds)
    for cls in classes.values():
        for output in cls.outputs:
            if adapter.output_kind in (None, output):
                yield cls.aiming_at(aims or Aims(), output, names, adapter.ignore_index)


def task_for(adapter: Adapter, aims: Aims | None = None, names: list[str] | None = None) -> Task:
    """The task that ``adapter`` names, yet to be calibrated. Unless it says otherwise, classification from logits."""
    return next(tasks_for(adapter, aims, names))
