"""Reads a tf.data pipeline's stages from the dataset object."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.places import in_framework, place
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.measure.step import dtype_name, size_mib
from keras_gpuwatch.record.inputs import Loader, Stage
from keras_gpuwatch.record.source import Site

_MAX_STAGES = 64
_ORIGIN = "gpuwatch_origin"
_WRAPPERS = ("Options", "Named", "V1Adapter", "Variant", "Restructured", "NormalizedDataset")
_AROUND_METHODS = ("new_func", "noting_site")  # TensorFlow's deprecations, and `sites.py`
_ASYNC_KINDS = ("Prefetch", "MapAndBatch")
_CALLS = {
    "PartitionedCall",
    "StatefulPartitionedCall",
    "If",
    "StatelessIf",
    "While",
    "StatelessWhile",
}
_SIZES = {
    "Shuffle": "_buffer_size",
    "Prefetch": "_buffer_size",
    "Skip": "_count",
    "Shard": "_num_shards",
    "Batch": "_batch_size",
    "PaddedBatch": "_batch_size",
}


def describe_pipeline(dataset: Any, continues: bool = False) -> Loader:
    """Return a pipeline's stages. `continues` says that an epoch may stop before its end."""
    found = stage_nodes(dataset)
    feeds = _consumers(found)
    stages = [
        replace(describe_stage(node, position), feeds=feeds.get(position))
        for position, node in enumerate(found)
    ]
    options = dataset.options()
    untuned = options.autotune.enabled is False
    return Loader(
        "tf.data",
        stages=tuple(stages),
        overlapped=_ends_in_background(stages) or (not untuned and _injects_prefetch(options)),
        continues=continues,
        untuned=untuned,
    )


def stage_nodes(dataset: Any) -> list[Any]:
    """The datasets that `Loader.stages` describes, in that order."""
    last = list(itertools.islice(nodes(dataset), _MAX_STAGES))
    return [node for node in reversed(last) if kind_of(node) not in _WRAPPERS]


def _consumers(found: list[Any]) -> dict[int, int]:
    """By position, the stage that takes each one's output. The list lays branches end to end."""
    consumers: dict[int, int] = {}
    open_ends: list[int] = []
    for position, node in enumerate(found):
        for _ in inputs_of(node):
            if open_ends:
                consumers[open_ends.pop()] = position
        open_ends.append(position)
    return consumers


def _op_types(graph: Any) -> tuple[str, ...]:
    """Return the types of a graph's ops, with those of called functions in place of the calls."""
    types = {op.type for op in graph.get_operations()}
    if not types.isdisjoint(_CALLS):
        functions = graph.as_graph_def().library.function
        types |= {node.op for function in functions for node in function.node_def}
    return tuple(sorted(types - _CALLS))


def kind_of(node: Any) -> str:
    """Return a stage's kind, such as "Map", whether or not it is parallel."""
    kind = type(node).__name__.strip("_").replace("Dataset", "").removeprefix("Parallel")
    is_generator = kind == "FlatMap" and _function_name(function_of(node)) == "flat_map_fn"
    return "Generator" if is_generator else kind


def _graph_of(node: Any) -> Any:
    """Return the traced graph of a stage's function, or None if it has no function."""
    return private(node, "_map_func.function.graph", "_predicate.function.graph")


def function_of(node: Any) -> Any:
    return private(node, "_map_func._func", "_predicate._func")


def nodes(dataset: Any) -> Iterator[Any]:
    """The pipeline's datasets, from its end back to its sources."""
    pending = [dataset]
    while pending:
        yield (node := pending.pop())
        pending += inputs_of(node)


def inputs_of(node: Any) -> list[Any]:
    return list((private(node, "_inputs") or list)())


def describe_stage(node: Any, position: int | None = None) -> Stage:
    kind = kind_of(node)
    function = _function_name(function_of(node))
    graph = _graph_of(node)
    ops = graph.get_operations() if graph else []
    frame, helper = _added_at(ops[0].traceback) if ops else (None, None)
    where = frame and place(frame.filename, frame.lineno)
    where, helper = vars(node).get(_ORIGIN, (where, helper))
    sizes = [_element_mib(spec) for spec in tf.nest.flatten(node.element_spec)]
    return Stage(
        kind=kind,
        name=private(node, "_name") or None,
        function=None if helper or kind == "Generator" else function,
        ops=_op_types(graph) if graph else (),
        parallel_calls=_integer(private(node, "_num_parallel_calls")),
        size=_integer(private(node, _SIZES[kind])) if kind in _SIZES else None,
        count=_count(node),
        place=where,
        helper=helper,
        element_mib=None if None in sizes else sum(filter(None, sizes)),
        drops_remainder=bool(_integer(private(node, "_drop_remainder"))),
        position=position,
        reshuffles=private(node, "_reshuffle_each_iteration"),
    )


def traced_site(node: Any) -> Site | None:
    """Return the user's call that added a stage, by the stack on which its function was traced."""
    graph = _graph_of(node)
    if not graph:
        return None
    frame, helper = _added_at(graph.get_operations()[0].traceback)
    if helper or not frame:
        return None
    return Site(frame.filename, kind_of(node).lower(), frame.lineno)


def held_by(value: Any) -> list[Any] | None:
    """The user's objects that one of TensorFlow's leads to. None if its attributes say that."""
    if isinstance(value, tf.data.Dataset):
        called = private(_graph_of(value), "_py_funcs_used_in_graph")
        return [
            *inputs_of(value),
            function_of(value),
            *(called or ()),
            private(value, "_input_dataset"),
        ]
    if (
        isinstance(value, (tf.Module, tf.random.Generator))
        or "data_structures" in type(value).__module__
    ):
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else None
    return [private(value, "python_function", "_func", "_generator")]


def as_copy_of(node: Any, copy: Any) -> Any:
    """Mark `copy` so that it is described by the user's line, and return it."""
    stage = describe_stage(node)
    vars(copy)[_ORIGIN] = stage.place, stage.helper
    return copy


def _added_at(stack: Any) -> tuple[Any, str | None]:
    """Return the user's frame in the stack on which a stage's function was traced.

    With it comes the function that they called there, unless that was a method of `Dataset`.
    """
    frames = list(stack)
    for position in reversed(range(len(frames) - 1)):
        frame, called = frames[position : position + 2]
        if not in_framework(frame.filename):
            is_method = hasattr(tf.data.Dataset, called.name) or called.name in _AROUND_METHODS
            return frame, None if is_method else called.name
    return None, None


def _element_mib(spec: Any) -> float | None:
    is_known = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
    return size_mib(spec.shape.as_list(), dtype_name(spec)) if is_known else None


def _count(node: Any) -> int | None:
    """Return the number of a stage's elements, if TensorFlow knows it.

    This reads no data. Inside a graph it would add an op, so there it is left unknown.
    """
    if not tf.executing_eagerly():
        return None
    count = int(node.cardinality())
    return None if count == tf.data.UNKNOWN_CARDINALITY else count


def _function_name(function: Any) -> str | None:
    function = getattr(function, "func", function)  # a functools.partial
    name = getattr(function, "__name__", None) or (function and type(function).__name__)
    return "lambda" if name == "<lambda>" else name


def _integer(value: Any) -> int | None:
    if tf.is_tensor(value):
        value = tf.get_static_value(value)
    return None if value is None else int(value)


def _ends_in_background(stages: list[Stage]) -> bool:
    """Whether the user's own stages make batches in the background."""
    for stage in reversed(stages):
        if stage.kind in _ASYNC_KINDS or stage.parallel_calls is not None:
            return True
        if stage.kind not in ("Take", "Repeat", "Skip", "AssertCardinality"):
            break
    return False


def _injects_prefetch(options: Any) -> bool:
    """Whether tf.data adds a prefetch to a pipeline that it autotunes."""
    optimization = options.experimental_optimization
    inject = getattr(optimization, "inject_prefetch", False)  # old releases have no such option
    if inject is None:  # the default has changed, and only its description tells which applies
        described = type(optimization).inject_prefetch.__doc__ or ""
        inject = "defaults to False" not in described
        inject &= optimization.apply_default_optimizations is not False
    return bool(inject)
