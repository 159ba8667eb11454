"""Brings what callbacks hold back from the processes that ``ddp_spawn`` and ``ddp_notebook`` start.

No hook runs in the process that started them, so the launcher's own two methods for extra results are extended.
"""

import functools
import importlib
from typing import Any

import cloudpickle

from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import PACKAGES

KEY = "humble_lightning"


def carry_back(base: type) -> None:
    """From now on, each callback of class ``base`` sends ``outcome(trainer)`` to its original's ``take_outcome``."""
    for package in PACKAGES:
        module = importlib.import_module(f"{package.__name__}.strategies.launchers.multiprocessing")
        _extend(module._MultiProcessingLauncher, base)


def _extend(launcher: Any, base: type) -> None:
    send = launcher.get_extra_results
    receive = launcher.update_main_process_results

    @functools.wraps(send)
    def send_outcomes(self: Any, trainer: Any) -> dict[str, Any]:
        outcomes = {each.state_key: each.outcome(trainer) for each in internals.callbacks(trainer, base)}
        # As bytes, since shared tensors would not outlive their process.
        return send(self, trainer) | {KEY: cloudpickle.dumps(outcomes)}

    @functools.wraps(receive)
    def receive_outcomes(self: Any, trainer: Any, extra: dict[str, Any]) -> None:
        receive(self, trainer, extra)
        outcomes = cloudpickle.loads(extra[KEY]) if KEY in extra else {}  # written by this program's own child
        for callback in internals.callbacks(trainer, base):
            if callback.state_key in outcomes:
                callback.take_outcome(trainer, outcomes[callback.state_key])

    launcher.get_extra_results = send_outcomes
    launcher.update_main_process_results = receive_outcomes
