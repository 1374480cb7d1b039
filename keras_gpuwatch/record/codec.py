"""Converts records to and from plain JSON values, guided by their type annotations."""

import dataclasses
import functools
import json
import math
import reprlib
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_LARGEST = 1e30


class ReportError(ValueError):
    """A report is missing or cannot be read. The message says why."""


def encode(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars. NaN and infinity become None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    fields = value if isinstance(value, dict) else vars(value)
    return {key: encode(item) for key, item in fields.items()}


def dumps(value: Any) -> str:
    """Return `encode(value)` as compact JSON, several times faster where all numbers are finite."""
    try:
        return json.dumps(value, default=vars, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return json.dumps(encode(value), separators=(",", ":"))


def decode(kind: type[T], value: Any) -> T:
    """Build a `kind` from JSON values. Unknown keys are ignored; absent ones take defaults."""
    return typing.cast(T, _decode(kind, value, "report"))


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build a `kind` from a JSON value. `where` is its path, for the error's message."""
    if (kind is Any and _is_plain(value)) or (kind in (str, bool) and type(value) is kind):
        return value
    if kind in (int, float) and type(value) in (int, kind) and abs(value) < _LARGEST:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if value is None else _decode(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{where}[]") for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, where) for key, item in value.items()}
    if origin is None and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_record(kind, value, where)
    raise ReportError(f"{where} has an unexpected value, {reprlib.repr(value):.40}")


def _is_plain(value: Any, depth: int = 8) -> bool:
    """Whether an untyped value is safe to show: not deeply nested, and with no huge number."""
    if isinstance(value, (dict, list)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return not isinstance(value, (int, float)) or abs(value) < _LARGEST


def _decode_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {
        name: _decode(annotation, value[name], f"{where}.{name}")
        for name, annotation in _annotations(kind).items()
        if name in value
    }
    try:
        return kind(**fields)
    except TypeError:
        raise ReportError(f"{where} lacks a required key") from None


_annotations = functools.cache(typing.get_type_hints)
