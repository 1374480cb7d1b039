"""Reads some of a tf.data pipeline's items, from a copy, for their size and their padding."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gpuwatch.backends.keras.layers import sequences
from keras_gpuwatch.backends.tensorflow.pipeline import inputs_of, nodes, stage_nodes
from keras_gpuwatch.record.look import StageOutput, Tokens
from keras_gpuwatch.tune.live import rebuild

_ITEMS = 32  # of the source, that stand for all
_SIZING_S = 5.0  # the most, for a cache's size
_SCANNING_S = 10.0  # the most, for the longest text
_BATCHES = 16  # whose padding stands for all
_ROUNDING = 1.0001


class _Reading:
    """Goes through a dataset for a limited time."""

    def __init__(self, dataset: Any, seconds: float) -> None:
        self._dataset, self._seconds, self.is_whole = dataset, seconds, False

    def __iter__(self) -> Iterator[Any]:
        deadline = time.monotonic() + self._seconds
        for element in self._dataset:
            yield element
            if time.monotonic() > deadline:
                return
        self.is_whole = True


def output_of(dataset: Any, position: int) -> StageOutput:
    """Measure a stage's output, from items that are spread out since data is often sorted."""
    node = stage_nodes(dataset)[position]
    longest = max(int(source.cardinality()) for source in nodes(node) if not inputs_of(source))
    step = max(longest // _ITEMS, 1)
    reading = _Reading(rebuild.thinned(node, step), _SIZING_S)
    sizes, extremes = [], []
    for element in reading:
        tensors = tf.nest.flatten(element, expand_composites=True)
        sizes.append(sum(map(_bytes_of, tensors)))
        if tensors[0].dtype == tf.float32 and tensors[0].shape.rank >= 3:
            extremes += [float(tf.reduce_min(tensors[0])), float(tf.reduce_max(tensors[0]))]
    top = None
    if extremes and min(extremes) >= 0:
        top = next((top for top in (1.0, 255.0) if max(extremes) <= top * _ROUNDING), None)
    return StageOutput(position, sum(sizes) * step / 2**20 if reading.is_whole else None, top)


def _bytes_of(tensor: Any) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.strings.length(tensor)))
    return int(tf.size(tensor, tf.int64)) * int(tensor.dtype.size)


def tokens_of(model: Any, dataset: Any, scratch: str) -> Tokens | None:
    """Measure the padding of a pipeline's tokens, if the model can take them with less."""
    if not isinstance(dataset.element_spec, tuple):
        return None
    inputs = dataset.element_spec[0]
    if hasattr(getattr(model, "preprocessor", None), "sequence_length"):
        has_mask = isinstance(inputs, dict) and "padding_mask" in inputs
        return _of_preprocessor(rebuild.with_changes(dataset, (), scratch)) if has_mask else None
    taken = sequences(model)
    if taken is None or not taken.masked or taken.fixed_length or taken.flattened:
        return None
    if not (taken.are_tokens and isinstance(inputs, tf.TensorSpec) and inputs.shape.rank == 2):
        return None
    widths, lengths = [], []
    for tokens, *rest in _Reading(rebuild.with_changes(dataset, (), scratch).take(_BATCHES), 2.0):
        if any(other.shape[:2] == tokens.shape for other in tf.nest.flatten(rest)):
            return None  # each token has a label, and the loss may count the padding's
        widths.append(tokens.shape[1])
        lengths.append(_used_columns(tokens))
    return Tokens(round(statistics.fmean(widths)), statistics.fmean(lengths))


def _of_preprocessor(dataset: Any) -> Tokens:
    reading = _Reading(dataset, _SCANNING_S)
    masks = (batch[0]["padding_mask"] for batch in reading)
    widths, lengths = zip(*((mask.shape[-1], _used_columns(mask)) for mask in masks), strict=True)
    longest = max(lengths) if reading.is_whole else None
    return Tokens(max(widths), statistics.fmean(lengths), longest, by_preprocessor=True)


def _used_columns(batch: Any) -> int:
    """Count the columns up to the last that is not all zeros."""
    return int(np.nonzero(np.asarray(batch))[-1].max(initial=0)) + 1
