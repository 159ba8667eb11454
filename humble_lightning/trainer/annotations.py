"""Lets the parser and Lightning read signatures whose annotations cannot be evaluated."""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def lenient_annotations() -> Iterator[None]:
    """Within the block, ``inspect`` gives a forward reference for an annotation that cannot be evaluated.

    Since Python 3.14 an annotation may name what only type checkers import, and ``inspect.signature`` then raises.
    jsonargparse takes that for a constructor without arguments, and Lightning fails on such a step or in
    ``save_hyperparameters``. Neither lets its caller choose the format of annotations, hence the patch.
    """
    strict = inspect.get_annotations

    def lenient(owner: Any, **options: Any) -> dict[str, Any]:
        try:
            return strict(owner, **options)
        except Exception:  # an annotation is any expression, and fails with any error
            if options.get("eval_str"):
                raise
            options["format"] = Format.FORWARDREF
            return strict(owner, **options)

    inspect.get_annotations = lenient  # type: ignore[assignment]
    try:
        yield
    finally:
        inspect.get_annotations = strict
