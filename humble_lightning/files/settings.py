"""YAML files of settings, within limits that keep a small file from costing much time or memory."""

from pathlib import Path
from typing import Any

import yaml

from humble_lightning.errors import HumbleError

MOST_BYTES = 2**20
#: Of names and values, with each alias counted as all that it stands for.
MOST_VALUES = 100_000
MOST_LEVELS = 50


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the plain values of a YAML file of ``name: value`` lines. A name that is set twice is an error."""

    class Loader(yaml.SafeLoader):
        """Plain YAML keeps the last of two equal keys, and would lose a setting silently."""

        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            lines: dict[str, int] = {}
            for key, _ in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode) or key.tag.endswith((":timestamp", ":binary")):
                    raise HumbleError(f"{path} has a name on line {line} that is not plain text. Put it in quotes.")
                if key.value in lines:
                    raise HumbleError(f"{path} sets {key.value} twice, first on line {lines[key.value]}.")
                lines[key.value] = line
            return node

    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise HumbleError(f"Cannot read {path}: {error.strerror}.") from error
    if len(text) > MOST_BYTES:
        raise HumbleError(f"{path} is larger than the limit of {MOST_BYTES:,} bytes for a file of settings.")
    check_yaml_size(text, str(path))
    try:
        content = yaml.load(text, Loader)
    except HumbleError:
        raise
    except Exception as error:  # a value such as the date 2025-13-01 fails with its own type's error
        raise HumbleError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise HumbleError(f"{path} must hold settings as `name: value` lines.")
    return content or {}


def check_yaml_size(text: str | bytes, source: str) -> None:
    """Refuses YAML that is too deep or too large once its aliases are written out, without writing them out.

    Args:
        text: Any text. What is not YAML passes.
        source: Begins the error's sentence.
    """
    total = 0
    # Each open list or mapping: its anchor, the total before it, and the deepest level reached inside it.
    stack: list[list[Any]] = []
    # Each anchor's number of values and of levels. An open one is endless, since its alias would lie inside it.
    anchors: dict[str | None, tuple[int, int]] = {}
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            level = len(stack)
            if isinstance(event, yaml.AliasEvent):
                values, levels = anchors.get(event.anchor, (1, 0))
                total += values
                level += levels
            elif isinstance(event, yaml.ScalarEvent):
                # A long text counts as several values, since each alias of it is written out too.
                values = 1 + len(event.value) // 100
                anchors[event.anchor] = (values, 0)
                total += values
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = (MOST_VALUES, 0)
                level += 1
                stack.append([event.anchor, total, level])
                total += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, level = stack.pop()
                anchors[anchor] = (total - before, level - len(stack))
            if stack:
                stack[-1][2] = max(stack[-1][2], level)
            if level > MOST_LEVELS:
                raise HumbleError(f"{source} is nested more deeply than the limit of {MOST_LEVELS} levels.")
            if total > MOST_VALUES:
                raise HumbleError(
                    f"{source} holds more than the limit of {MOST_VALUES:,} values, with its aliases written out."
                )
    except HumbleError:
        raise
    except yaml.YAMLError, ValueError, OverflowError:
        return
