"""The parts of a Predictor describe themselves in plain values, so that its file needs no pickled object."""

import importlib
import pkgutil
from typing import Any, ClassVar

from humble_lightning.core.signatures import signature_of


class Savable:
    """A part that is rebuilt by calling its class with ``arguments()``. ``kind`` is its lasting name in files.

    A subclass without a ``kind`` goes by its class's name, unless it changes nothing but the constructor.
    """

    kinds: ClassVar[dict[str, type[Savable]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" not in vars(cls):
            additions = [name for name in vars(cls) if not name.startswith("__") or name == "__call__"]
            if hasattr(cls, "kind") and not additions:
                return
            cls.kind = cls.__name__
        Savable.kinds[cls.kind] = cls

    def arguments(self) -> dict[str, Any]:
        """Tensors, plain values and other parts. A parameter that it leaves out is read from its attribute."""
        return {}


def import_parts(package: str) -> None:
    """Imports every file of a package, so that the parts that they define are known by their kinds."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{found.name}")


def constructor_arguments(part: Savable) -> dict[str, Any]:
    """What rebuilds ``part``. A subclass's constructor may take more or less than the ``arguments()`` it inherits."""
    owner = next(cls for cls in type(part).__mro__ if "kind" in vars(cls))
    signature = signature_of(owner)
    attributes = {name: getattr(part, name) for name in signature.names if hasattr(part, name)}
    declared = {
        name: value for name, value in part.arguments().items() if signature.open_ended or name in signature.names
    }
    return attributes | declared
