"""The API reference is made of docstrings, so every public name and argument needs its words in one."""

import inspect
import re

import pytest

import humble_lightning
from humble_lightning import conformance, metrics

PUBLIC = {
    name: value
    for package in (humble_lightning, metrics, conformance)
    for name in package.__all__
    if callable(value := getattr(package, name))
}


def undescribed(function, text):
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    ours = [name for name in names if name not in ("self", "cls") and not name.startswith("_")]
    return [name for name in ours if not re.search(rf"^\s*{name}:|``{name}``", text, re.MULTILINE)]


def gaps_in(kind):
    """What several methods take may be described once, by their class."""
    for name, member in vars(kind).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if name == "__init__":
            yield from undescribed(function, kind.__doc__)
        elif inspect.isfunction(function) and not name.startswith("_"):
            overrides = any(hasattr(base, name) for base in kind.__mro__[1:])
            if not overrides and not function.__doc__:
                yield name
            elif not overrides:
                yield from (f"{name}({each})" for each in undescribed(function, function.__doc__ + kind.__doc__))


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_described_with_all_its_arguments(name):
    value = PUBLIC[name]
    assert value.__doc__
    for base in value.__mro__[1:] if inspect.isclass(value) else ():  # which may take arguments that it passes on
        if base.__module__.startswith(("humble_lightning.data", "humble_lightning.models")) and "__init__" in vars(
            base
        ):
            assert not undescribed(base.__init__, base.__doc__)
    assert not list(gaps_in(value) if inspect.isclass(value) else undescribed(value, value.__doc__))
