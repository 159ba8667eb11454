"""Brings the content of a predictor file from each released version to the next."""

from collections.abc import Callable, Iterator
from typing import Any


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 keeps the aims, and the traits of the architecture, which loading then finds out."""
    for arguments in _parts(content["predictor"], "architecture"):
        arguments["traits"] = {}
    predictor = content["predictor"]["arguments"]
    fitted = predictor["info"].get("calibration", {})
    task = predictor["task"]["arguments"]
    predictor["aims"] = {
        "deferral": fitted.get("deferral_asked"),
        "max_risk": fitted.get("max_risk"),
        "confidence": fitted.get("confidence") if fitted.get("max_risk") else None,
        "temperature": task.get("temperature") is not None,
        "conformal": task["conformal"],
    }
    content["code_check"] = content.pop("witness")
    return content


def _parts(value: Any, kind: str) -> Iterator[dict[str, Any]]:
    """The arguments of every encoded part of one kind."""
    if isinstance(value, dict):
        if value.keys() == {"kind", "arguments"} and value["kind"] == kind:
            yield value["arguments"]
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _parts(part, kind)


#: By the version that each one starts from.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_version_1}
