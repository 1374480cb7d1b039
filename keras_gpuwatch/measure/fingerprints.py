"""Fingerprints of the samples in a fit's first two epochs: do they repeat, or come afresh?"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.inputs import Samples

_VALUES = 512  # about, of each sample's tensor
_MOST_KEPT, _MOST_COMPARED = 100_000, 2_000  # samples, of the first epoch and of the second
_LEAST_COMPARED = 200  # unless that is the whole epoch
# The reading stops for an epoch once it has cost more than these together.
_FREE_S, _OF_THE_TIME, _OF_THE_WAIT = 0.002, 0.002, 0.05
_SAME, _FRESH = 0.995, 0.7  # of the second epoch's samples, those that the first had
_FRAMEWORKS = ("numpy", "tensorflow", "torch", "jax", "jaxlib")


class Fingerprints:
    """Compares the samples of the second epoch with those of the first.

    The training thread adds batches that the fit has fetched anyway. Any thread may read.

    Args:
        elapsed_s: Gives the fit's time so far.
    """

    def __init__(self, elapsed_s: Callable[[], float]) -> None:
        self.waited_s = 0.0  # for input so far: a fit that waits is worth more reading
        self._elapsed_s = elapsed_s
        self._spent_s = 0.0
        self._epoch = 0
        self._is_reading = False
        self._first_positions: dict[int, int] = {}  # by fingerprint, in the first epoch
        self._batches: set[int] = set()
        self._read = self._batches_read = 0
        self._compared = self._seen_before = self._in_place = 0
        self._has_read_first_whole = False
        self._shapes: set[object] = set()

    def begin_epoch(self) -> bool:
        """Return whether to offer this epoch's batches."""
        if self._epoch == 1:
            self._has_read_first_whole = self._is_reading
        self._epoch += 1
        self._is_reading = self._epoch == 1 or (self._epoch == 2 and self._read > 0)
        return self._is_reading

    def add(self, batch: Any) -> bool:
        """Read a batch, and return whether more of this epoch's are wanted."""
        if not self._is_reading:
            return False
        began = time.thread_time()
        self._is_reading = False  # so that an error ends the reading
        arrays = _on_the_host(batch)
        if not arrays:
            return False
        prints = list(map(hash, zip(*map(_row_prints, arrays), strict=True)))
        if len(self._shapes) < 2:
            self._shapes.add(tuple(array.shape[1:] for array in arrays))
        if self._epoch == 1:
            self._keep(prints)
            wants_more = self._read < _MOST_KEPT
        else:
            self._compare(prints)
            wants_more = self._compared < min(_MOST_COMPARED, 2 * self._read)
        self._spent_s += time.thread_time() - began
        allowed_s = _FREE_S + _OF_THE_TIME * self._elapsed_s() + _OF_THE_WAIT * self.waited_s
        self._is_reading = wants_more and self._spent_s < self._epoch * allowed_s
        return self._is_reading

    def samples(self, epoch_is_a_pass: bool) -> Samples | None:
        """Return what was seen.

        Args:
            epoch_is_a_pass: Whether an epoch goes through all of the data. Otherwise a new sample
                may only be one that the first epoch did not get to.
        """
        if not self._batches_read:
            return None
        seen = Samples(
            self._read, len(self._first_positions), self._batches_read, len(self._batches)
        )
        compared = self._compared
        is_all = self._has_read_first_whole and compared >= self._read
        if compared < _LEAST_COMPARED and not is_all:
            return seen
        share = self._seen_before / compared
        seen = replace(seen, compared=compared, seen_before_share=share)
        if share >= _SAME:
            in_order = None if seen.distinct < seen.read else self._in_place == compared
            return replace(seen, each_epoch="same", in_same_order=in_order)
        # Padding to a batch's longest makes the same sample look new.
        knows_all = epoch_is_a_pass and self._has_read_first_whole and len(self._shapes) == 1
        if knows_all and share <= _FRESH:
            return replace(seen, each_epoch="fresh")
        return seen

    def _keep(self, prints: list[int]) -> None:
        for position, fingerprint in enumerate(prints, self._read):
            self._first_positions.setdefault(fingerprint, position)
        self._read += len(prints)
        self._batches.add(hash(tuple(prints)))
        self._batches_read += 1

    def _compare(self, prints: list[int]) -> None:
        positions = list(map(self._first_positions.get, prints))
        self._seen_before += len(prints) - positions.count(None)
        self._in_place += sum(was == now for now, was in enumerate(positions, self._compared))
        self._compared += len(prints)


def _on_the_host(batch: Any) -> list[Any]:
    """Return a batch's tensors as arrays, or none if one would have to be fetched or computed."""
    import numpy as np

    arrays = []
    for leaf in leaves(batch):
        if leaf is None:
            continue
        package = type(leaf).__module__.partition(".")[0]
        is_dense = package in _FRAMEWORKS and hasattr(leaf, "__array__")
        if not is_dense or "cpu" not in str(getattr(leaf, "device", "cpu")).lower():
            return []
        if len(leaf.shape):
            arrays.append(np.asarray(leaf.detach() if hasattr(leaf, "detach") else leaf))
    are_rows = len({len(array) for array in arrays}) == 1 and all(array.size for array in arrays)
    return arrays if are_rows else []


def _row_prints(array: Any) -> list[int]:
    """Return a hash for each row, of values from all over it."""
    rows = array.reshape(len(array), -1)
    stride = rows.shape[1] // _VALUES | 1
    if stride % 3 == 0:  # or only one channel of an image would be read
        stride += 2
    rows = rows[:, ::stride]
    if rows.dtype == object:
        return [hash(tuple(row)) for row in rows]
    data = rows.tobytes()
    width = len(data) // len(rows)
    return [hash(data[start : start + width]) for start in range(0, len(data), width)]
