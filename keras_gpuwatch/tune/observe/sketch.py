"""Reduces each sample of a batch to a few numbers, which agree to rounding if its values do."""

import functools
import zlib
from typing import Any

import numpy as np

from keras_gpuwatch.measure.step import dtype_name, leaves, samples_in, shapes_of
from keras_gpuwatch.record.observation import Pass

_COLUMNS = 4  # the norm, the sum, and two sums with fixed random weights


def on_host(batch: Any) -> Any:
    """The same structure, with NumPy arrays. Ragged and sparse tensors stay as they are."""
    if isinstance(batch, dict):
        return {key: on_host(value) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return tuple(map(on_host, batch))
    if batch is None or hasattr(batch, "to_tensor") or hasattr(batch, "dense_shape"):
        return batch
    if hasattr(batch, "detach"):
        batch = (batch.float() if dtype_name(batch) == "bfloat16" else batch).detach().cpu()
    return np.array(batch.numpy() if hasattr(batch, "numpy") else batch)


def form_of(batch: Any) -> str:
    """Those of the inputs that a model is built for. The first two axes may vary by batch."""
    inputs = batch[0] if isinstance(batch, tuple) else batch
    tensors = (one for one in leaves(inputs) if one is not None)
    return " ".join(
        f"{dtype_name(one).rstrip('0123456789')}{tuple(one.shape[2:])}" for one in tensors
    )


def width_of(batch: Any) -> int:
    """Return how many values a sample's inputs have, with any padding."""
    inputs = batch[0] if isinstance(batch, tuple) else batch
    return sum(
        array[:1].size for array in leaves(inputs) if isinstance(array, np.ndarray) and array.ndim
    )


def sketch(batch: Any) -> tuple[Any, Any]:
    """Return a row for each sample's inputs, and one for its labels and weight."""
    inputs, labels, weights = (
        (*batch, None, None)[:3] if isinstance(batch, tuple) else (batch, None, None)
    )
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
    if isinstance(tensors, dict):
        tensors = [tensors[key] for key in sorted(tensors)]
    if isinstance(tensors, (tuple, list)):
        return [table for one in tensors for table in _tables(one, count)]
    if tensors is None:
        return []
    if hasattr(tensors, "dense_shape"):
        dense = np.zeros(tensors.dense_shape)
        dense[tuple(np.array(tensors.indices).T)] = _numbers(tensors.values.numpy())
    else:
        dense = _numbers(tensors.to_tensor().numpy() if hasattr(tensors, "to_tensor") else tensors)
    is_by_sample = dense.shape[:1] == (count,)
    return [dense.reshape(count, -1) if is_by_sample else np.tile(dense.reshape(-1), (count, 1))]


def _numbers(values: Any) -> Any:
    values = np.asarray(values)
    if values.dtype.kind in "OSU":  # text: one number per string, and zero for padding
        checks = [
            zlib.crc32(one if isinstance(one, bytes) else str(one).encode()) for one in values.flat
        ]
        return (np.array(checks, "float64") % 65521).reshape(values.shape)
    numbers = values.astype("float64")
    if np.isfinite(numbers).all():  # which is several times as quick as mending them
        return numbers
    return np.nan_to_num(numbers, copy=False, posinf=1e30, neginf=-1e30)


def _as_classes(table: Any) -> Any:
    """One-hot labels are the same labels as their indices."""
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
    """A longer table's begin with a shorter one's, so that padding with zeros changes nothing."""
    weights = np.random.default_rng(number).standard_normal((length, _COLUMNS - 1))
    weights[:, 0] = 1
    return weights
