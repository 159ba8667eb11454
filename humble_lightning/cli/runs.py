"""``fit``, ``validate``, ``test`` and ``predict``: a LightningCLI that always has a monitor."""

import inspect
import json
from collections.abc import Sequence
from typing import Any, ClassVar

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from rich.console import Console

import humble_lightning.data
import humble_lightning.models  # noqa: F401 - with these loaded, a class's bare name is enough
from humble_lightning.callbacks import DeepEnsemble, Method, PredictionWriter, SavedPredictor, UncertaintyMonitor
from humble_lightning.cli import configs
from humble_lightning.core.digests import digest
from humble_lightning.data.unlabelled import unlabelled
from humble_lightning.deployment.predictor_file import read_predictor_file
from humble_lightning.errors import HumbleError
from humble_lightning.models.learner import Learner
from humble_lightning.report.tables import print_results
from humble_lightning.trainer import internals

DEFAULTS = {"model": {"class_path": "humble_lightning.BaselineCNN"}}
GATE_SETTINGS = {"deferral": None, "max_risk": None, "score": None, "conformal": None, "temperature": False}


def main(command: str, arguments: Sequence[str]) -> None:
    run = Run(command, arguments)
    run.execute()
    if not run.trainer.is_global_zero:
        return
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if command == "fit":
        if path := getattr(run.trainer.checkpoint_callback, "best_model_path", None):
            console.print(f"Next: humble test --ckpt_path {path}")
    elif command == "predict":
        console.print(f"Predictions: {', '.join(map(str, run.writer.paths))}")
    elif run.monitor.folder is not None:
        print_results(run.monitor.results, Console())
        console.print(f"Results, report and predictor.pt: {run.monitor.folder}")


class Run(LightningCLI):
    """Parses on construction. ``execute`` builds the objects and runs the command."""

    # Building a parser reads many signatures, and a study needs the same two again and again.
    _parsers: ClassVar[dict[str, tuple[Any, ...]]] = {}

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        self.command, self._parsed = command, False
        self.logger: TensorBoardLogger | None = None
        super().__init__(
            subclass_mode_model=True,
            seed_everything_default=0,
            save_config_callback=None,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "humble", "exit_on_error": False, command: {"exit_on_error": False}},
            args=configs.expand_configs(arguments),
        )
        self._parsed = True

    @property
    def settings(self) -> Namespace:
        return self.config[self.command]

    def plain_settings(self) -> dict[str, Any]:
        return json.loads(
            self._parser(self.command).dump(self.settings, format="json", skip_none=False, skip_validation=True)
        )

    def execute(self) -> None:
        self.build()
        self.launch()

    def check(self) -> None:
        """Lets every constructor check its settings, without reading any data."""
        self._parser(self.command).instantiate_classes(self.settings)

    def build(self) -> None:
        self._set_seed()
        self.instantiate_classes()

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {
            self.command: LightningCLI.subcommands()[self.command] | {"weights_only", "verbose", "return_predictions"}
        }

    def setup_parser(self, *args: Any) -> None:  # type: ignore[override]
        if self.command not in self._parsers:
            super().setup_parser(*args)
            self._parsers[self.command] = self.parser, self._subcommand_parsers, self._subcommand_method_arguments
        self.parser, self._subcommand_parsers, self._subcommand_method_arguments = self._parsers[self.command]

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(UncertaintyMonitor, "monitor", skip={"calibration", "training"})
        if self.command == "predict":
            parser.add_argument("--predictor", type=str | None, help="The predictor.pt that testing saved.")
            parser.add_argument("--inputs", type=str | None, help="A folder of images, an .npz or a CSV file.")
            parser.add_argument("--output", type=str, default="predictions.csv", help="Numbered if it exists.")
            parser.add_argument("--decimal", choices=(".", ","), help="Of a CSV file whose numbers leave it open.")
            parser.add_argument("--encoding", type=str, default="utf-8", help="Of a CSV file.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """A checkpoint's own config comes first, so that the command line overrides it."""

        def parse(checkpoint: str | None) -> None:
            self.stored, self.training = (
                configs.stored_config(checkpoint, self.command == "fit") if checkpoint else ({}, "")
            )
            try:
                self.config = parser.parse_args([self.command, *configs.as_config(DEFAULTS | self.stored), *args])
            except ArgumentError as error:
                raise HumbleError(str(error)) from None

        given = args[args.index("--ckpt_path") + 1] if "--ckpt_path" in args[:-1] else None
        parse(given)
        if self.settings.ckpt_path and not given:
            parse(str(self.settings.ckpt_path))
        if predictor := self.settings.get("predictor"):
            if self.settings.ckpt_path:
                raise HumbleError("Pass either --predictor or --ckpt_path: each holds its own weights.")
            if changed := [key for key in GATE_SETTINGS if self.settings.monitor[key] is not GATE_SETTINGS[key]]:
                raise HumbleError(
                    f"A predictor's gate is fixed. To change its {changed[0]}, test the checkpoint again."
                )
            self.saved = read_predictor_file(predictor)
            if self.saved["blueprint"] is not None:
                args = [*configs.as_config({"model": configs.model_config(self.saved["blueprint"])}), *args]
                parse(None)
            elif self.settings.model.class_path.startswith("humble_"):
                raise HumbleError(f"{predictor} was made from your own {self.saved['module']}. Name it with --model.")
        self._keep_last_of_each_callback()
        monitor, before = self.settings.monitor, self.stored.get("monitor", {})
        for old, new in (("deferral", "max_risk"), ("max_risk", "deferral")):
            if monitor[new] is not None and monitor[old] == before.get(old):
                monitor[old] = None  # the command line's aim replaces the checkpoint's

    def _parse_ckpt_path(self) -> None:
        """Lightning's lets a checkpoint's hyperparameters beat the command line."""

    def _set_seed(self) -> None:
        if self._parsed:
            super()._set_seed()

    def instantiate_classes(self) -> None:
        if not self._parsed:
            return
        parser, settings = self._parser(self.command), self.settings
        self.datamodule = (
            parser.instantiate_classes(Namespace(data=settings.data)).data if settings.get("data") else None
        )
        self._fit_model_to_data()
        rest = settings.clone()
        rest["data"] = None
        self.config_init = Namespace({self.command: parser.instantiate_classes(rest)})
        self.model, self.monitor = self._get(self.config_init, "model"), self._get(self.config_init, "monitor")
        self._add_configure_optimizers_method_to_model(self.command)
        self.trainer = self._make_trainer()

    def _run_subcommand(self, subcommand: str) -> None:
        """Construction only parses."""

    def launch(self) -> None:
        subcommand = self.command
        options: dict[str, Any] = {
            "ckpt_path": self.settings.ckpt_path,
            "datamodule": self.datamodule,
            "weights_only": True,
        }
        if subcommand != "fit" and not (
            options["ckpt_path"] or self.settings.get("predictor") or self._brings_weights()
        ):
            raise HumbleError(
                f"An untrained model cannot {subcommand}. Pass the --ckpt_path that `humble fit` printed."
            )
        if subcommand == "predict":
            options["return_predictions"] = False
            if self.settings.inputs:
                self._read_inputs(options)
        elif subcommand != "fit":
            options["verbose"] = False
        if isinstance(self.model, Learner) and self.datamodule is None and "dataloaders" not in options:
            needed = "--inputs" if subcommand == "predict" else "--data or a config such as --config digits"
            raise HumbleError(f"There is no data. Pass {needed}.")
        getattr(self.trainer, subcommand)(self.model, **options)

    def _brings_weights(self) -> bool:
        """A user's own module may load pretrained weights itself."""
        ensembles = internals.callbacks(self.trainer, DeepEnsemble)
        return not isinstance(self.model, Learner) or any(ensemble.checkpoints for ensemble in ensembles)

    def _read_inputs(self, options: dict[str, Any]) -> None:
        settings = self.settings
        if settings.predictor:
            input_format = self.saved["predictor"]["arguments"]["info"].get("input_format")
        else:
            input_format = getattr(self.datamodule, "input_format", None)
        loader = unlabelled(settings.inputs, input_format, decimal=settings.decimal, encoding=settings.encoding)
        if self.datamodule is None:
            options["dataloaders"] = loader
        else:  # it still supplies the calibration rows
            self.datamodule.predict_dataloader = lambda: loader

    def _fit_model_to_data(self) -> None:
        """Shapes that are still at their defaults are taken from the data."""
        model = self.settings.model
        kind = configs.resolve(model.class_path)
        if "model" in self.stored or not (issubclass(kind, Learner) and hasattr(self.datamodule, "model_arguments")):
            return
        signatures = [inspect.signature(base).parameters for base in kind.__mro__ if issubclass(base, Learner)]
        for name, value in self.datamodule.model_arguments().items():
            defaults = [own[name].default for own in signatures if name in own]
            if not defaults:
                raise HumbleError(
                    f"{kind.__name__} does not take {type(self.datamodule).__name__} data. Images need a CNN, and "
                    "tables need TabularMLP (--config csv)."
                )
            if model.init_args[name] == defaults[0]:
                model.init_args[name] = value

    def _make_trainer(self) -> Trainer:
        arguments, plain = vars(self._get(self.config_init, "trainer")).copy(), self.plain_settings()
        callbacks = configs.callback_list({"trainer": arguments})
        recipe = {key: value for key, value in configs.portable(plain).items() if key != "seed_everything"}
        recipe["monitor"] = {
            k: v for k, v in recipe["monitor"].items() if k not in ("name", "attacks", "shifts", "ood", "report")
        }
        self.monitor.about = {"recipe": digest([recipe, self.training]), "seed": self.stored.get("seed_everything")}
        if self.command == "predict":
            self.writer = PredictionWriter(self.settings.output)
            saved = self.settings.predictor and SavedPredictor(self.settings.predictor, self.monitor.adapter)
            callbacks = [*callbacks, saved or self.monitor, self.writer]
            arguments["logger"] = arguments["logger"] or False
        else:
            text = self._parser(self.command).dump(self.settings, skip_none=False)
            callbacks = [*callbacks, self.monitor, configs.KeepConfig(text, plain)]
        if arguments["logger"] in (None, True):
            arguments["logger"] = self.logger or TensorBoardLogger(
                arguments["default_root_dir"] or ".", default_hp_metric=False
            )
        return Trainer(**arguments | {"callbacks": callbacks})

    def _keep_last_of_each_callback(self) -> None:
        """A method that is both in the checkpoint's config and on the command line is meant once."""
        callbacks = configs.callback_list(self.settings)
        kinds = [configs.resolve(callback.class_path) for callback in callbacks]
        stored = [
            configs.resolve(each["class_path"])
            for each in configs.callback_list({"trainer": self.stored.get("trainer", {})})
        ]
        self.settings.trainer.callbacks = [
            callback
            for index, (callback, kind) in enumerate(zip(callbacks, kinds, strict=True))
            if kind not in kinds[index + 1 :] or not (issubclass(kind, Method) or stored[index : index + 1] == [kind])
        ]
