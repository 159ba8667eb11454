"""``fit``, ``validate``, ``test``, ``calibrate`` and ``predict``: one call of a Trainer that always has a monitor."""

import functools
import importlib
import inspect
import json
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console

from humble_lightning.callbacks import DeepEnsemble, PredictionWriter, SavedPredictor, UncertaintyMonitor
from humble_lightning.cli import configs
from humble_lightning.cli.checkpoints import KeepConfig, portable
from humble_lightning.cli.configs import Config
from humble_lightning.cli.parsing import parse
from humble_lightning.cli.trust import trust_options
from humble_lightning.core.devices import has_fast_bfloat16
from humble_lightning.core.digests import digest
from humble_lightning.data.batches import as_is
from humble_lightning.data.unlabelled import unlabelled
from humble_lightning.errors import HumbleError
from humble_lightning.files import claimed, harmless_objects, is_remote, local, writable
from humble_lightning.models.learner import Learner
from humble_lightning.report.terminal import print_answer
from humble_lightning.trainer.annotations import lenient_annotations

#: The monitor's settings that choose what is tested and shown, and leave the Predictor as it is.
TEST_ONLY_SETTINGS = ("name", "attacks", "shifts", "ood", "report")


def main(command: str, arguments: Sequence[str]) -> None:
    """Runs ``command``, and prints what it made and where."""
    run = Run(command, arguments)
    run.execute()
    if not run.trainer.is_global_zero:
        return
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if command == "fit":
        if path := getattr(run.trainer.checkpoint_callback, "best_model_path", None):
            console.print(f"Next: humble test --ckpt_path {path}{trust_options(portable(run.plain_settings()))}")
    elif command == "predict":
        console.print(f"Predictions: {', '.join(map(str, run.writer.paths))}")
    elif run.monitor.folder is not None:
        for results in run.monitor.results:
            print_answer([results], Console())
        saved = (run.monitor.folder / "predictor.pt").exists()
        console.print(f"{'Results, report and predictor.pt' if saved else 'Results and report'}: {run.monitor.folder}")
        if command == "calibrate" and run.settings.output:
            with claimed(run.settings.output) as path:
                run.monitor.predictor.save(path)
            console.print(f"The new predictor: {path}")


class Run:
    """One command. Construction only parses, so ``settings`` can be read and changed before anything is built.

    Args:
        command: ``fit``, ``validate``, ``test`` or ``predict``.
        arguments: All that follows it on the command line.
        own_checkpoint: Whether the caller made the checkpoint, which may then name any code.
    """

    # Made by ``build``; the writer only for ``predict``.
    datamodule: Any
    model: LightningModule
    monitor: UncertaintyMonitor
    trainer: Trainer
    writer: PredictionWriter

    @lenient_annotations()
    def __init__(self, command: str, arguments: Sequence[str], own_checkpoint: bool = False) -> None:
        parsed = parse(command, arguments, own_checkpoint)
        self.command = command
        self.settings = parsed.settings
        #: Where the default logger writes, in place of a new ``lightning_logs/version_N``.
        self.log_folder: Path | None = None
        self._parser = parsed.parser
        self._lightning = parsed.lightning
        self._fit_record = parsed.fit_record
        self._predictor_file = parsed.predictor_file

    @lenient_annotations()
    def plain_settings(self) -> Config:
        """Returns all settings, defaults included, as values that JSON can hold."""
        text = self._parser.dump(self.settings, format="json", skip_unset=False, skip_validation=True)
        return json.loads(text)

    @lenient_annotations()
    def check(self) -> None:
        """Lets every constructor check its settings, without reading any data."""
        self._parser.instantiate(self.settings)

    def execute(self) -> None:
        """Builds the objects and runs the command."""
        self.build()
        self.launch()

    @lenient_annotations()
    def build(self) -> None:
        """Sets the seed, and builds the datamodule, the model, the monitor and the Trainer."""
        self._set_seed()
        # The data comes first, since it may decide the model's shapes.
        self.datamodule = None
        if self.settings.get("data"):
            self.datamodule = self._parser.instantiate(Namespace(data=self.settings.data)).data
        self._take_shapes_from_data()
        others = self.settings.clone()
        others["data"] = None
        built = self._parser.instantiate(others)
        self.model = built.model
        self.monitor = built.monitor
        if self.settings.get("predictor"):
            self.monitor = SavedPredictor.like(built.monitor, self.settings.predictor, self.command == "calibrate")
        if built.get("optimizer"):
            self._replace_optimizer(built.optimizer, built.get("lr_scheduler"))
        self.monitor.about = {"recipe": self._recipe_digest(), "seed": self._fit_record.config.get("seed_everything")}
        self.trainer = self._make_trainer(vars(built.trainer))

    @lenient_annotations()
    def launch(self) -> None:
        """Calls the Trainer that ``build`` made."""
        if self.command != "fit" and not self._has_trained_weights():
            raise HumbleError(
                f"An untrained model cannot {self.command}. Pass the --ckpt_path that `humble fit` printed."
            )
        options = {"ckpt_path": self.settings.ckpt_path, "datamodule": self.datamodule, "weights_only": True}
        data_options = "--data or a config such as --config digits"
        if self.command == "predict":
            data_options = "--inputs"
            options["return_predictions"] = False
            if self.settings.inputs:
                options |= self._use_inputs()
        elif self.command != "fit":
            options["verbose"] = False
        has_data = self.datamodule is not None or "dataloaders" in options
        if isinstance(self.model, Learner) and not has_data:
            raise HumbleError(f"There is no data. Pass {data_options}.")
        checkpoint = self.settings.ckpt_path
        with harmless_objects(local(checkpoint)) if checkpoint else nullcontext():
            getattr(self.trainer, "test" if self.command == "calibrate" else self.command)(self.model, **options)

    def _set_seed(self) -> None:
        seed = self.settings.seed_everything
        if seed is False:
            return
        if seed is True:
            seed = None  # Lightning chooses one, and the config records it
        self.settings.seed_everything = self._lightning.seed_everything(seed, workers=True)

    def _take_shapes_from_data(self) -> None:
        """A shipped module's shapes that are still at their defaults come from a shipped datamodule."""
        model = self.settings.model
        model_class = configs.import_class(model.class_path)
        both_are_shipped = issubclass(model_class, Learner) and hasattr(self.datamodule, "model_arguments")
        if "model" in self._fit_record.config or not both_are_shipped:
            return
        parameters: dict[str, inspect.Parameter] = {}
        for base in reversed(model_class.__mro__):
            if issubclass(base, Learner):
                parameters |= inspect.signature(base).parameters
        for name, value in self.datamodule.model_arguments().items():
            if name not in parameters:
                raise HumbleError(
                    f"{model_class.__name__} does not take {type(self.datamodule).__name__} data. Images need a CNN, "
                    "and tables need TabularMLP (--config csv)."
                )
            if model.init_args[name] == parameters[name].default:
                model.init_args[name] = value

    def _replace_optimizer(self, optimizer_settings: Namespace, scheduler_settings: Namespace | None) -> None:
        """``--optimizer`` and ``--lr_scheduler`` act as they do in LightningCLI."""
        cli = importlib.import_module(f"{self._lightning.__name__}.cli")
        model_class = type(self.model)
        if model_class.configure_optimizers is not self._lightning.LightningModule.configure_optimizers:
            warnings.warn(f"--optimizer overrides {model_class.__name__}.configure_optimizers.", stacklevel=1)
        optimizer = cli.instantiate_class(self.model.parameters(), optimizer_settings)
        scheduler = None
        if scheduler_settings:
            scheduler = cli.instantiate_class(optimizer, scheduler_settings)
        hook = cli.LightningCLI.configure_optimizers
        configure = functools.partial(hook, optimizer=optimizer, lr_scheduler=scheduler)
        functools.update_wrapper(configure, hook)  # Lightning looks at a hook's code to see whether it is defined
        self.model.configure_optimizers = MethodType(configure, self.model)  # type: ignore[method-assign]

    def _recipe_digest(self) -> str:
        """Equal for runs whose Predictors differ in their seed alone."""
        recipe = portable(self.plain_settings())
        recipe.pop("seed_everything", None)
        recipe["monitor"] = {key: value for key, value in recipe["monitor"].items() if key not in TEST_ONLY_SETTINGS}
        return digest([recipe, self._fit_record.training_digest])

    def _make_trainer(self, arguments: dict[str, Any]) -> Trainer:
        callbacks = [*configs.callback_list(arguments), *self._own_callbacks()]
        logger = arguments["logger"]
        if self.command == "predict":
            logger = logger or False
        if logger in (None, True):
            logger = self._default_logger(arguments["default_root_dir"] or ".")
        if self.command == "fit" and self.settings.mixed_precision and arguments["precision"] is None:
            arguments = arguments | {"precision": _fastest_precision(arguments)}
        return self._lightning.Trainer(**arguments | {"callbacks": callbacks, "logger": logger})

    def _own_callbacks(self) -> list[Callback]:
        if self.command != "predict":
            text = self._parser.dump(self.settings, skip_unset=False)
            return [self.monitor, KeepConfig(text, self.plain_settings())]
        self.writer = PredictionWriter(self.settings.output)
        return [self.monitor, self.writer]

    def _default_logger(self, root: str | Path) -> Any:
        logger_class = self._lightning.loggers.TensorBoardLogger
        if self.log_folder is not None:
            return logger_class(self.log_folder, name="", version="", default_hp_metric=False)
        while True:
            logger = logger_class(root, default_hp_metric=False)
            if is_remote(root) or self._lightning.utilities.rank_zero_only.rank:
                return logger
            # Two commands that start together find the same next version. Only one of them can make its folder.
            folder = Path(logger.log_dir)
            writable(folder)
            with suppress(FileExistsError):
                folder.mkdir()
                return logger
            if not folder.is_dir():
                raise HumbleError(f"{folder} is in the way of this run's log folder.")

    def _has_trained_weights(self) -> bool:
        if self.settings.ckpt_path or self.settings.get("predictor"):
            return True
        if not isinstance(self.model, Learner):
            return True  # a user's own module may load pretrained weights itself
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return any(isinstance(callback, DeepEnsemble) and callback.checkpoints for callback in callbacks)

    def _use_inputs(self) -> dict[str, Any]:
        """Makes ``--inputs`` the data to predict on, and returns what ``Trainer.predict`` needs for that."""
        if self._predictor_file is None:
            input_format = getattr(self.datamodule, "input_format", None)
        else:
            input_format = self._predictor_file["predictor"]["arguments"]["info"].get("input_format")
        settings = self.settings
        loader = unlabelled(settings.inputs, input_format, decimal=settings.decimal, encoding=settings.encoding)
        if self.datamodule is None:
            return {"dataloaders": loader}
        self.datamodule.predict_dataloader = functools.partial(as_is, loader)  # it still supplies the calibration rows
        return {}


def _fastest_precision(trainer: dict[str, Any]) -> str | None:
    """``None`` leaves the choice to Lightning, as where a plugin may make it."""
    found = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if trainer["plugins"] or trainer["accelerator"] not in ("auto", "gpu", "cpu", found.type):
        return None
    return (
        "bf16-mixed" if has_fast_bfloat16(torch.device("cpu") if trainer["accelerator"] == "cpu" else found) else None
    )
