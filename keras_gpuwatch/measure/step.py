"""One call of the train function, as observed. `wait.py` says how its time divides."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Shape = tuple[int | None, ...]
Shapes = tuple[Shape, ...]

QUICK_S = 0.010  # a step this long is always timed and logged by itself


class Overlapped(NamedTuple):
    """One call's fetches, where each runs beside the step before. Seconds from its start."""

    first_began: float
    first_ready: float
    last_began: float
    last_ready: float
    returned: float


class Fetches(NamedTuple):
    """What a backend saw of a step's batches. These are also the first fields of a `Step`."""

    batches: int
    samples: int | None = None
    shapes: Shapes | None = None  # of the last batch's tensors
    fetch_s: float | None = None  # None where the fetch could not be seen
    loading_s: float | None = None  # of that, in the loader; the rest is Keras's copy
    for_workers_s: float | None = None  # of that, waiting for workers; the rest is receiving
    overlapped: Overlapped | None = None
    launched: float = 0.0  # when the device could start on the last batch
    launched_earlier: int = 0  # batches of this call that were computing during its fetches
    copy_is_serial: bool = False  # whether the copy waits for the steps before it


class Flight:
    """A step on a device that works on after the host has moved on."""

    is_over = True
    done: float | None = None  # when the device finished, if that could be learnt


class Step(NamedTuple):
    """One call of the train function. Times are on the run's clock, in seconds.

    A step holds several batches where `steps_per_execution` is above 1, or where it is a run of
    quick calls.
    """

    batches: int = 1
    samples: int | None = None
    shapes: Shapes | None = None
    fetch_s: float | None = None
    loading_s: float | None = None
    for_workers_s: float | None = None
    overlapped: Overlapped | None = None
    launched: float = 0.0
    launched_earlier: int = 0
    copy_is_serial: bool = False
    start: float = 0.0  # where the step before it ended
    end: float = 0.0
    calls: int = 1  # of the train function
    busy_s: float = 0.0  # fetching, in the train function, or waiting for its logs
    sync_s: float = 0.0  # the last of those three
    hooks_s: float = 0.0  # in callbacks
    end_hooks_s: float = 0.0  # the part of that after the train function
    done: float | None = None  # when the device finished, if it works on after the host
    validation: bool = False
    first_of_epoch: bool = False
    restart_s: float = 0.0  # before such a step, making the epoch's iterator
    profiled: bool = False
    compiled: bool = False  # whether the framework says that it traced or compiled something

    @property
    def full_shapes(self) -> Shapes:
        """The shapes of the batches before the last, which at an epoch's end may be short."""
        shapes = self.shapes or ()
        last = samples_in(shapes)
        if self.batches == 1 or self.samples is None or last is None:
            return shapes
        rows = (self.samples - last) // (self.batches - 1)
        return tuple((rows, *shape[1:]) if shape[:1] == (last,) else shape for shape in shapes)


class StepPlace(NamedTuple):
    """Which step it was that failed."""

    trained_before: int  # batches, in this call of `fit`
    validation: bool
    shapes: Shapes | None


class InputStop(NamedTuple):
    """Winding the input down after an epoch's last step. It queues up with the steps."""

    start: float
    end: float


def leaves(batch: Any) -> Iterator[Any]:
    """Yield all that is not a dict, list or tuple, from any nesting of those."""
    if isinstance(batch, (dict, list, tuple)):
        for item in batch.values() if isinstance(batch, dict) else batch:
            yield from leaves(item)
    else:
        yield batch


def dtype_name(tensor: Any) -> str:
    dtype = getattr(tensor, "dtype", None)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def size_mib(shape: Sequence[int | None], dtype: str) -> float | None:
    """Return a tensor's size, or None where its shape or its type leaves that open."""
    bits = re.fullmatch(r"[a-z]*(?:int|float|complex)(\d+)\w*", dtype)
    if None in shape or not (bits or dtype == "bool"):
        return None
    value_bits = int(bits[1]) if bits else 8
    return math.prod(int(size or 0) for size in shape) * value_bits / 2**23


def shapes_of(batch: Any) -> Shapes:
    """Return the shape of each tensor in a batch of any framework, without touching its data."""
    if isinstance(batch, dict):
        batch = tuple(batch.values())
    elif not isinstance(batch, (tuple, list)):
        shape = getattr(batch, "shape", None)
        return () if shape is None else (tuple(shape),)
    elif batch and isinstance(batch[0], (str, bytes, int, float)):  # a column of plain values
        return ((len(batch),),) if isinstance(batch, list) else ()
    shapes: Shapes = ()
    for item in batch:
        shape = getattr(item, "shape", None)  # the usual case, which must be quick
        shapes += shapes_of(item) if shape is None else (tuple(shape),)
    return shapes


def samples_in(shapes: Shapes) -> int | None:
    """Return the batch size, or None where the tensors' first axes leave it in doubt."""
    sizes = [shape[0] for shape in shapes if shape]
    if sizes and (sizes[0] == sizes[-1] or 2 * sizes.count(sizes[0]) > len(sizes)):
        return sizes[0]
    return None
