"""Builds a tf.data pipeline anew, with one change. The copy shares no shuffle state with it."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.tensorflow.pipeline import as_copy_of, describe_stage, inputs_of, nodes
from keras_gpuwatch.record.inputs import Stage

# Given a node and its copy, it returns what takes that node's place.
Edit = Callable[[Any, Any], Any]


class NotRebuildable(Exception):
    pass


def rebuilt(dataset: Any, scratch: str, edit: Edit = lambda node, copy: copy) -> Any:
    """A file cache that is not complete is moved into `scratch`."""

    def copy(node: Any) -> Any:
        stage, inputs = describe_stage(node), inputs_of(node)
        if not inputs or stage.kind == "Generator":
            return edit(node, node)
        changes = {}
        filename = (
            tf.get_static_value(private(node, "_filename")) if stage.kind == "Cache" else None
        )
        if filename and not os.path.exists(os.fsdecode(filename) + ".index"):
            changes["filename"] = os.path.join(scratch, f"cache-{os.urandom(4).hex()}")
        return edit(node, remade(node, {id(one): copy(one) for one in inputs}, **changes))

    return copy(dataset)


def remade(node: Any, inputs: dict[int, Any] | None = None, **changes: Any) -> Any:
    """Call a dataset's constructor again. TensorFlow keeps each argument `x` as `_x`."""

    def swapped(value: Any) -> Any:
        return (inputs or {}).get(id(value), value)

    arguments = {}
    for name, parameter in list(inspect.signature(type(node).__init__).parameters.items())[1:]:
        value = changes.get(name, private(node, f"_{name}._func", f"_{name}"))
        if name in ("input_dataset", "dataset") and value is None:
            value = inputs_of(node)[0]
        if name == "deterministic" and isinstance(value, str):
            value = {"true": True, "false": False}.get(value)
        if name == "options":
            value = node.options()
        if value is None and parameter.default is parameter.empty and name != "deterministic":
            raise NotRebuildable(f"its `{describe_stage(node).kind}` stage cannot be built again")
        if value is not None or parameter.default is parameter.empty:
            is_nest = name == "datasets"
            arguments[name] = tf.nest.map_structure(swapped, value) if is_nest else swapped(value)
    return as_copy_of(node, type(node)(**arguments))


def find(dataset: Any, stage: Stage) -> Any:
    """The node that `stage` describes, or None. Its name and line tell it from others."""

    def key(one: Stage) -> tuple[object, ...]:
        return one.kind, one.name, one.function, one.ops, one.size

    return next((node for node in nodes(dataset) if key(describe_stage(node)) == key(stage)), None)


def in_parallel(node: Any, calls: int) -> Any:
    """The same `map` or `interleave`, in the same order."""
    source, function = inputs_of(node)[0], private(node, "_map_func._func")
    if describe_stage(node).kind == "Map":
        name = private(node, "_name") or None
        return as_copy_of(node, source.map(function, num_parallel_calls=calls, name=name))
    cycle, block = (int(private(node, name)) for name in ("_cycle_length", "_block_length"))
    calls = calls if cycle < 0 else min(calls, cycle)
    return as_copy_of(node, source.interleave(function, cycle, block, calls))


def with_threads(dataset: Any, threads: int) -> Any:
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    return dataset.with_options(options)


def replayed(batches: list[Any], steps: int) -> Any:
    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, (list, tuple)) else value

    first, *rest = (tf.data.Dataset.from_tensors(as_tuples(batch)) for batch in batches)
    for other in rest:
        first = first.concatenate(other)
    return first.cache().repeat().take(steps).prefetch(2)
