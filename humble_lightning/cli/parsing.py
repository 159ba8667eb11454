"""The options of the commands that call a Trainer: LightningCLI's, a monitor's and a few more."""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from torch.optim import Optimizer

import humble_lightning.data
import humble_lightning.models  # noqa: F401 - with these loaded, a class's bare name is enough
from humble_lightning.callbacks import Method, UncertaintyMonitor
from humble_lightning.cli import COMMANDS, configs, packages
from humble_lightning.cli.checkpoints import FitRecord, blueprint_config, read_fit_record
from humble_lightning.cli.trust import Trust, take_trust
from humble_lightning.deployment.predictor_file import read_predictor_file
from humble_lightning.errors import HumbleError
from humble_lightning.trainer.callback import HumbleCallback

DEFAULTS = {"model": {"class_path": "humble_lightning.BaselineCNN"}}


@dataclass
class CommandLine:
    """A parsed command line, and the files that it named."""

    settings: Namespace
    parser: ArgumentParser
    #: ``lightning.pytorch`` or ``pytorch_lightning``, whichever the module is built on.
    lightning: ModuleType
    fit_record: FitRecord
    #: The content of ``--predictor``.
    predictor_file: dict[str, Any] | None = None


def parse(command: str, arguments: Sequence[str], own_checkpoint: bool = False) -> CommandLine:
    """Parses a command line on top of its checkpoint's own config, which it overrides.

    Args:
        command: ``fit``, ``validate``, ``test`` or ``predict``.
        arguments: All that follows it.
        own_checkpoint: Whether the caller made the checkpoint, which may then name any code.

    Returns:
        The settings, with nothing built yet.
    """
    trust, arguments = take_trust(configs.expand_configs(arguments))
    trust = dataclasses.replace(trust, everything=own_checkpoint)
    checkpoint = None
    if "--ckpt_path" in arguments[:-1]:
        checkpoint = arguments[arguments.index("--ckpt_path") + 1]
    parsed = _parse_over_checkpoint(command, arguments, checkpoint, trust)
    if parsed.settings.ckpt_path and not checkpoint:  # a config named it
        parsed = _parse_over_checkpoint(command, arguments, str(parsed.settings.ckpt_path), trust)
    if parsed.settings.get("predictor"):
        parsed = _parse_over_predictor(command, arguments, parsed, trust)
    elif command == "calibrate":
        raise HumbleError("Name the --predictor to calibrate. A checkpoint is calibrated by `humble test`.")
    _drop_repeated_callbacks(parsed)
    _drop_replaced_aim(parsed, arguments)
    return parsed


def _parse_over_checkpoint(command: str, arguments: Sequence[str], checkpoint: str | None, trust: Trust) -> CommandLine:
    fit_record = FitRecord()
    if checkpoint:
        replaced = {section: packages.last_class_path(arguments, section) for section in ("model", "data")}
        fit_record = read_fit_record(checkpoint, trust, replaced, resuming=command == "fit")
    with trust.enforced(checkpoint):
        return _parse_over(fit_record, command, arguments)


def _parse_over(fit_record: FitRecord, command: str, arguments: Sequence[str]) -> CommandLine:
    package = packages.package_for([*configs.as_config(DEFAULTS | fit_record.config), *arguments])
    defaults = fit_record.config
    if package == packages.DEFAULT:  # the other package's parser would refuse the default model
        defaults = DEFAULTS | defaults
    parser = _make_parser(command, package)
    try:
        settings = parser.parse_args([*configs.as_config(defaults), *arguments])
    except ArgumentError as error:
        message = str(error)
        if package != packages.DEFAULT and "subclass of" in message:
            message += f"\nThe model is built on {package}, so its data, callbacks and logger must come from there too."
        raise HumbleError(message) from None
    return CommandLine(settings, parser, importlib.import_module(package), fit_record)


def _parse_over_predictor(command: str, arguments: Sequence[str], parsed: CommandLine, trust: Trust) -> CommandLine:
    settings = parsed.settings
    if settings.ckpt_path:
        raise HumbleError("Pass either --predictor or --ckpt_path: each holds its own weights.")

    content = read_predictor_file(settings.predictor)
    if content["blueprint"] is not None:
        model = trust.checked(blueprint_config(content["blueprint"]), settings.predictor)
        with trust.enforced(settings.predictor):
            # Last, since a config for the data may set up a module too.
            parsed = _parse_over(FitRecord(), command, [*arguments, *configs.as_config(model)])
    elif settings.model.class_path.startswith("humble_"):
        raise HumbleError(f"{settings.predictor} was made from your own {content['module']}. Name it with --model.")
    callbacks = configs.callback_list(parsed.settings.trainer)
    # The file holds its own draws.
    kept = [each for each in callbacks if not issubclass(configs.import_class(each.class_path), Method)]
    parsed.settings.trainer.callbacks = kept
    parsed.predictor_file = content
    return parsed


def _drop_repeated_callbacks(parsed: CommandLine) -> None:
    """A method that is named twice is meant once, and so is a callback of the checkpoint that is named again."""
    callbacks = configs.callback_list(parsed.settings.trainer)
    classes = [configs.import_class(callback.class_path) for callback in callbacks]
    fit_callbacks = configs.callback_list(parsed.fit_record.config.get("trainer", {}))
    fit_classes = [configs.import_class(callback["class_path"]) for callback in fit_callbacks]
    kept = []
    for index, callback_class in enumerate(classes):
        is_named_again = callback_class in classes[index + 1 :]
        is_from_checkpoint = index < len(fit_classes) and fit_classes[index] is callback_class
        is_replaced = is_named_again and (is_from_checkpoint or issubclass(callback_class, Method))
        if not is_replaced:
            kept.append(callbacks[index])
    parsed.settings.trainer.callbacks = kept


def _drop_replaced_aim(parsed: CommandLine, arguments: Sequence[str]) -> None:
    """The gate has one aim, and so have the sets: the command line's replaces the checkpoint's."""
    monitor = parsed.settings.monitor
    fit_monitor = parsed.fit_record.config.get("monitor", {})
    for rivals in (("deferral", "max_risk"), ("conformal", "max_missed")):
        for old, new in itertools.permutations(rivals):
            if monitor[new] is not None and fit_monitor.get(new) is None and fit_monitor.get(old) is not None:
                is_given = any(argument.startswith(f"--monitor.{old}") for argument in arguments)
                monitor[old] = monitor[old] if is_given else None


# Building a parser reads many signatures, and a study needs the same two again and again.
@functools.cache
def _make_parser(command: str, package: str) -> ArgumentParser:
    lightning = importlib.import_module(package)
    cli = importlib.import_module(f"{package}.cli")
    parser = cli.LightningArgumentParser(
        prog=f"humble {command}",
        description=COMMANDS[command].purpose,
        epilog="--trust MODULE lets a checkpoint build the classes of that module or package. May be repeated.",
        dump_header=[f"{package}=={lightning.__version__}"],
        exit_on_error=False,
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file, or the name of a shipped config.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="A seed, or true for a random one.")
    parser.add_argument(
        "--mixed_precision",
        type=bool,
        default=False,
        help="Train in bf16-mixed where the hardware has it, unless --trainer.precision is set.",
    )
    _add_trainer_arguments(parser, lightning)
    parser.add_lightning_class_args(lightning.LightningModule, "model", subclass_mode=True, required=False)
    parser.add_lightning_class_args(lightning.LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_class_arguments(UncertaintyMonitor, "monitor", skip={"calibration", "training"})
    parser.add_argument("--monitor.calibration", type=float | None, help="The share of the test rows that calibrates.")
    if command != "fit":
        parser.add_argument("--predictor", type=str | None, help="The predictor.pt that testing saved.")
    if command == "calibrate":
        parser.add_argument(
            "--output", type=str | None, help="Where to save the new predictor too. Numbered if it exists."
        )
    if command == "predict":
        parser.add_argument("--inputs", type=str | None, help="A folder of images, an .npz or a CSV file.")
        parser.add_argument("--output", type=str, default="predictions.csv", help="Numbered if it exists.")
        parser.add_argument("--decimal", choices=(".", ","), help="Of a CSV file whose numbers leave it open.")
        parser.add_argument("--encoding", type=str, default="utf-8", help="Of a CSV file.")
    parser.add_optimizer_args((Optimizer,))
    parser.add_lr_scheduler_args()
    method = "test" if command == "calibrate" else command
    set_by_run = cli.LightningCLI.subcommands()[method] | {"weights_only", "verbose", "return_predictions"}
    parser.add_method_arguments(lightning.Trainer, method, skip=set_by_run)
    return parser


def _add_trainer_arguments(parser: Any, lightning: ModuleType) -> None:
    if issubclass(HumbleCallback, lightning.Callback):
        parser.add_lightning_class_args(lightning.Trainer, "trainer")
        return

    # Our callbacks run under both packages, but this Trainer's signature admits only its own.
    callback = lightning.Callback | HumbleCallback

    def signature(callbacks: list[callback] | callback | None = None) -> None:  # type: ignore[valid-type]
        pass

    options = {"fail_untyped": False, "sub_configs": True}
    parser.add_class_arguments(lightning.Trainer, "trainer", instantiate=False, skip={"callbacks"}, **options)
    parser.add_function_arguments(signature, "trainer", as_group=False, **options)
