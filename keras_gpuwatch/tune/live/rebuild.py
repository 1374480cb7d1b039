"""Builds a tf.data pipeline anew, with changes. The copy has its own shuffle state and cache."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.private import private, why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.backends.tensorflow.pipeline import (
    as_copy_of,
    describe_stage,
    function_of,
    inputs_of,
    kind_of,
    nodes,
    stage_nodes,
)
from keras_gpuwatch.keeping import keep_decoded
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.tune.live.stage_arguments import arguments_of, keeping_traces
from keras_gpuwatch.tune.live.variants import CannotApply

# Given a node and its copy, it returns what takes that node's place.
Edit = Callable[[Any, Any], Any]

_HAND_ON = ("Shuffle", "Repeat", "Take", "Skip", "Shard", "Cache", "Prefetch", "Options")
_WORK_ON_EACH = ("Map", "Batch", "PaddedBatch", "Zip")


def with_changes(dataset: Any, changes: Sequence[Change], scratch: str) -> Any:
    """Return a copy of the pipeline with those changes."""
    stages = stage_nodes(dataset)
    caches_last = sorted(changes, key=lambda change: isinstance(change, kinds.Cache))

    def edit(node: Any, copy: Any) -> Any:
        position = next((n for n, stage in enumerate(stages) if stage is node), -1)
        for change in caches_last:
            if isinstance(change, kinds.Move) and change.before == position:
                counts = {} if change.count is None else {"count": change.count}
                moved = _on(stages[change.position], inputs_of(copy)[0], **counts)
                copy = _on(copy, moved)
            elif getattr(change, "moves", None) == position:
                copy = inputs_of(copy)[0]
            elif getattr(change, "position", None) == position:
                copy = _changed_stage(copy, change, scratch)
                if isinstance(change, kinds.Cache) and change.moves is not None:
                    copy = _on(stages[change.moves], copy)
        return copy

    return functools.reduce(_changed_at_end, changes, rebuilt(dataset, edit, scratch))


def _changed_at_end(dataset: Any, change: Change) -> Any:
    if isinstance(change, kinds.Prefetch):
        return dataset.prefetch(tf.data.AUTOTUNE)
    if isinstance(change, kinds.NoAutotune):
        return _untuned(dataset)
    if isinstance(change, kinds.ParallelMap) and change.threads:
        options = tf.data.Options()
        options.threading.private_threadpool_size = change.threads
        return dataset.with_options(options)
    return dataset


def with_sequence_length(dataset: Any, length: int) -> Any:
    """Return a copy in which a KerasHub task's own preprocessor pads to that length."""
    stages = [node for node in stage_nodes(dataset) if _preprocessor_of(node) is not None]
    if not stages:
        raise CannotApply("the preprocessor's stage could not be told in the pipeline")
    stage = stages[-1]
    preprocess, preprocessor = function_of(stage), _preprocessor_of(stage)

    def preprocess_shorter(*batch: Any) -> Any:
        """Set the length only while this is traced, so that the user's model keeps its own."""
        own_length = preprocessor.sequence_length
        preprocessor.sequence_length = length
        try:
            return preprocess(*batch)
        finally:
            preprocessor.sequence_length = own_length

    def edit(node: Any, copy: Any) -> Any:
        return _remade(copy, map_func=preprocess_shorter) if node is stage else copy

    return rebuilt(dataset, edit)


def _preprocessor_of(node: Any) -> Any:
    """A task maps a method of its own over the data."""
    task = getattr(function_of(node), "__self__", None)
    return getattr(task, "preprocessor", None)


def with_short_sources(dataset: Any, samples: int, batch_size: int) -> Any:
    """Return a copy of the pipeline whose sources give only about that many samples.

    A source whose elements are never batched gives whole batches itself.
    """
    stages = [describe_stage(node) for node in stage_nodes(dataset)]
    regrouping = next((stage.kind for stage in stages if "batch" in stage.kind.lower()), "Unbatch")
    count = math.ceil(samples / batch_size) if regrouping == "Unbatch" else samples
    items_in_element = 1
    for stage in stages:  # what a later `skip` or `shard` drops must be there too
        if "Batch" in stage.kind:
            items_in_element *= stage.fixed_size or 1
        elif stage.kind == "Skip":
            count += stage.fixed_size * items_in_element
        elif stage.kind == "Shard":
            count *= stage.fixed_size or 1
    return rebuilt(dataset, lambda node, copy: copy.take(count) if _is_source(node) else copy)


def thinned(node: Any, step: int) -> Any:
    """Copy the pipeline up to that stage, on every `step`-th item in its sources' order.

    What would cut the data short or keep it is left out.
    """

    def edit(original: Any, copy: Any) -> Any:
        if _is_source(original):
            return copy.shard(step, step // 2) if int(copy.cardinality()) >= step else copy
        if kind_of(original) in ("Shuffle", "Take", "Skip", "Shard", "Cache"):
            return inputs_of(copy)[0]
        return copy

    return rebuilt(node, edit)


def on_one_element(dataset: Any) -> tuple[Any, list[Any]]:
    """Copy the last stages that work on elements, and feed them their first one for ever.

    Also returns that element, for each branch.
    """
    elements = []

    def copy(node: Any) -> Any:
        if kind_of(node) in _HAND_ON:
            return copy(inputs_of(node)[0])
        if kind_of(node) in _WORK_ON_EACH:
            return _remade(node, {id(source): copy(source) for source in inputs_of(node)})
        elements.append(next(iter(node)))
        return tf.data.Dataset.from_tensors(elements[-1]).repeat()

    return copy(dataset), elements


def is_endless(dataset: Any) -> bool:
    """Whether it never ends, which the cardinality hides where its input's is unknown."""
    repeats = (private(node, "_count") for node in nodes(dataset) if kind_of(node) == "Repeat")
    return int(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY or any(
        int(count) < 0 for count in repeats
    )


def replayed(batches: list[Any], steps: int) -> Any:
    """Return a pipeline of that many steps, which repeats those batches from memory."""

    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, (list, tuple)) else value

    first, *rest = (tf.data.Dataset.from_tensors(as_tuples(batch)) for batch in batches)
    for other in rest:
        first = first.concatenate(other)
    return _untuned(first.cache().repeat().take(steps))


def _untuned(dataset: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.prefetch(2).with_options(options)


def _changed_stage(copy: Any, change: Change, scratch: str) -> Any:
    match change:
        case kinds.Move():
            return inputs_of(copy)[0]
        case kinds.ParallelMap(calls=calls):
            return as_copy_of(copy, _in_parallel(copy, calls))
        case kinds.BatchSize(size):
            return _remade(copy, batch_size=size)
        case kinds.Cache(shuffle=shuffle, batch=batch):
            cached = keep_decoded(
                copy.unbatch() if batch else copy,
                folder=scratch if change.folder else None,
                pixels_up_to=change.pixels_up_to,
            )
            cached = cached.shuffle(shuffle) if shuffle else cached
            return cached.batch(batch) if batch else cached
    return copy


def _in_parallel(node: Any, calls: int) -> Any:
    """Return the same `map` or `interleave` with parallel calls, in the same order."""
    source, function = inputs_of(node)[0], function_of(node)
    if kind_of(node) == "Map":
        return source.map(function, num_parallel_calls=calls, name=private(node, "_name") or None)
    cycle, block = (int(private(node, name)) for name in ("_cycle_length", "_block_length"))
    if 0 < cycle < calls:
        raise CannotApply(f"its `cycle_length` of {cycle} allows no more calls than that")
    return source.interleave(function, cycle, block, calls)


def _is_source(node: Any) -> bool:
    return not inputs_of(node) or kind_of(node) == "Generator"


def rebuilt(dataset: Any, edit: Edit, scratch: str | None = None) -> Any:
    """Return a copy of the pipeline, with each stage passed through `edit`.

    A file cache that is not complete gets a new name: in `scratch`, or else beside the old.
    """

    @functools.cache  # branches that share a stage share its copy, and so its state
    def copy(node: Any) -> Any:
        if _is_source(node):
            return edit(node, node)
        changes = {}
        name = kind_of(node) == "Cache" and os.fsdecode(
            tf.get_static_value(private(node, "_filename"))
        )
        if name and not (scratch and os.path.exists(f"{name}.index")):
            folder = scratch or os.path.dirname(name)
            changes["filename"] = os.path.join(folder, f"cache-{os.urandom(4).hex()}")
        remade = _remade(node, {id(source): copy(source) for source in inputs_of(node)}, **changes)
        with keeping_traces(node):
            return edit(node, remade)

    try:
        return copy(dataset)
    except RecursionError:
        raise CannotApply("the pipeline has too many stages to be copied") from None


def _on(node: Any, source: Any, **changes: Any) -> Any:
    """Make that stage again, on another input."""
    return _remade(node, {id(inputs_of(node)[0]): source}, **changes)


def _remade(node: Any, inputs: dict[int, Any] | None = None, **changes: Any) -> Any:
    """Call a dataset's constructor again.

    Args:
        inputs: By the id of each of its input datasets, what takes that one's place.
        **changes: Arguments that are to differ.

    Raises:
        CannotApply: The stage did not keep its arguments, or does not take them back.
    """

    def swapped(value: Any) -> Any:
        return (inputs or {}).get(id(value), value)

    if reason := why_off(Feature.PIPELINE_COPY):
        raise CannotApply(reason)
    try:
        arguments = {**arguments_of(node), **changes}
        for name, value in arguments.items():
            is_nest = name in ("datasets", "data_inputs")
            arguments[name] = tf.nest.map_structure(swapped, value) if is_nest else swapped(value)
        with keeping_traces(node):
            copy = type(node)(**arguments)
    except Exception as error:
        raise CannotApply(f"the pipeline's `{kind_of(node)}` stage cannot be copied") from error
    return as_copy_of(node, copy)
