"""One call of the train function as observed, and how its time divides."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Shapes = tuple[tuple[int | None, ...], ...]


@dataclass(slots=True)
class Step:
    """Filled in on the training thread. Times are on the run's clock, in seconds.

    With `steps_per_execution` above 1, one `Step` holds several batches.
    """

    start: float  # where the step before it ended
    end: float = 0.0
    batches: int = 0
    samples: int | None = None
    shapes: Shapes | None = None  # of the last batch's tensors
    batch_bytes: int = 0  # of the NumPy arrays in a Python loader's latest batch
    batch_cpu_s: float = 0.0  # making that batch, in a loader without workers
    fetch_s: float | None = None  # None where the fetch could not be seen
    wait_s: float = 0.0  # the part of the fetch that overlapped no compute of this call
    handover_s: float = 0.0  # the part spent receiving a finished batch from a worker
    from_pool: bool = False  # whether that is a PyDataset's worker, and no DataLoader's
    passing_s: float | None = None  # in the background, one batch's way into TensorFlow
    copy_s: float = 0.0  # after the fetch, handing the batch to the device
    busy_s: float = 0.0  # fetching, in the train function, or waiting for its logs
    sync_s: float = 0.0  # the last of those three
    hooks_s: float = 0.0  # in callbacks
    end_hooks_s: float = 0.0  # the part of that after the train function
    validation: bool = False
    first_of_epoch: bool = False
    restart_s: float = 0.0  # before such a step, making the epoch's iterator
    profiled: bool = False
    # Where the device works on after the host has moved on:
    launched: float = 0.0  # when the device could start on the last batch
    launched_earlier: int = 0  # batches of this call that were computing during its fetches
    copy_is_serial: bool = False  # whether the copy waits for the steps before it
    in_flight: bool = False
    done: float | None = None  # when the device finished


class InputStop(NamedTuple):
    """Winding the input down after an epoch's last step. It queues up with the steps."""

    start: float
    end: float
    in_flight: bool = False


class Split(NamedTuple):
    """A step's seconds. Wait and compute are None together."""

    end: float
    total: float
    wait: float | None
    compute: float | None
    other: float | None
    callbacks: float  # part of `other`
    copy: float = 0.0  # part of `compute`


class Splitter:
    """Divides consecutive steps into input wait, compute and other."""

    # Handing over a batch that is ready takes time too, and is not wait. The fastest fetch so
    # far stands for that cost, up to this much.
    MAX_HANDOVER_S = 0.0002
    # From a worker it takes longer, and is measured. Beyond these it is wait all the same.
    MAX_RECEIVING_S, MAX_RECEIVING_SHARE = 0.004, 0.2
    MAX_FROM_POOL_S = 0.002  # lower, because worker threads that hold the GIL lengthen it

    def __init__(self) -> None:
        self.end = float("-inf")
        self._device_free = float("-inf")
        self._handover_s = self.MAX_HANDOVER_S

    def split(self, step: Step) -> Split:
        end = step.end if step.done is None else max(step.end, step.done)
        total = max(end - max(step.start, self.end), 0.0)
        self.end = end
        if step.fetch_s is None:
            return Split(end, total, None, None, None, min(step.hooks_s, total))

        self._handover_s = min(self._handover_s, step.fetch_s / step.batches)
        wait, copy = step.wait_s, step.copy_s
        other = step.end - step.start - step.busy_s
        callbacks = step.hooks_s
        if step.done is None:
            if step.launched_earlier:
                wait = max(wait - step.launched_earlier * step.sync_s, wait / step.batches)
        else:
            # Host work costs only as much as the device stood idle meanwhile.
            idle = step.launched - (step.start if step.first_of_epoch else self._device_free)
            idle = max(idle - step.launched_earlier * max(step.done - step.launched, 0.0), 0.0)
            self._device_free = step.done
            wait = min(wait, max(idle - copy * step.copy_is_serial, 0.0))
            copy = min(copy, idle - wait)
            after = min(step.end_hooks_s, max(step.end - step.done, 0.0))
            before = min(other - step.end_hooks_s, idle - wait - copy)
            other = before + after
            callbacks = min(step.hooks_s - step.end_hooks_s, before) + after
        handover = self._handover_s * step.batches
        if step.handover_s:
            each = self.MAX_FROM_POOL_S if step.from_pool else self.MAX_RECEIVING_S
            handover = min(step.handover_s, each * step.batches, self.MAX_RECEIVING_SHARE * total)
        wait = min(max(wait - handover, 0.0), total)
        other = min(max(other, 0.0), total - wait)
        return Split(end, total, wait, total - wait - other, other, min(callbacks, other), copy)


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
        shapes += shapes_of(item)
    return shapes


def samples_in(shapes: Shapes) -> int | None:
    """Return the batch size, or None where the tensors' first axes leave it in doubt."""
    sizes = [shape[0] for shape in shapes if shape]
    if sizes and (sizes[0] == sizes[-1] or 2 * sizes.count(sizes[0]) > len(sizes)):
        return sizes[0]
    return None
