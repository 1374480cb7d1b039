"""Input wait: the time by which a step would shrink if its batch were ready at once.

The backends only note when batches were fetched. All that turns a fetch into wait is here:

1. Keras's copy to the device is no wait, since a ready batch would be copied too.
2. Nor is fetching during which the device had other work. For a run of quick calls, that share is
   taken from the single steps before it.
3. Nor is handing over a batch that is ready.
4. Restarting the loader between epochs is wait, unless ready batches would cost as much.

What a loader takes from the model's cores or from the GIL cannot be timed this way. Where that
shows, `diagnosis/input_stats.py` calls the wait a lower bound.
"""

from typing import NamedTuple

from keras_gpuwatch.measure.step import QUICK_S, Overlapped, Step
from keras_gpuwatch.record.inputs import Loader

# The fastest fetch so far stands for handing over a ready batch, up to this much.
_MAX_HANDOVER_S = 0.0002
# From a worker it takes longer, and is measured. Beyond these it is wait all the same.
_MAX_RECEIVING_SHARE = 0.2
_MAX_RECEIVING_S = {"DataLoader": 0.004, "PyDataset": 0.002}
_STARVED_SHARE = 0.1
_FADE = 0.9  # the weight that earlier steps keep in a running share


class Split(NamedTuple):
    """A step's seconds. Wait and compute are None together."""

    end: float
    total: float
    wait: float | None
    compute: float | None
    other: float | None
    callbacks: float  # part of `other`
    copy: float = 0.0  # part of `compute`
    fetch: float = 0.0  # without the copy, and whether or not anything waited for it
    receiving: float = 0.0  # part of `fetch`


class Splitter:
    """Divides consecutive steps into input wait, compute and other."""

    def __init__(self) -> None:
        self.loader = Loader()
        self._end = float("-inf")
        self._device_free = float("-inf")
        self._handover_s = _MAX_HANDOVER_S
        # Of recent single steps on a device that runs behind: their fetching, and its idle part.
        self._fetched_s = self._waited_s = 0.0
        self._knows_device = False  # whether the step before was seen to leave it

    def split(self, step: Step) -> Split:
        """Divide the next step. One that overlaps the step before counts from that one's end."""
        end = step.end if step.done is None else max(step.end, step.done)
        total = max(end - max(step.start, self._end), 0.0)
        self._end = end
        if step.fetch_s is None:
            return Split(end, total, None, None, None, min(step.hooks_s, total))

        copy = _copy_s(step, step.fetch_s)
        wait = fetch = step.fetch_s - copy
        other = step.end - step.start - step.busy_s
        callbacks = step.hooks_s
        if step.overlapped is not None:
            wait = min(_wait_in_graph(step.overlapped, step.batches), fetch)
        if step.done is not None:
            wait, copy, other, callbacks = self._while_idle(step, step.done, wait, copy, other)
            if self._knows_device and not step.first_of_epoch and total < QUICK_S:
                self._fetched_s = _FADE * self._fetched_s + fetch
                self._waited_s = _FADE * self._waited_s + wait
        elif step.calls > 1 and self._fetched_s:
            wait *= self._waited_s / self._fetched_s
        elif step.launched_earlier:
            wait = max(wait - step.launched_earlier * step.sync_s, wait / step.batches)
        self._knows_device = step.done is not None

        self._handover_s = min(self._handover_s, fetch / step.batches)
        handover = self._handover_s * step.batches
        receiving = 0.0
        if step.for_workers_s is not None and not step.first_of_epoch:
            receiving = max(fetch - step.for_workers_s, 0.0)
            most = _MAX_RECEIVING_S.get(self.loader.kind, 0.0) * step.batches
            handover = min(receiving, most, _MAX_RECEIVING_SHARE * total)
        wait = min(max(wait - handover, 0.0), total)
        other = min(max(other, 0.0), total - wait)
        compute = total - wait - other
        callbacks = min(callbacks, other)
        return Split(end, total, wait, compute, other, callbacks, copy, fetch, receiving)

    def restart_wait_s(self, restart_s: float, hooks_s: float, wait_share: float) -> float:
        """Of the time in which epochs' iterators stopped and started, the part that is wait.

        Making an iterator has a fixed cost. But workers, and a pipeline that is slow, add to it.
        """
        is_slow = wait_share >= _STARVED_SHARE and not self.loader.in_memory
        if self.loader.workers or is_slow:
            return restart_s
        return min(hooks_s, restart_s)

    def _while_idle(
        self, step: Step, done: float, wait: float, copy: float, other: float
    ) -> tuple[float, float, float, float]:
        """Return the wait, the copy, the other time and the callbacks' part of that.

        Where the host runs ahead, its work costs only as much as the device stood idle.
        """
        idle = step.launched - (step.start if step.first_of_epoch else self._device_free)
        idle = max(idle - step.launched_earlier * max(done - step.launched, 0.0), 0.0)
        self._device_free = done
        serial_copy = copy if step.copy_is_serial else 0.0
        wait = min(wait, max(idle - serial_copy, 0.0))
        copy = min(copy, idle - wait)
        after = min(step.end_hooks_s, max(step.end - done, 0.0))
        before = min(other - step.end_hooks_s, idle - wait - copy)
        return wait, copy, before + after, min(step.hooks_s - step.end_hooks_s, before) + after


def _copy_s(step: Step, fetch_s: float) -> float:
    """Return the part of a fetch that is Keras's copy to the device.

    An epoch's first fetch also starts the loader, unless the batches are slices of arrays.
    """
    if step.loading_s is None or (step.first_of_epoch and step.loading_s):
        return 0.0
    return max(fetch_s - step.loading_s, 0.0)


def _wait_in_graph(fetches: Overlapped, batches: int) -> float:
    """Return a call's wait: its time, less as many steps as it has batches.

    One step's compute shows after the last batch. If that came late, one step is left after it.
    If it came early, two are left after it was asked for. Leaving the function is taken to cost
    what entering it did.
    """
    first_began, first_ready, last_began, last_ready, returned = fetches
    ended = returned - min(first_began, (returned - last_ready) / 2)
    compute_s = min(ended - last_ready, (ended - last_began) / 2)
    return max(ended - first_began - batches * compute_s, first_ready - first_began)
