"""Changes a value where it is set: in a variable, an argument's default or a settings file.

The place is found from the source, by the value's name. Verifying shows whether the edit had its
effect, and what else that setting steers.
"""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpuwatch.tune.patch.script import Fit
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, TextFile, name_of

Value = bool | int

_CONVERSIONS = ("int", "bool")
_MOST_HOPS = 8
# A key and its plain value, as YAML, JSON, TOML and INI write them.
_KEY = r"""(?m)(?:^|[{{,])[ \t]*["']?{}["']?[ \t]*[:=][ \t]*"""
_PLAIN_VALUE = r"(-?\d+|(?i:true|false|yes|no|null))\b(?!\.)"
_IN_SETTINGS = {"true": True, "yes": True, "false": False, "no": False, "null": None}


class _Origin(NamedTuple):
    file: TextFile
    start: int
    end: int
    value: object


def set_argument(
    fit: Fit,
    call: tuple[SourceFile, ast.Call],
    name: str,
    value: Value,
    *,
    position: int | None = None,
    was: Value | None = None,
    code: str | None = None,
) -> None:
    """Give a call's argument that value, in the call or wherever it comes from.

    Args:
        was: Its value now, if known, which tells settings of the same name apart.
        code: How to write the value in the call itself.
    """
    file, node = call
    given = file.argument(node, name, position)
    if given is None or _is_literal(given) or "AUTOTUNE" in file.quote(given):
        file.set_argument(node, name, code or repr(value), position)
    else:
        set_origin(fit, file, given, value, was)


def set_origin(
    fit: Fit, file: SourceFile, given: ast.expr, value: Value, was: Value | None
) -> None:
    """Write that value at every place from which the expression takes its own."""
    for origin in _origins(fit, file, given, was, _MOST_HOPS):
        text = repr(value)
        old = origin.file.text[origin.start : origin.end]
        if not isinstance(origin.file, SourceFile) and not old[0].isupper():
            text = text.lower()
        if all(splice[0] != origin.start for splice in origin.file.splices):
            origin.file.splices.append((origin.start, origin.end, text))


def _origins(
    fit: Fit, file: SourceFile, node: ast.expr, was: Value | None, hops: int
) -> list[_Origin]:
    """Return every literal that the expression takes its value from."""
    if literal := _literal_origin(file, node):
        return [literal]
    if isinstance(node, ast.Call) and name_of(node) in _CONVERSIONS and len(node.args) == 1:
        return _origins(fit, file, node.args[0], was, hops)
    bound = _bound_to(fit, file, node) if isinstance(node, ast.Name) else []
    if bound and hops:
        return [each for place in bound for each in _origins(fit, *place, was, hops - 1)]
    if key := _key_of(node):
        return [_named(fit, key, was, file.quote(node))]
    raise ByHand(f"its value is worked out by `{file.quote(node):.40}`")


def _bound_to(fit: Fit, file: SourceFile, name: ast.Name) -> list[tuple[SourceFile, ast.expr]]:
    """Return what a variable was assigned, or what the callers pass for a parameter."""
    function = file.function_of(name)
    stores = [each for each in file.names(name.id, name) if isinstance(each.ctx, ast.Store)]
    if function is not None and not stores:
        if name.id in (each.arg for each in (*function.args.args, *function.args.kwonlyargs)):
            return _passed(fit, file, function, name.id)
        stores = [
            each for each in file.names(name.id, file.tree) if isinstance(each.ctx, ast.Store)
        ]
    if not stores:
        return []
    assignment = file.parent_of(stores[0])
    if len(stores) > 1 or not isinstance(assignment, (ast.Assign, ast.AnnAssign)):
        raise ByHand(f"`{name.id}` has no one assignment of its own")
    return [(file, assignment.value)] if assignment.value else []


def _passed(
    fit: Fit, file: SourceFile, function: ast.FunctionDef, name: str
) -> list[tuple[SourceFile, ast.expr]]:
    """Return what each call of a function gives for that parameter, or else its default."""
    parent = file.parent_of(function)
    called = getattr(parent, "name", "") if function.name == "__init__" else function.name
    names = [parameter.arg for parameter in function.args.args]
    if isinstance(parent, ast.ClassDef):
        names = names[1:]  # no caller passes `self`
    position = names.index(name) if name in names else None
    default = _defaults(function).get(name)
    passed = []
    for other in dict.fromkeys([file, *fit.modules(called)]):
        for call in (call for call in other.calls() if name_of(call) == called):
            if (given := other.argument(call, name, position)) is not None:
                passed.append((other, given))
            elif default is not None:
                passed.append((file, default))
    return passed


def _defaults(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    given = function.args
    pairs = [
        *zip(given.args[::-1], given.defaults[::-1], strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs}


def _key_of(node: ast.expr) -> str | None:
    """Return the "workers" of `workers`, `cfg.workers`, `cfg["workers"]` or `cfg.get(...)`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    key = node.slice if isinstance(node, ast.Subscript) else None
    if isinstance(node, ast.Call) and (name_of(node) or "").startswith("get"):
        key = next((each for each in node.args[::-1] if _text_of(each)), None)
    return _text_of(key)


def _named(fit: Fit, key: str, was: Value | None, quoted: str) -> _Origin:
    """Find the one setting of that name in all that the script has read, or raise `ByHand`."""
    option = re.escape(key).replace("_", "[-_]")
    for word in fit.sites.command:
        if re.fullmatch(rf"--(no-)?{option}(=.*)?|\+*([\w.]+\.)?{option}=.*", word):
            raise ByHand(f"`{quoted}` is set on the command line, by `{word}`")
    found = [*_in_settings_files(fit, key), *_in_modules(fit, key)]
    if len(found) > 1 and was is not None:
        found = [origin for origin in found if origin.value == was] or found
    if len(found) != 1:
        how_many = "several places set" if found else "no place was found that sets"
        raise ByHand(f"it comes from `{quoted:.40}`, and {how_many} `{key}`")
    return found[0]


def _in_settings_files(fit: Fit, key: str) -> Iterator[_Origin]:
    for path in fit.sites.files:
        if os.path.splitext(path)[1] == ".py":
            continue
        with contextlib.suppress(ByHand):
            file = fit.script.settings(path)
            for entry in re.finditer(_KEY.format(re.escape(key)) + _PLAIN_VALUE, file.text):
                word = entry[1].lower()
                value = _IN_SETTINGS[word] if word in _IN_SETTINGS else int(word)
                yield _Origin(file, *entry.span(1), value)


def _in_modules(fit: Fit, key: str) -> Iterator[_Origin]:
    for file in fit.modules(key, key.replace("_", "-")):
        for node in ast.walk(file.tree):
            value = _value_for(file, node, key)
            if value is not None and (origin := _literal_origin(file, value)):
                yield origin


def _value_for(file: SourceFile, node: ast.AST, key: str) -> ast.expr | None:
    """Return what a node sets the key to, as a constant, a field, an entry or an option."""
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        is_local = isinstance(target, ast.Name) and file.function_of(node) is not None
        return node.value if _key_of(target) == key and not is_local else None
    if isinstance(node, ast.Dict):
        entries = zip(node.keys, node.values, strict=True)
        return next((value for name, value in entries if _text_of(name) == key), None)
    if isinstance(node, ast.Call):
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        options = [_text_of(each) or "" for each in (*node.args, keywords.get("dest"))]
        if key in (option.lstrip("-").replace("-", "_") for option in options):
            return keywords.get("default")
    return None


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _literal_origin(file: SourceFile, node: ast.expr) -> _Origin | None:
    if not _is_literal(node):
        return None
    return _Origin(file, file.start(node), file.end(node), getattr(node, "value", None))


def _text_of(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
