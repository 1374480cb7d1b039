"""Reads a tf.data pipeline's stages from the dataset object."""

from types import CodeType
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

from keras_gpuwatch.record.inputs import Loader, Stage

_MAX_STAGES = 64
_WRAPPERS = ("Options", "Named", "V1Adapter", "Variant", "Restructured", "NormalizedDataset")
_ASYNC_KINDS = ("Prefetch", "MapAndBatch")
_SIZES = {
    "Shuffle": "_buffer_size",
    "Prefetch": "_buffer_size",
    "Batch": "_batch_size",
    "PaddedBatch": "_batch_size",
}


def describe_pipeline(dataset: Any, continues: bool = False) -> Loader:
    stages: list[Stage] = []
    pending = [dataset]
    while pending and len(stages) < _MAX_STAGES:
        node = pending.pop()
        stage = _stage(node)
        if stage.kind not in _WRAPPERS:
            stages.append(stage)
        pending += getattr(node, "_inputs", list)()
    stages.reverse()
    options = dataset.options()
    untuned = options.autotune.enabled is False
    return Loader(
        "tf.data",
        stages=tuple(stages),
        overlapped=_ends_in_background(stages) or (not untuned and _injects_prefetch(options)),
        continues=continues,
        untuned=untuned,
    )


def python_op_code(loader: Loader) -> frozenset[CodeType]:
    """Return the function through which TensorFlow calls Python, if the pipeline does that."""
    calls_python = any(stage.calls_python for stage in loader.stages)
    return frozenset([script_ops.FuncRegistry.__call__.__code__] if calls_python else [])


def _stage(node: Any) -> Stage:
    kind = type(node).__name__.strip("_").replace("Dataset", "").removeprefix("Parallel")
    wrapped = getattr(node, "_map_func", None) or getattr(node, "_predicate", None)
    function, ops = None, ()
    if wrapped is not None:
        function = _function_name(getattr(wrapped, "_func", None))
        graph = getattr(getattr(wrapped, "function", None), "graph", None)
        ops = tuple(sorted({op.type for op in graph.get_operations()})) if graph else ()
    if function == "flat_map_fn" and kind == "FlatMap":
        kind, function = "Generator", None
    return Stage(
        kind=kind,
        name=getattr(node, "_name", None) or None,
        function=function,
        ops=ops,
        parallel_calls=_integer(getattr(node, "_num_parallel_calls", None)),
        size=_integer(getattr(node, _SIZES.get(kind, ""), None)),
        count=_count(node),
    )


def _count(node: Any) -> int | None:
    """This reads no data. Inside a graph it would add an op, so there it is left unknown."""
    if not tf.executing_eagerly():
        return None
    count = int(node.cardinality())
    return None if count == tf.data.UNKNOWN_CARDINALITY else count


def _function_name(function: Any) -> str | None:
    function = getattr(function, "func", function)  # a functools.partial
    code = getattr(function, "__code__", None)
    if code is not None and code.co_name == "<lambda>":
        return f"lambda at line {code.co_firstlineno}"
    return getattr(function, "__name__", None) or (function and type(function).__name__)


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
