"""Finds the calls in the user's source that made a fit, for advice and patches to name."""

import ast
import collections
import functools
import sys
import warnings
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.keras.model import last_layers
from keras_gpuwatch.backends.places import in_framework, place, users_frame
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.source import Site, Sites, Source

_NOTE = "gpuwatch_site"
_LONGEST_NAME = 60
_runs: collections.Counter[Site] = collections.Counter()


def call_at(frame: FrameType) -> ast.Call | None:
    """The call that `frame` is making, if its source can be read."""
    import executing

    with warnings.catch_warnings(), ignoring(Exception):
        warnings.simplefilter("ignore")  # parsing repeats any warning about the file's syntax
        node = executing.Source.executing(frame).node
        return node if isinstance(node, ast.Call) else None
    return None


def source_of(frame: FrameType, reads_names: bool = True) -> Source:
    """`frame` is that of `fit` or `try_changes`, or of any of the framework's code around it."""
    frame = users_frame(frame)
    where, call = place(frame.f_code.co_filename, frame.f_lineno), reads_names and call_at(frame)
    if not call or _name(call) not in ("fit", "try_changes"):
        return Source(where)
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    parts = [*([getattr(call.func, "value", None)] if _name(call) == "fit" else []), *call.args]
    model, data = (*parts, None, None)[:2]
    nodes = given.get("model", model), given.get("x", data), given.get("validation_data")
    texts = (
        None if isinstance(node, ast.Starred) else node and ast.unparse(node) for node in nodes
    )
    return Source(where, *(text if text and len(text) <= _LONGEST_NAME else None for text in texts))


def site_of(frame: FrameType) -> Site | None:
    if in_framework(frame.f_code.co_filename) or (call := call_at(frame)) is None:
        return None
    return Site(frame.f_code.co_filename, _name(call), call.end_lineno or 0, call.end_col_offset)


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

    after_import("tensorflow.python.data.ops.dataset_ops", datasets)
    after_import("torch.utils.data", lambda data: _noting(data.DataLoader, "__init__"))
    for name in ("keras", "tf_keras"):
        after_import(name, lambda keras: _noting(keras.Model, "compile"))


def sites_of(fit: FrameType, model: Any, data: dict[str, Any]) -> Sites:
    """`data` has the training data, and any validation data."""
    loaders = {
        name: site
        for name, one in data.items()
        if is_a(one, "torch", "DataLoader") and (site := _noted(one))
    }
    stages = {}
    for name, one in data.items():
        if is_a(one, "tensorflow", "DatasetV2"):
            from keras_gpuwatch.backends.tensorflow.pipeline import stage_nodes, traced_site

            stages[name] = tuple(_noted(node) or traced_site(node) for node in stage_nodes(one))
    last = last_layers(model) if is_keras(model, "Model") else []
    layer = type(last[0]).__name__ if len(last) == 1 else None
    return Sites(site_of(users_frame(fit)), _noted(model), layer, loaders, stages)


def _noting(owner: type, name: str, on_result: bool = False) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def noting_site(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        made = result if on_result else self
        if (not on_result or isinstance(made, owner)) and (site := site_of(sys._getframe(1))):
            _runs[site] += 1
            vars(made)[_NOTE] = functools.partial(_with_runs, site)  # Keras tracks no function
        return result

    setattr(owner, name, noting_site)


def _with_runs(site: Site) -> Site:
    return replace(site, runs=_runs[site])


def _noted(made: Any) -> Site | None:
    note = getattr(made, "__dict__", {}).get(_NOTE)
    return note() if note else None


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
