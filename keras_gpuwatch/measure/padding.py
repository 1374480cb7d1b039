"""Reads a few of the batches that the fit itself has fetched, for how much of them is padding."""

import statistics
from typing import Any

from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.inputs import Padding
from keras_gpuwatch.record.model import Sequences

_LEAST_LENGTH, _MOST_VALUES = 32, 2**23
_LEAST_BATCHES, _BATCHES_OF_ARRAYS = 3, 8
_LATER_BY = 1.5  # times the steps so far: sorted data is seen throughout, in few readings


class PaddingReader:
    """Measures the lengths of the sequences in the batches that it is offered.

    The training thread only calls `offer`, which keeps one tensor until `read` takes it.
    """

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._offered: list[Any] = []
        self._next_step = 0.0
        self._batches: list[tuple[int, float, int]] = []  # padded, mean and longest length

    def wants(self, steps: int) -> bool:
        """Whether to offer a batch now. It says so once for each."""
        if steps < self._next_step:
            return False
        self._next_step = _LATER_BY * steps + 1
        return True

    def offer(self, batch: Any) -> None:
        inputs = batch[0] if isinstance(batch, (tuple, list)) else batch
        if (tensor := self._sequence_in(inputs)) is not None:
            self._offered.append(tensor)

    def offer_arrays(self, inputs: Any, batch_size: int) -> None:
        """Keep a few batches' worth of rows from the fit's arrays.

        Keras shuffles arrays, so rows from all over them stand for a batch.
        """
        if (array := self._sequence_in(inputs)) is not None:
            stride = max(len(array) // batch_size, 1)
            firsts = range(0, stride, max(stride // _BATCHES_OF_ARRAYS, 1))
            self._offered += [array[first::stride][:batch_size] for first in firsts]

    def read(self) -> None:
        """Measure the offered tensors, and let go of them."""
        import numpy as np

        while self._offered:
            tensor = self._offered.pop()
            if not 0 < np.prod(tensor.shape) <= _MOST_VALUES:
                continue
            values = np.asarray(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor)
            filled = (values != self._sequences.pad_value).reshape(*values.shape[:2], -1).any(-1)
            width = filled.shape[1]
            is_used = filled.any(1)
            if_padded_after = np.where(is_used, width - filled[:, ::-1].argmax(1), 0)
            if_padded_before = np.where(is_used, width - filled.argmax(1), 0)
            lengths = min(if_padded_after, if_padded_before, key=np.sum)
            if 2 * filled.sum() < lengths.sum():  # zeros all over are the data, and no padding
                lengths = np.full(len(lengths), width)
            self._batches.append((width, float(lengths.mean()), int(lengths.max())))

    def padding(self) -> Padding | None:
        if len(self._batches) < _LEAST_BATCHES:
            return None
        padded, mean, longest = zip(*self._batches, strict=True)
        length, filled, needed = map(statistics.fmean, (padded, mean, longest))
        return Padding(len(padded), length, filled, needed, max(longest), self._sequences)

    def _sequence_in(self, inputs: Any) -> Any:
        """Return the first tensor that could hold long sequences, or None."""
        rank = 2 if self._sequences.are_tokens else 3
        for tensor in leaves(inputs):
            shape = tuple(getattr(tensor, "shape", ()))
            is_dense = hasattr(tensor, "__array__") and "string" not in str(tensor.dtype)
            if len(shape) == rank and is_dense and (shape[1] or 0) >= _LEAST_LENGTH:
                return tensor
        return None
