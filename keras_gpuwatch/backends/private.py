"""The one way to a framework's private names, which any of its releases may move.

`private_names.TABLE` lists them. `check` looks them up as watching begins, and each feature asks
`why_off` or `require` before it relies on its own.
"""

import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from keras_gpuwatch.backends.codes import codes_in
from keras_gpuwatch.backends.private_names import TABLE, Feature, Row
from keras_gpuwatch.console import AlreadySaid, ignoring, warn

# Watching does not need these, so only `try` and `verify` speak of them.
_SAID_WHEN_ASKED_FOR = (Feature.TRYING, Feature.MODEL_TRIALS, Feature.PIPELINE_COPY)

_reasons: dict[Feature, str] = {}  # for each feature that is off in this process


@dataclass(frozen=True)
class MissingName:
    feature: str  # a `Feature`'s name, in lower case
    package: str
    version: str
    name: str

    @property
    def sentence(self) -> str:
        return (
            f"{Feature[self.feature.upper()].value} is off, because {self.package} {self.version} "
            f"has no `{self.name}`. A newer keras-gpuwatch may help."
        )


def private(owner: Any, *paths: str) -> Any:
    """Return the value at the first of the dotted `paths` that has one, or else None.

    There is no default to pass: a caller that gets None must abstain, and not guess.
    """
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is not None:
            return value
    return None


def private_module(*names: str) -> Any:
    """Return the first of these modules that exists, or else None."""
    for name in names:
        with ignoring(ImportError):
            return importlib.import_module(name)
    return None


def check(backend: str | None) -> None:
    """Turn off each feature that needs a name which has gone, and warn of it once."""
    for missing in missing_names(backend):
        feature = Feature[missing.feature.upper()]
        if feature not in _reasons:
            _reasons[feature] = missing.sentence
            if feature not in _SAID_WHEN_ASKED_FOR:
                warn(missing.sentence)


def why_off(feature: Feature) -> str | None:
    """Return a sentence that says why `check` turned a feature off, or None if it is on."""
    return _reasons.get(feature)


def require(feature: Feature) -> None:
    """Raise if a feature is off. `Console.guard` catches that, and does not warn again."""
    if reason := why_off(feature):
        raise AlreadySaid(reason)


def missing_names(backend: str | None) -> list[MissingName]:
    """Return the table's names that the imported packages should have, and do not."""
    imported = tuple(package for package in _PACKAGES if sys.modules.get(package))
    return list(_missing_from(imported, backend))


@functools.cache
def _missing_from(packages: tuple[str, ...], backend: str | None) -> tuple[MissingName, ...]:
    found = []
    for package in packages:
        version = str(getattr(sys.modules[package], "__version__", ""))
        for row in TABLE:
            if _applies(row, package, version, backend):
                feature = row.feature.name.lower()
                found += [
                    MissingName(feature, package, version, name) for name in _lacked(row, package)
                ]
    return tuple(found)


def _package_of(row: Row) -> str:
    return re.split("[.:]", row.owner)[0]


def _applies(row: Row, package: str, version: str, backend: str | None) -> bool:
    """Whether a row is about this release of the package, on this backend."""
    if _package_of(row) != package.removeprefix("tf_") or row.backend not in (None, backend):
        return False
    if row.if_imported and row.owner not in sys.modules:
        return False
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    return row.since <= release and (row.before is None or release < row.before)


def _lacked(row: Row, package: str) -> list[str]:
    """Return the row's names that its owner lacks, or the owner's own if that has gone."""
    paths = [package + path.removeprefix(_package_of(row)) for path in row.owner.split("|")]
    for path in paths:
        with ignoring(ImportError, AttributeError):
            owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
            choices = [name.split("|") for name in row.names.split()]
            return [
                names[0] for names in choices if not any(_has(owner, choice) for choice in names)
            ]
    return [paths[0].replace(":", ".")]


def _has(owner: Any, name: str) -> bool:
    """Whether the owner has that attribute, or its code uses that name."""
    if hasattr(owner, name):
        return True
    if isinstance(owner, type):
        return any(name in _used_by_class(base) for base in owner.__mro__)
    return name in _used_by_function(owner)


@functools.cache
def _used_by_class(kind: type) -> frozenset[str]:
    members = list(vars(kind).values())
    members += [member.fget for member in members if isinstance(member, property)]
    return frozenset(name for member in members for name in _used_by_function(member))


def _used_by_function(function: Any) -> Iterator[str]:
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
    if isinstance(function, FunctionType):
        yield from _used_by_code(function.__code__)


def _used_by_code(code: CodeType) -> Iterator[str]:
    for inner in codes_in(code):
        yield from (*inner.co_names, *inner.co_varnames, *inner.co_cellvars)
        for constant in inner.co_consts:
            if isinstance(constant, tuple):  # the keywords of a call
                yield from (keyword for keyword in constant if isinstance(keyword, str))


_PACKAGES = sorted({"tf_keras", *map(_package_of, TABLE)})
