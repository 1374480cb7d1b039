"""Finds the calls in the user's source that made a fit, for advice and patches to name."""

import ast
import collections
import functools
import inspect
import os
import sys
import sysconfig
import traceback
import warnings
from dataclasses import replace
from types import FrameType, FunctionType, ModuleType
from typing import Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.keras.model import last_layers
from keras_gpuwatch.backends.places import in_framework, is_users, place, users_frame
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.source import Site, Sites, Source

_NOTE = "gpuwatch_site"
_LONGEST_NAME = 60
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_MOST_SETTINGS_FILES = 200  # a data set may have one of JSON for each sample
_routes: dict[Site, set[int]] = collections.defaultdict(set)
_settings_files: set[str] = set()


def call_at(frame: FrameType) -> ast.Call | None:
    """Return the call that `frame` is making, if its source can be read."""
    import executing

    with warnings.catch_warnings(), ignoring(Exception):
        warnings.simplefilter("ignore")  # parsing repeats any warning about the file's syntax
        node = executing.Source.executing(frame).node
        return node if isinstance(node, ast.Call) else None
    return None


def source_of(frame: FrameType, reads_names: bool = True) -> Source:
    """Describe the user's call, from the frame of `fit` or of any framework code around it."""
    frame, called = _own_call(frame)
    source = Source(place(frame.f_code.co_filename, frame.f_lineno))
    if called is not None:
        package = called.f_globals.get("__name__", "").partition(".")[0]
        takes_any = bool(called.f_code.co_flags & inspect.CO_VARKEYWORDS)
        source = replace(source, library=package, passes_arguments=takes_any)
    call = call_at(frame) if reads_names else None
    if call is None or not source.passes_arguments:
        return source
    if source.library is None and _name(call) not in ("fit", "try_changes"):
        return source
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    parts: list[ast.expr | None] = [*call.args, None, None]
    if _name(call) != "try_changes":
        parts.insert(0, getattr(call.func, "value", None))
    is_anothers = called is not None and not is_keras(called.f_locals.get("self"), "Model")
    return replace(
        source,
        model=None if is_anothers else _quoted(given.get("model", parts[0])),
        data=_quoted(given.get("x", parts[1])),
        validation=_quoted(given.get("validation_data")),
    )


def _quoted(node: ast.expr | None) -> str | None:
    if node is None or isinstance(node, ast.Starred):
        return None
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_NAME else None


def _own_call(frame: FrameType) -> tuple[FrameType, FrameType | None]:
    """Return the user's frame that led here, and the one it called if a library calls `fit`.

    A program that is installed itself has no frame of the user's, so its own stands for one.
    """
    called = nearest = users_frame(frame)
    if is_users(nearest.f_code.co_filename):
        return nearest, None
    while (caller := called.f_back) is not None:
        filename = caller.f_code.co_filename
        if is_users(filename) and os.path.dirname(filename) != sysconfig.get_path("scripts"):
            return caller, called
        called = caller
    return nearest, None


def site_of(frame: FrameType) -> Site | None:
    """Return the site of the call that `frame` is making, with the route that led there."""
    if in_framework(frame.f_code.co_filename) or (call := call_at(frame)) is None:
        return None
    chain = [(each.f_code.co_filename, each.f_lasti) for each, _ in traceback.walk_stack(frame)]
    route = hash(tuple(step for step in chain if is_users(step[0])))
    end = call.end_lineno or 0, call.end_col_offset
    return Site(frame.f_code.co_filename, _name(call), *end, route)


def is_under_main_guard(frame: FrameType) -> bool:
    """Whether a spawned worker, which runs the main file again, would stop short of this call."""
    import executing

    while frame.f_back is not None and not (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    ):
        frame = frame.f_back
    tree = executing.Source.for_frame(frame).tree if "__file__" in frame.f_globals else None
    guards = (node for node in ast.walk(tree) if isinstance(node, ast.If)) if tree else ()
    return any(
        "__name__" in ast.unparse(node.test)
        and node.lineno <= frame.f_lineno <= node.body[-1].end_lineno  # type: ignore[operator]
        for node in guards
    )


def note_sites() -> None:
    """From now on, have datasets, loaders and models remember the call that made them."""

    def datasets(module: Any) -> None:
        for name, method in list(vars(module.DatasetV2).items()):
            if isinstance(method, FunctionType) and not name.startswith("_"):
                _noting(module.DatasetV2, name, on_result=True)

    sys.addaudithook(_note_settings_file)
    after_import("tensorflow.python.data.ops.dataset_ops", datasets)
    after_import("torch.utils.data", lambda data: _noting(data.DataLoader, "__init__"))
    for name in ("keras", "tf_keras"):
        after_import(name, lambda keras: _noting(keras.Model, "compile"))


def sites_of(fit: FrameType, model: Any, data: dict[str, Any]) -> Sites:
    """Gather the calls that made a fit, its model, and its training and validation data."""
    loaders, stages, lengths = {}, {}, {}
    for name, source in data.items():
        if is_a(source, "torch", "DataLoader") and (site := _noted(source)):
            loaders[name] = site
        if is_a(source, "tensorflow", "DatasetV2"):
            from keras_gpuwatch.backends.tensorflow.pipeline import stage_nodes, traced_site

            stages[name] = tuple(_noted(node) or traced_site(node) for node in stage_nodes(source))
            if (length := int(source.cardinality())) > 0:
                lengths[name] = length
    last = last_layers(model) if is_keras(model, "Model") else []
    return Sites(
        fit=site_of(_own_call(fit)[0]),
        compile=_noted(model),
        last_layer=type(last[0]).__name__ if len(last) == 1 else None,
        loaders=loaders,
        stages=stages,
        lengths=lengths,
        files=_users_files(),
        command=tuple(sys.argv[1:]),
    )


def _note_settings_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or len(_settings_files) >= _MOST_SETTINGS_FILES:
        return
    path, _, flags = arguments
    if not isinstance(path, (str, os.PathLike)) or flags & (os.O_WRONLY | os.O_RDWR):
        return
    if str(path).endswith(_SETTINGS_SUFFIXES) and "site-packages" not in str(path):
        with ignoring(OSError):  # the working directory may have been deleted
            _settings_files.add(os.path.abspath(path))


def _users_files() -> tuple[str, ...]:
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    sources = {str(vars(module).get("__file__")) for module in modules}
    paths = {*(path for path in sources if path.endswith(".py")), *_settings_files}
    return tuple(sorted(filter(is_users, paths)))


def _noting(owner: type, name: str, on_result: bool = False) -> None:
    """Have a method note its caller's site on its object, or else on its result."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def noting_site(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        made = result if on_result else self
        if (not on_result or isinstance(made, owner)) and (site := site_of(sys._getframe(1))):
            _routes[site].add(site.route)
            vars(made)[_NOTE] = functools.partial(_with_routes, site)  # Keras tracks no function
        return result

    setattr(owner, name, noting_site)


def _with_routes(site: Site) -> Site:
    return replace(site, routes=frozenset(_routes[site]))


def _noted(made: Any) -> Site | None:
    note = getattr(made, "__dict__", {}).get(_NOTE)
    return note() if note else None


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
