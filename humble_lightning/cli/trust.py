"""What a checkpoint's config may have imported and built: harmless library classes, and what the user names."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import exists
from pathlib import Path

import torch
from jsonargparse import set_parsing_settings
from jsonargparse._common import parsing_settings
from torch import nn, optim

from humble_lightning.attacks import PGD
from humble_lightning.cli import configs, packages
from humble_lightning.cli.configs import Config
from humble_lightning.core.predictor import Score
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Shift

OPTION = "--trust"
LIBRARIES = ("humble_lightning", "lightning.pytorch", "pytorch_lightning", "torch.nn", "torch.optim")
#: What may be built from ``LIBRARIES``, besides Lightning's modules, datamodules and callbacks.
KNOWN_BASES = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, PGD, Shift, Score)
#: Parts of ``LIBRARIES`` that run a program when imported, call what they are given, download or serve.
HARMFUL = re.compile(r"\b(__main__|LambdaCallback|lambda_function|demos|serve)\b")

# Where the things that LIBRARIES offer are defined.
_HOMES = ("lightning.fabric", "lightning_fabric", "torch._C._nn", "torch._VariableFunctionsClass")
_TORCH_VALUES = (
    *(f"torch.{name}" for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
    *(f"torch.{name}" for name in ("dtype", "relu", "selu", "sigmoid", "softmax", "tanh", "mean", "sum")),
)
# A dotted name that is a value: no option, no key and no part of a file's path.
_DOTTED_VALUE = re.compile(r"(?<![\w./\\-])[^\W\d]\w*(?:\.[^\W\d]\w*)+(?![\w./\\-]|\"?:)")
_DENIED = re.compile(r"Importing '(?P<path>[\w.]+)' is not allowed")


@dataclass(frozen=True)
class Trust:
    """The code that a command line vouches for."""

    #: The classes and functions that it names.
    named: frozenset[str] = frozenset()
    #: The modules and packages after ``--trust``, with all that is in them.
    modules: tuple[str, ...] = ()
    #: Whether the checkpoint is the command's own work, as a study's are.
    everything: bool = False

    def covers(self, path: str) -> bool:
        """Returns whether the user vouches for this dotted path."""
        return self.everything or path in self.named or _is_within(path, self.modules)

    def admits(self, class_path: str) -> bool:
        """Returns whether a file may have this class built."""
        return self.covers(class_path) or _is_harmless(class_path)

    def checked(self, config: Config, source: str | Path) -> Config:
        """Refuses a file's config that names other code, before anything of that is imported.

        Args:
            config: From a checkpoint or a predictor file.
            source: That file.

        Returns:
            The config.
        """
        refused = [path for path in configs.class_paths(config) if not self.admits(path)]
        adapter = config.get("monitor", {}).get("adapter")
        if isinstance(adapter, str) and not self.covers(adapter):
            refused.append(adapter)
        if refused:
            raise HumbleError(_refusal(source, refused))
        return config

    @contextmanager
    def enforced(self, source: str | Path | None) -> Iterator[None]:
        """Keeps the parser from importing other code, which a plain text can name too. No ``source``, no limit."""
        if source is None or self.everything:
            yield
            return
        before = dict(parsing_settings)  # they are global, and the parser offers no way back
        allowed = [*LIBRARIES, *_HOMES, *_TORCH_VALUES, *self.modules, *map(_package, self.named)]
        set_parsing_settings(
            import_path_denylist=["*"],
            import_path_allowlist=[path for path in allowed if _package(path) != "jsonargparse"],
        )
        try:
            yield
        except HumbleError as error:
            if denied := _DENIED.search(str(error)):
                raise HumbleError(_refusal(source, [denied["path"]])) from None
            raise
        finally:
            parsing_settings.update(before)


def take_trust(arguments: Sequence[str]) -> tuple[Trust, list[str]]:
    """Returns what a command line vouches for, and its arguments without ``--trust``.

    Args:
        arguments: As ``configs.expand_configs`` returns them.
    """
    modules = []
    kept = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument != OPTION:
            kept.append(argument)
            continue
        module = next(remaining, "")
        if not all(part.isidentifier() for part in module.split(".")):
            raise HumbleError(f"{OPTION} takes the name of a module or a package, not {module!r}.")
        modules.append(module)
    texts = [*kept, *map(configs.text_of_file, kept)]
    named = itertools.chain.from_iterable(map(_DOTTED_VALUE.findall, texts))
    return Trust(frozenset(name for name in named if not exists(name)), tuple(modules)), kept  # noqa: PTH110


def trust_options(config: Config) -> str:
    """Returns the options, each after a space, that open a checkpoint with this config."""
    paths = [path for path in configs.class_paths(config) if not _is_harmless(path)]
    if isinstance(adapter := config["monitor"].get("adapter"), str):
        paths.append(adapter)
    return _options(paths)


def _is_harmless(path: str) -> bool:
    if not _is_within(path, LIBRARIES) or HARMFUL.search(path):
        return False
    named = configs.import_class(path)
    is_part_of_a_run = issubclass(named, KNOWN_BASES) or packages.package_of(named) is not None
    return is_part_of_a_run and _is_within(named.__module__, LIBRARIES)


def _is_within(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _package(path: str) -> str:
    return path.partition(".")[0]


def _options(paths: Sequence[str]) -> str:
    return "".join(f" {OPTION} {package}" for package in dict.fromkeys(map(_package, paths)))


def _refusal(source: str | Path, paths: Sequence[str]) -> str:
    return (
        f"{source} names {', '.join(dict.fromkeys(paths))}, which is never built from a checkpoint unless you name it, "
        f"since that runs its code. If you trust the file, add:{_options(paths)}"
    )
