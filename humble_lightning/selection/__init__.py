"""Active learning: which rows to label next. A file that defines a ``Strategy`` joins by being here."""

from humble_lightning.core.savable import import_parts
from humble_lightning.selection.selecting import select

import_parts(__name__)

__all__ = ["select"]
