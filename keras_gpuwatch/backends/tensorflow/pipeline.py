"""Reads a tf.data pipeline's stages from the dataset object."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.places import in_framework, place
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.measure.step import dtype_name, size_mib
from keras_gpuwatch.record.inputs import Loader, Stage

_MAX_STAGES = 64
_ORIGIN = "gpuwatch_origin"
_WRAPPERS = ("Options", "Named", "V1Adapter", "Variant", "Restructured", "NormalizedDataset")
_ASYNC_KINDS = ("Prefetch", "MapAndBatch")
_SIZES = {
    "Shuffle": "_buffer_size",
    "Prefetch": "_buffer_size",
    "Skip": "_count",
    "Shard": "_num_shards",
    "Batch": "_batch_size",
    "PaddedBatch": "_batch_size",
}


def describe_pipeline(dataset: Any, continues: bool = False) -> Loader:
    described = [describe_stage(node) for node in itertools.islice(nodes(dataset), _MAX_STAGES)]
    stages = [stage for stage in reversed(described) if stage.kind not in _WRAPPERS]
    options = dataset.options()
    untuned = options.autotune.enabled is False
    return Loader(
        "tf.data",
        stages=tuple(stages),
        overlapped=_ends_in_background(stages) or (not untuned and _injects_prefetch(options)),
        continues=continues,
        untuned=untuned,
    )


def nodes(dataset: Any) -> Iterator[Any]:
    """The pipeline's datasets, from its end back to its sources."""
    pending = [dataset]
    while pending:
        yield (node := pending.pop())
        pending += inputs_of(node)


def inputs_of(node: Any) -> list[Any]:
    return list((private(node, "_inputs") or list)())


def describe_stage(node: Any) -> Stage:
    kind = type(node).__name__.strip("_").replace("Dataset", "").removeprefix("Parallel")
    wrapped = private(node, "_map_func", "_predicate")
    function, graph = _function_name(private(wrapped, "_func")), private(wrapped, "function.graph")
    ops = graph.get_operations() if graph else []
    where, helper = _added_at(ops[0].traceback) if ops else (None, None)
    where, helper = vars(node).get(_ORIGIN, (where, helper))
    if function == "flat_map_fn" and kind == "FlatMap":
        kind, function = "Generator", None
    sizes = [_element_mib(spec) for spec in tf.nest.flatten(node.element_spec)]
    return Stage(
        kind=kind,
        name=private(node, "_name") or None,
        function=None if helper else function,
        ops=tuple(sorted({op.type for op in ops})),
        parallel_calls=_integer(private(node, "_num_parallel_calls")),
        size=_integer(private(node, _SIZES[kind])) if kind in _SIZES else None,
        count=_count(node),
        place=where,
        helper=helper,
        element_mib=None if None in sizes else sum(filter(None, sizes)),
    )


def as_copy_of(node: Any, copy: Any) -> Any:
    """Mark `copy` so that it is described by the user's line, and return it."""
    stage = describe_stage(node)
    vars(copy)[_ORIGIN] = stage.place, stage.helper
    return copy


def _added_at(stack: Any) -> tuple[str | None, str | None]:
    """From the stack on which a stage's function was traced: the user's line, and the function
    that they called there, unless that was a method of `Dataset`."""
    frames = list(stack)
    for position in reversed(range(len(frames) - 1)):
        frame, called = frames[position : position + 2]
        if not in_framework(frame.filename):
            is_method = hasattr(tf.data.Dataset, called.name) or called.name == "new_func"
            return place(frame.filename, frame.lineno), None if is_method else called.name
    return None, None


def _element_mib(spec: Any) -> float | None:
    is_known = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
    return size_mib(spec.shape.as_list(), dtype_name(spec)) if is_known else None


def _count(node: Any) -> int | None:
    """This reads no data. Inside a graph it would add an op, so there it is left unknown."""
    if not tf.executing_eagerly():
        return None
    count = int(node.cardinality())
    return None if count == tf.data.UNKNOWN_CARDINALITY else count


def _function_name(function: Any) -> str | None:
    function = getattr(function, "func", function)  # a functools.partial
    name = getattr(function, "__name__", None) or (function and type(function).__name__)
    return "lambda" if name == "<lambda>" else name


def _integer(value: Any) -> int | None:
    value = tf.get_static_value(value) if tf.is_tensor(value) else value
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
