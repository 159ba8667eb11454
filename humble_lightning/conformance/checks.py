"""The contract of a method, as checks of a real fit and test."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from humble_lightning.attacks import PGD
from humble_lightning.callbacks import DeepEnsemble, Method, UncertaintyMonitor
from humble_lightning.conformance.cases import Case, Project
from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.deployment.predictor_file import load_predictor

EPOCHS = 3
PROBED_ROWS = 6


def check_method(make_method: Callable[[], Method], case: Case, accelerator: str = "cpu") -> None:
    """Fits and tests a small project with a method, and checks what every method promises.

    Args:
        make_method: Gives a new instance of the method. Its class will do.
        case: The task and the kind of batch, one of ``CASES``.
        accelerator: Where to fit and test, as for the Trainer.

    Raises:
        AssertionError: With the promise that is broken.
    """
    with tempfile.TemporaryDirectory() as folder, own_randomness(torch.device("cpu")):
        trial = _Trial.run(make_method, case, _Place(Path(folder), accelerator))
        for check in CHECKS:
            if not check(trial):
                raise AssertionError(f"{type(trial.method).__name__} on {case} breaks a promise: {check.__doc__}")


@dataclass
class _Place:
    folder: Path
    accelerator: str


@dataclass
class _Trial:
    make_method: Callable[[], Method]
    method: Method
    case: Case
    place: _Place
    module: Project
    #: The module after the fit, before the test.
    before: dict[str, Any]
    predictor: Predictor

    @classmethod
    def run(cls, make_method: Callable[[], Method], case: Case, place: _Place) -> _Trial:
        method = make_method()
        module, trainer, monitor = _fit(method, case, place, "0.ckpt")
        before = _condition(module)
        trainer.test(module, case.loader(33, seed=3), verbose=False)
        return cls(make_method, method, case, place, module, before, monitor.predictor)

    def batch(self, rows: slice = slice(None)) -> Batch:
        examples = self.case.examples(PROBED_ROWS, seed=4)[rows]
        return self.predictor.draws.network.architecture.split(self.case.collate(examples)).to(self.predictor.device)

    def agrees(self, other: Predictor) -> bool:
        inputs = self.batch().inputs
        expected = self.predictor(inputs)
        pairs = [
            (ours.cpu().double(), theirs.cpu().double())
            for ours, theirs in zip(expected, other(inputs), strict=True)
            if ours is not None
        ]
        return all(nearly_equal(*pair) or torch.allclose(*pair, rtol=0, atol=1e-6) for pair in pairs)


def _draws_differ(trial: _Trial) -> bool:
    """Several draws are not all the same."""
    outputs = trial.predictor.draws(trial.batch().inputs)
    return len(outputs) == trial.predictor.draws.count and (len(outputs) == 1 or bool(outputs.std(0).amax() > 0))


def _loop_equals_fast_path(trial: _Trial) -> bool:
    """A plain loop over the draws gives what the fastest way does."""
    inputs = trial.batch().inputs
    fast = trial.predictor.draws(inputs)
    plans = {part: part.plan for part in trial.predictor.modules() if isinstance(part, NetworkDraws)}
    for part in plans:
        part.plan = {"vectorise": False}
    looped = trial.predictor.draws(inputs)
    for part, plan in plans.items():
        part.plan = plan
    return nearly_equal(looped, fast)


def _same_alone(trial: _Trial) -> bool:
    """A row gets the same draws alone as in a batch."""
    together = trial.predictor.draws(trial.batch().inputs)
    alone = [trial.predictor.draws(trial.batch(slice(row, row + 1)).inputs) for row in range(PROBED_ROWS)]
    return nearly_equal(torch.cat(alone, dim=1), together)


def _same_after_reload(trial: _Trial) -> bool:
    """The saved predictor, opened on the CPU with a new module, gives the same answers."""
    path = trial.place.folder / "predictor.pt"
    trial.predictor.save(path)
    return trial.agrees(load_predictor(path, trial.case.module()))


def _same_after_a_move(trial: _Trial) -> bool:
    """The predictor gives the same answers in double precision, and back on the device that made it."""
    moves: list[Any] = [torch.float64, trial.predictor.device]
    path = trial.place.folder / "predictor.pt"
    return all(trial.agrees(load_predictor(path, trial.case.module()).to(move)) for move in moves)


def _gradients_reach_the_input(trial: _Trial) -> bool:
    """An attack gets a true gradient through all draws."""
    batch = trial.batch()
    return not PGD(0.1).masked_rows(trial.predictor, batch.inputs, batch.target).any()


def _module_is_left_as_it_was(trial: _Trial) -> bool:
    """Testing, and calling the predictor, change nothing on the user's module."""
    now = _condition(trial.module)
    return now.keys() == trial.before.keys() and all(_identical(now[key], trial.before[key]) for key in now)


def _same_in_an_ensemble(trial: _Trial) -> bool:
    """In an ensemble of separate fits, the first member has the draws that it has alone."""
    if trial.method.role == "ensemble":
        return True
    paths: list[str | Path] = [trial.place.folder / "0.ckpt", trial.place.folder / "1.ckpt"]
    _fit(trial.make_method(), trial.case, trial.place, "1.ckpt")
    trainer, monitor = _trainer([trial.make_method(), DeepEnsemble(checkpoints=paths)], trial.case, trial.place)
    trainer.test(trial.case.module(), trial.case.loader(16, seed=3), verbose=False)
    inputs = trial.batch().inputs
    alone = trial.predictor.draws(inputs)
    together = monitor.predictor.draws(inputs)
    return len(together) == 2 * len(alone) and nearly_equal(together[: len(alone)], alone)


CHECKS = (
    _draws_differ,
    _loop_equals_fast_path,
    _same_alone,
    _same_after_reload,
    _same_after_a_move,
    _gradients_reach_the_input,
    _module_is_left_as_it_was,
    _same_in_an_ensemble,
)


def _trainer(methods: list[Method], case: Case, place: _Place) -> tuple[Trainer, UncertaintyMonitor]:
    monitor = UncertaintyMonitor(calibration=case.loader(48, seed=2), training=case.loader(64, seed=0), report=False)
    trainer = Trainer(
        accelerator=place.accelerator,
        devices=1,
        max_epochs=EPOCHS,
        callbacks=[*methods, monitor],
        default_root_dir=place.folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return trainer, monitor


def _fit(method: Method, case: Case, place: _Place, checkpoint: str) -> tuple[Project, Trainer, UncertaintyMonitor]:
    module = case.module()
    trainer, monitor = _trainer([method], case, place)
    trainer.fit(module, case.loader(64, seed=0, shuffle=True), case.loader(16, seed=1))
    trainer.save_checkpoint(place.folder / checkpoint, weights_only=False)
    return module, trainer, monitor


def _condition(module: nn.Module) -> dict[str, Any]:
    """Its weights, and each layer's class, mode, hooks and the names of its attributes."""
    layers = {
        f"layer {name}": (
            type(layer),
            layer.training,
            len(layer._forward_hooks),
            len(layer._forward_pre_hooks),
            set(vars(layer)),
        )
        for name, layer in module.named_modules()
    }
    return copy.deepcopy(dict(module.state_dict())) | layers


def _identical(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else first == second
