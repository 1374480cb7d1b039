"""Tells what makes a tf.data pipeline's samples from what only delivers them."""

import itertools
import re
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.tensorflow.pipeline import (
    describe_stage,
    function_of,
    inputs_of,
    kind_of,
    stage_nodes,
)
from keras_gpuwatch.tune.live import rebuild

_DELIVERING = ("Prefetch", "Options", "Named", "Cache", "Shuffle")
_DELIVERY_ATTRIBUTES = re.compile(
    "variant|parallel|deterministic|_name$|graph|seed|options|unbounded"
)
_DRAWING_OPS = re.compile("(Stateless)?(Random|Truncated|Multinomial)(?!Get)")


def making_of(node: Any) -> list[Any]:
    """Return what decides a pipeline's samples, apart from their order."""
    found: list[Any] = []
    batch = None  # a `batch` that the stages so far could as well have come before
    stages = stage_nodes(node)
    for stage, following in itertools.zip_longest(stages, stages[1:]):
        kind = kind_of(stage)
        if kind == "Cache" and any(describe_stage(up).is_random for up in stage_nodes(stage)):
            found.append("frozen")
        if kind in _DELIVERING or _is_part_of_unbatch(stage, following):
            continue
        if batch is not None and _undoes(stage, batch):
            batch = None
            continue
        if batch is not None and not _draws_for_each_sample(stage):
            found += _work_of(batch)
            batch = None
        if kind == "Batch":
            batch = stage
        else:
            found += _work_of(stage)
    if batch is not None:
        found += _work_of(batch)
    return found


def shuffle_reach(dataset: Any) -> int:
    """Return among how many elements one can change places from one epoch to the next."""
    reach = 0
    for stage in map(describe_stage, stage_nodes(dataset)):
        if stage.kind == "Cache":
            reach = 0
        elif stage.kind == "Shuffle" and stage.reshuffles:
            sizes = [size for size in (stage.size, stage.count) if size and size > 0]
            reach = max(reach, min(sizes, default=0))
    return reach


def one_by_one(dataset: Any) -> Any:
    """Return the pipeline with no shuffle and nothing in parallel, so its draws keep order."""

    def edit(node: Any, copy: Any) -> Any:
        if kind_of(node) in _DELIVERING:
            return inputs_of(copy)[0]
        if kind_of(node) == "Map" and describe_stage(node).parallel_calls:
            return inputs_of(copy)[0].map(function_of(node))
        return copy

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return rebuild.rebuilt(dataset, edit).with_options(options)


def _work_of(stage: Any) -> list[Any]:
    return [kind_of(stage), function_of(stage), *_arguments(stage)]


def _is_part_of_unbatch(stage: Any, following: Any) -> bool:
    """Whether it is the `map` with which TensorFlow begins each `unbatch`."""
    if (kind_of(stage), kind_of(following)) != ("Map", "Unbatch"):
        return False
    return str(getattr(function_of(stage), "__module__", "")).startswith("tensorflow.")


def _undoes(stage: Any, batch: Any) -> bool:
    """Whether `stage` gives back the very elements that `batch` was given."""
    return kind_of(stage) == "Unbatch" and not describe_stage(batch).drops_remainder


def _arguments(stage: Any) -> list[Any]:
    return [
        value
        for name, value in sorted(vars(stage).items())
        if not _DELIVERY_ATTRIBUTES.search(name)
        and name.startswith("_")
        and all(map(_is_constant, tf.nest.flatten(value)))
    ]


def _is_constant(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return value.dtype not in (tf.variant, tf.resource)
    return isinstance(value, (str, int, float))


def _draws_for_each_sample(stage: Any) -> bool:
    """Whether a `map` over batches draws random numbers, and always a row for each sample."""
    graph = private(stage, "_map_func.function.graph")
    if kind_of(stage) != "Map" or graph is None:
        return False
    operations = graph.get_operations()
    if any(re.search("PyFunc|PartitionedCall|If$|While$", op.type) for op in operations):
        return False
    shapes = [op.outputs[0].shape for op in operations if _DRAWING_OPS.match(op.type)]
    size = tf.nest.flatten(inputs_of(stage)[0].element_spec)[0].shape[0]
    return bool(shapes) and all(shape.rank and shape[0] == size for shape in shapes)
