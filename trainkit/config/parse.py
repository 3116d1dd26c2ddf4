"""Check plain values against the schema's types, and make its dataclasses."""

import dataclasses
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from trainkit.config.data import completed
from trainkit.config.data_schema import FieldConfig, PatchConfig, WindowConfig
from trainkit.config.schema import Config
from trainkit.errors import TrainkitError, suggest

_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}


class _Mismatch(ValueError):
    """A value of the wrong type. Its message says what was expected."""


def parse(settings: dict[str, Any]) -> Config:
    config = _checked(Config, settings, "")
    return dataclasses.replace(config, data=completed(config.data))


def _checked(kind: Any, value: Any, key: str) -> Any:
    try:
        return _convert(kind, value, key)
    except _Mismatch as expected:
        raise TrainkitError(f"{key} is {value!r}, but must be {expected}. Change it.") from None


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        try:
            return arguments[-1](_convert(arguments[-2], value, key))
        except ValueError as expected:
            raise _Mismatch(expected) from None
    if origin in (Union, types.UnionType):
        return _first_match(arguments, value, key)
    if origin is Literal:
        if not any(value == each and type(value) is type(each) for each in arguments):
            raise _Mismatch(" or ".join(str(each).lower() for each in arguments))
        return value
    if origin is list:
        return _list(arguments[0], value, key)
    if origin is dict:
        if not isinstance(value, dict):
            raise _Mismatch("a mapping")
        entries = {str(name): item for name, item in value.items() if item is not None or arguments[1] is Any}
        return {name: _checked(arguments[1], item, f"{key}.{name}") for name, item in entries.items()}
    if dataclasses.is_dataclass(kind):
        return _section(kind, value, key)
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if type(value) is not kind:
        raise _Mismatch(_NAMES[kind])
    return value


def _first_match(kinds: tuple[Any, ...], value: Any, key: str) -> Any:
    expected = []
    for kind in kinds:
        try:
            return _convert(kind, value, key)
        except _Mismatch as mismatch:
            expected.append(str(mismatch))
    raise _Mismatch(" or ".join(dict.fromkeys(expected)))


def _list(kind: Any, value: Any, key: str) -> list[Any]:
    if isinstance(value, str):  # tables.modules=embeddings
        value = [value]
    if not isinstance(value, list):
        raise _Mismatch("a list")
    if kind is str:  # the children of a Sequential have numbers for names
        value = [str(item) if type(item) in (int, float) else item for item in value]
    return [_checked(kind, item, f"{key}.{index}") for index, item in enumerate(value)]


def _section(kind: Any, value: Any, key: str) -> Any:
    if kind in (WindowConfig, PatchConfig) and value is None:
        value = {}
    if kind is FieldConfig and not isinstance(value, dict):
        value = {"key": value}
    if not isinstance(value, dict):
        raise _Mismatch("a mapping")
    known = {field.name: field.type for field in dataclasses.fields(kind)}
    prefix = f"{key}." if key else ""
    for name in value:
        if name not in known:
            raise TrainkitError(f"{prefix}{name} is not a config key. {suggest(name, known, 'keys there')}")
    return kind(**{name: _checked(known[name], item, prefix + name) for name, item in value.items()})
