"""Reduces each sample of a batch to a few numbers, which agree to rounding if its values do."""

import functools
import zlib
from typing import Any

import numpy as np

from keras_gpuwatch.measure.step import dtype_name, leaves, samples_in, shapes_of
from keras_gpuwatch.record.observation import Pass

_COLUMNS = 4  # the norm, the sum, and two sums with fixed random weights


def on_host(batch: Any) -> Any:
    """Return a batch with NumPy arrays. Ragged and sparse tensors stay as they are."""
    if isinstance(batch, dict):
        return {key: on_host(value) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return tuple(map(on_host, batch))
    if batch is None or hasattr(batch, "to_tensor") or hasattr(batch, "dense_shape"):
        return batch
    if hasattr(batch, "detach"):
        batch = batch.detach().cpu()
        if dtype_name(batch) == "bfloat16":  # NumPy has no such type
            batch = batch.float()
    return np.array(batch.numpy() if hasattr(batch, "numpy") else batch)


def inputs_in(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple) else batch


def form_of(batch: Any) -> str:
    """Describe the inputs' types and shapes, without the first two axes, which may vary."""
    return " ".join(
        f"{dtype_name(tensor).rstrip('0123456789')}{tuple(tensor.shape[2:])}"
        for tensor in leaves(inputs_in(batch))
        if tensor is not None
    )


def width_of(batch: Any) -> int:
    """Return how many values a sample's inputs have, with any padding."""
    arrays = (leaf for leaf in leaves(inputs_in(batch)) if isinstance(leaf, np.ndarray))
    return sum(array[:1].size for array in arrays if array.ndim)


def sketch(batch: Any) -> tuple[Any, Any]:
    """Return a row for each sample's inputs, and one for its labels and weight."""
    parts = batch if isinstance(batch, tuple) else (batch,)
    inputs, labels, weights = (*parts, None, None)[:3]
    count = samples_in(shapes_of(batch)) or 1
    tables = [_as_classes(table) for table in _tables(labels, count)]
    tables += [table - 1 for table in _tables(weights, count)]  # a weight of 1 is no weight
    return _rows(_tables(inputs, count), count), _rows(tables, count)


def pass_of(sketches: list[tuple[Any, Any]], drew_random: bool = False) -> Pass:
    """Join what `sketch` gave for each of some batches."""
    inputs, labels = zip(*sketches, strict=True)
    sizes = tuple(map(len, inputs))
    return Pass(np.concatenate(inputs), np.concatenate(labels), sizes, drew_random)


def _tables(tensors: Any, count: int) -> list[Any]:
    """Return each tensor as a table of numbers, with a row for each of `count` samples."""
    if isinstance(tensors, dict):
        tensors = [tensors[key] for key in sorted(tensors)]
    if isinstance(tensors, (tuple, list)):
        return [table for inner in tensors for table in _tables(inner, count)]
    if tensors is None:
        return []
    if hasattr(tensors, "dense_shape"):
        dense = np.zeros(tensors.dense_shape)
        dense[tuple(np.array(tensors.indices).T)] = _numbers(tensors.values.numpy())
    elif hasattr(tensors, "to_tensor"):
        dense = _numbers(tensors.to_tensor().numpy())
    else:
        dense = _numbers(tensors)
    if dense.shape[:1] == (count,):
        return [dense.reshape(count, -1)]
    return [np.tile(dense.reshape(-1), (count, 1))]


def _numbers(values: Any) -> Any:
    values = np.asarray(values)
    if values.dtype.kind in "OSU":  # text: one number per string, and zero for padding
        texts = (text if isinstance(text, bytes) else str(text).encode() for text in values.flat)
        checks = [zlib.crc32(text) for text in texts]
        return (np.array(checks, "float64") % 65521).reshape(values.shape)
    numbers = values.astype("float64")
    if np.isfinite(numbers).all():  # which is several times as quick as mending them
        return numbers
    return np.nan_to_num(numbers, copy=False, posinf=1e30, neginf=-1e30)


def _as_classes(table: Any) -> Any:
    """Turn one-hot labels into their indices, which are the same labels."""
    is_one_hot = (
        table.shape[1] > 1 and ((table == 1).sum(1) == 1).all() and (table.sum(1) == 1).all()
    )
    return table.argmax(1)[:, None].astype("float64") if is_one_hot else table


def _rows(tables: list[Any], count: int) -> Any:
    rows = np.zeros((count, _COLUMNS))
    for number, table in enumerate(tables):
        rows[:, 0] += np.einsum("ij,ij->i", table, table)
        rows[:, 1:] += table @ _weights(number, 1 << table.shape[1].bit_length())[: table.shape[1]]
    rows[:, 0] = np.sqrt(rows[:, 0])
    return rows.astype("float32").astype("float64")  # a row's last bits depend on its place


@functools.lru_cache(maxsize=32)
def _weights(number: int, length: int) -> Any:
    """Return fixed weights. More begin with the same ones, so that padding changes no sum."""
    weights = np.random.default_rng(number).standard_normal((length, _COLUMNS - 1))
    weights[:, 0] = 1
    return weights
