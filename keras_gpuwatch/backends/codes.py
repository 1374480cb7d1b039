"""Walks the code of the functions and classes that are defined inside other code."""

from collections.abc import Iterator
from types import CodeType


def inner_codes(code: CodeType) -> list[CodeType]:
    """Return the code that is defined directly inside that code, in its order."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield that code, and all that is defined inside it at any depth."""
    yield code
    for inner in inner_codes(code):
        yield from codes_in(inner)


def plain_constants(code: CodeType) -> list[object]:
    """Return the code's own constants, without the code that is defined inside it."""
    return [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
