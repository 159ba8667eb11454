"""The parts of a Predictor describe themselves in plain values, so that its file needs no pickled object."""

from typing import Any, ClassVar


class Savable:
    """A part that is rebuilt by calling its class with ``arguments()``. ``kind`` is its lasting name in files."""

    kinds: ClassVar[dict[str, type["Savable"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            Savable.kinds[cls.kind] = cls

    def arguments(self) -> dict[str, Any]:
        raise NotImplementedError
