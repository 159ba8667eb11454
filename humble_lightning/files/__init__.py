"""Reading and writing files without running their content, losing a result or leaving half of one."""

from humble_lightning.files.paths import atomic, claim, claimed, existing, is_remote, local, unused, writable
from humble_lightning.files.settings import check_yaml_size, read_yaml
from humble_lightning.files.tensors import check_version, harmless_objects, read_tensors

__all__ = [
    "atomic",
    "check_version",
    "check_yaml_size",
    "claim",
    "claimed",
    "existing",
    "harmless_objects",
    "is_remote",
    "local",
    "read_tensors",
    "read_yaml",
    "unused",
    "writable",
]
