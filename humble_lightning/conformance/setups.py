"""Lightning's ways of training, on one small project. A new one joins by one line in ``SETUPS``."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from humble_lightning.callbacks import Method, UncertaintyMonitor
from humble_lightning.conformance.cases import Case
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError

ROWS = Case("classes", "tuples")
TRAINING_ROWS = 256
EPOCHS = 8
#: Chance is a third, and the noise in the labels leaves about nine tenths.
LEAST_ACCURACY = 0.6
#: How far a method may fall behind the plain network of the same fit: about three standard errors.
ACCURACY_SLACK = 0.1


class Net(LightningModule):
    """A classifier with BatchNorm and dropout, whose ``backbone`` comes before its ``head``."""

    def __init__(self) -> None:
        super().__init__()
        self.lr = 0.03
        self.build()

    def build(self) -> None:
        """Makes the layers."""
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(16, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(24, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]), add_dataloader_idx=bool(dataloader_idx))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)


class _Lazy(Net):
    def build(self) -> None:
        self.backbone = nn.Sequential(nn.Flatten(), nn.LazyLinear(24), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.LazyLinear(3)


class _Configured(Net):
    def build(self) -> None:
        pass

    def configure_model(self) -> None:
        if not hasattr(self, "head"):
            Net.build(self)


class _BuiltInSetup(Net):
    build = _Configured.build

    def setup(self, stage: str) -> None:
        _Configured.configure_model(self)  # type: ignore[arg-type]


class _Parametrized(Net):
    def build(self) -> None:
        super().build()
        parametrizations.weight_norm(self.backbone[1])


class _Compiled(Net):
    def build(self) -> None:
        super().build()
        self.forward = torch.compile(self.forward, backend="eager")  # type: ignore[method-assign]


class _TwoOptimisers(Net):
    """The second steps on every third batch."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(part.parameters(), self.lr) for part in (self.head, self.backbone)]

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizers: Any = self.optimizers()
        for optimizer in optimizers[: 1 if batch_idx % 3 else 2]:
            optimizer.step()
            optimizer.zero_grad()


class _Scheduled(Net):
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=1e-3)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class _Plateau(Net):
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}


class _WithClosure(torch.optim.Adam):
    """Evaluates the loss twice for each step, as L-BFGS and sharpness-aware training do."""

    def step(self, closure: Any = None) -> Any:
        closure()
        return super().step(closure)


class _Closure(Net):
    def configure_optimizers(self) -> Any:
        return _WithClosure(self.parameters(), self.lr)


class _Combined(Net):
    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return super().training_step([torch.cat(parts) for parts in zip(*batch.values(), strict=True)], batch_idx)


class _Stream(IterableDataset):
    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


def _shuffled(rows: Any, size: int) -> Any:
    return DataLoader(rows, size, shuffle=True)


class Data(LightningDataModule):
    """``training`` makes the training loader from the rows and the batch size."""

    def __init__(self, training: Callable[[Any, int], Any] = _shuffled, validations: int = 1) -> None:
        super().__init__()
        self.training = training
        self.validations = validations
        self.batch_size = 16

    def train_dataloader(self) -> Any:
        return self.training(ROWS.examples(TRAINING_ROWS, seed=0), self.batch_size)

    def val_dataloader(self) -> Any:
        return [DataLoader(ROWS.examples(64, seed=10 + number), 64) for number in range(self.validations)]  # type: ignore[arg-type]

    def test_dataloader(self) -> Any:
        return DataLoader(ROWS.examples(200, seed=2), 200)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Setup:
    """One way of training.

    Attributes:
        module: The project's class.
        callback: Makes one of Lightning's callbacks.
        trainer: The Trainer's arguments.
        data: The datamodule's arguments.
        tune: Runs on a ``Tuner`` with the module and its data before the fit.
        checkpoint: The ``ckpt_path`` to test.
    """

    module: type[Net] = Net
    callback: Callable[[], Any] | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    tune: Callable[..., Any] | None = None
    checkpoint: str | None = None


def _weighted(rows: Any, size: int) -> DataLoader:
    return DataLoader(rows, size, sampler=WeightedRandomSampler([1.0] * len(rows), len(rows)))


def _ready_batches(rows: Any, size: int) -> DataLoader:
    batches: Any = list(DataLoader(rows, size))
    return DataLoader(batches, batch_size=None)


def _halves(rows: Any, size: int) -> dict[str, DataLoader]:
    return {"first": _shuffled(rows[::2], size // 2), "second": _shuffled(rows[1::2], size // 2)}


def _callback(kind: Any, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return functools.partial(kind, *args, **kwargs)


SETUPS = {
    "plain": Setup(),
    # Callbacks
    "backbone_finetuning": Setup(callback=_callback(callbacks.BackboneFinetuning, EPOCHS - 1)),
    "accumulation_schedule": Setup(callback=_callback(callbacks.GradientAccumulationScheduler, {0: 1, 4: 4})),
    "pruning": Setup(
        callback=_callback(callbacks.ModelPruning, "l1_unstructured", parameter_names=["weight"], amount=0.03)
    ),
    "weight_averaging": Setup(callback=_callback(callbacks.EMAWeightAveraging, decay=0.8)),
    "stochastic_weight_averaging": Setup(callback=_callback(callbacks.StochasticWeightAveraging, 0.01, 0.5, 1)),
    "early_stopping": Setup(callback=_callback(callbacks.EarlyStopping, "loss", patience=1)),
    "timer": Setup(trainer={"max_time": "00:00:05:00"}),
    "best_checkpoint": Setup(
        callback=_callback(callbacks.ModelCheckpoint, monitor="loss", mode="max"), checkpoint="best"
    ),
    "on_exception_checkpoint": Setup(callback=_callback(callbacks.OnExceptionCheckpoint, "faults")),
    "learning_rate_finder": Setup(callback=_callback(callbacks.LearningRateFinder, 1e-2, 1e-1, 30)),
    "batch_size_finder": Setup(callback=_callback(callbacks.BatchSizeFinder, init_val=8, max_trials=2)),
    # The tuner
    "lr_find": Setup(tune=functools.partial(Tuner.lr_find, min_lr=1e-2, max_lr=1e-1, num_training=30)),
    "scale_batch_size": Setup(tune=functools.partial(Tuner.scale_batch_size, init_val=8, max_trials=2)),
    # Precision
    "16_mixed": Setup(trainer={"precision": "16-mixed"}),  # which is bf16 on a CPU
    "bf16_mixed": Setup(trainer={"precision": "bf16-mixed"}),
    "bf16_true": Setup(trainer={"precision": "bf16-true"}),
    "64_true": Setup(trainer={"precision": "64-true"}),
    # Loaders
    "stream": Setup(data={"training": lambda rows, size: DataLoader(_Stream(rows), size)}),
    "two_loaders": Setup(_Combined, data={"training": _halves}),
    "combined_loader": Setup(_Combined, data={"training": lambda *args: CombinedLoader(_halves(*args), "min_size")}),
    "weighted_sampler": Setup(data={"training": _weighted}),
    "batch_sampler": Setup(
        data={
            "training": lambda rows, size: DataLoader(rows, batch_sampler=BatchSampler(RandomSampler(rows), size, True))
        }
    ),
    "ready_batches": Setup(data={"training": _ready_batches}),
    "two_validations": Setup(data={"validations": 2}),
    "reloading": Setup(trainer={"reload_dataloaders_every_n_epochs": 1}),
    # Optimisation
    "two_optimisers": Setup(_TwoOptimisers),
    "one_cycle": Setup(_Scheduled),
    "plateau": Setup(_Plateau),
    "closure": Setup(_Closure),
    "accumulation": Setup(trainer={"accumulate_grad_batches": 3}),
    "clipping": Setup(trainer={"gradient_clip_val": 0.5}),
    "max_steps": Setup(trainer={"max_epochs": -1, "max_steps": 100}),
    "validation_in_mid_epoch": Setup(trainer={"val_check_interval": 5, "check_val_every_n_epoch": None}),
    "limited_batches": Setup(trainer={"limit_train_batches": 0.5, "num_sanity_val_steps": 0}),
    "fast_dev_run": Setup(trainer={"fast_dev_run": True}),
    "barebones": Setup(trainer={"barebones": True}),
    # Modules
    "lazy_layers": Setup(_Lazy),
    "configure_model": Setup(_Configured),
    "built_in_setup": Setup(_BuiltInSetup),
    "parametrized": Setup(_Parametrized),
    "compiled": Setup(_Compiled),
}


def check_setup(make_method: Callable[[], Method], name: str, accelerator: str = "cpu") -> HumbleError | None:
    """Fits and tests a method under one of ``SETUPS``, with the set-up's callback before it and after it.

    Args:
        make_method: Gives a new instance of the method. Its class will do.
        name: The set-up's key in ``SETUPS``.
        accelerator: Where to fit and test, as for the Trainer.

    Returns:
        ``None`` if its figures are the plain network's within noise; or its refusal, if that came before any step.

    Raises:
        AssertionError: If it was refused later, or its figures are off.
    """
    setup = SETUPS[name]
    for method_first in (False, True) if setup.callback else (False,):
        with tempfile.TemporaryDirectory() as folder, own_randomness(torch.device("cpu")):
            if (refusal := _run(make_method(), setup, method_first, folder, accelerator)) is not None:
                return refusal
    return None


def _run(method: Method, setup: Setup, method_first: bool, folder: str, accelerator: str) -> HumbleError | None:
    monitor = UncertaintyMonitor(report=False)
    ours = [method, monitor]
    theirs = [setup.callback()] if setup.callback else []
    settings: dict[str, Any] = {
        "accelerator": accelerator,
        "devices": 1,
        "max_epochs": EPOCHS,
        "default_root_dir": folder,
        "logger": False,
        "enable_checkpointing": any(isinstance(each, callbacks.Checkpoint) for each in theirs),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(callbacks=ours + theirs if method_first else theirs + ours, **settings | setup.trainer)
    module = setup.module()
    data = Data(**setup.data)
    try:
        if setup.tune:
            setup.tune(Tuner(trainer), module, datamodule=data)
        trainer.fit(module, datamodule=data)
        trainer.test(module, datamodule=data, ckpt_path=setup.checkpoint, verbose=False)
    except HumbleError as error:
        if trainer.global_step:
            raise AssertionError(f"The refusal came after {trainer.global_step} steps: {error}") from error
        return error
    if not trainer.fast_dev_run:  # type: ignore[attr-defined]
        _check_figures(method, module, monitor)
    return None


@torch.no_grad()
def _check_figures(method: Method, module: Net, monitor: UncertaintyMonitor) -> None:
    x, y = next(iter(Data().test_dataloader()))
    plain = float((module.eval()(x.to(module.head.weight.dtype)).argmax(1) == y).float().mean())
    results = monitor.results[0]
    accuracy = results["clean/accuracy"]
    if accuracy < max(LEAST_ACCURACY, plain - ACCURACY_SLACK):
        raise AssertionError(f"The accuracy is {accuracy:.3f}, and the plain network's {plain:.3f}.")
    if method.role != "training" and not results.rows["clean"]["epistemic"].mean() > 0:
        raise AssertionError("The draws do not differ.")
