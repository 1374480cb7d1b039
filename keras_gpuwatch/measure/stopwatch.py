"""The one maker of steps. The training thread tells it times, and another takes the steps."""

import collections
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from keras_gpuwatch.measure.step import Fetches, Flight, InputStop, Step

_LEAST_STALL_S = 0.05
_EPOCHS_LISTED = 8


class OpenHook(NamedTuple):
    """A callback's hook that is running on the training thread."""

    name: str
    hook: str
    began: float


class Epochs(NamedTuple):
    """The epochs that have ended."""

    ended: int = 0
    steps: int = 0
    first_steps: tuple[int, ...] = ()  # of each of the first few


class Stopwatch:
    """Cuts the training thread's time into steps. Only `take` is for another thread."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.made = self.started = clock()
        self.mark = self.started  # where the next or the open step starts
        self.finished: collections.deque[tuple[Step, Flight | None, int] | InputStop]
        self.finished = collections.deque()  # each step with the batches trained before it
        self.steps = 0  # batches trained
        self.first_of_epoch = True
        self.watcher_s = 0.0
        self.loader_hooks_s = 0.0
        self.stalls = 0  # in freeing the iterators of past epochs
        self.stalls_s = 0.0
        self.setup_s: float | None = None
        self.steps_began: float | None = None  # of the epoch or validation whose steps are running
        self.epochs = Epochs()
        self.first_epoch: int | None = None  # its number, where Keras tells
        self.loading_cpu_s = 0.0  # the training thread's own, inside the loader, where that is seen
        self.failed_s = 0.0  # in steps that failed on the device
        # The batches trained before a step failed on the device. Keras may launch many more.
        self.spoilt_from: float = math.inf
        # When the last reference to an epoch's tf.data iterator went.
        self.freed_at: collections.deque[float] = collections.deque(maxlen=1)
        self._ran_out: float | None = None  # when this epoch's input did, if no step came after
        self.times_callbacks = False
        self.runs_ahead = False  # whether the device may still be working after a step's end
        self.hooks_s = 0.0  # in all callbacks so far
        # By callback and hook.
        self.hook_seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
        self.in_callback: OpenHook | None = None
        self.validations = 0
        self.validating = False
        self.validation_stalls_s = 0.0
        self._validation_s = self._first_validation_s = 0.0
        self._validation_mark = 0.0
        self._restart_s = 0.0

    def start_earlier(self, called: float) -> None:
        """Count the call's set-up too, which began at `called`."""
        self.setup_s, self.started = self.started - called, called

    def skip(self) -> None:
        """Leave out the time since the last step, which went on the device's earlier steps."""
        self.mark = self.clock()

    def begin_epoch(self) -> None:
        self.first_of_epoch = True
        self._ran_out = None
        self.mark = self.steps_began = self.clock()

    def end_epoch(self) -> None:
        before = self.epochs
        first_steps = (*before.first_steps, self.steps - before.steps)[:_EPOCHS_LISTED]
        self.epochs = Epochs(before.ended + 1, self.steps, first_steps)

    def callback_seconds(self, until: float) -> dict[tuple[str, str], float]:
        """Return the time by callback and hook, with that of a running hook. For any thread."""
        seconds = collections.defaultdict(float, self.hook_seconds.copy())
        if (running := self.in_callback) is not None:
            seconds[running.name, running.hook] += max(until - running.began, 0.0)
        return seconds

    def in_callback_s(self, until: float) -> float:
        """Return how long the hook that is running has run, if one is."""
        running = self.in_callback
        return max(until - running.began, 0.0) if running else 0.0

    def begin_step(self, fetched_already: bool = False) -> None:
        """Start a step. Before an epoch's first, set apart the time of making its iterator.

        `fetched_already` says that the time since the last step went on this one's batch.
        """
        if self.freed_at:
            self.end_freeing()
        if self.first_of_epoch and not fetched_already:
            self._restart_s = self.clock() - self.mark
            self.mark += self._restart_s

    def end_step(self, fetches: Fetches, end: float, flight: Flight | None, **more: Any) -> None:
        """Queue the open step for `take`. `more` are further fields of it."""
        step = Step(
            *fetches,
            start=self.mark,
            end=end,
            validation=self.validating,
            first_of_epoch=self.first_of_epoch,
            restart_s=self._restart_s,
            **more,
        )
        self.finished.append((step, flight, self.steps))
        if self._ran_out is not None and self._ran_out < end:
            self._ran_out = None
        self.mark = end
        self.first_of_epoch = False
        self._restart_s = 0.0
        if not self.validating:
            self.steps += fetches.batches

    def take(self, last: bool = False) -> Iterator[Step | InputStop]:
        """Yield the steps that the device has finished too. With `last`, yield all."""
        finished = self.finished
        while finished:
            if isinstance(first := finished[0], InputStop):
                finished.popleft()
                yield first
                continue
            step, flight, trained_before = first
            if flight is not None and not flight.is_over and not last:
                return
            finished.popleft()
            if trained_before >= self.spoilt_from:
                self.failed_s += step.end - step.start - step.hooks_s
            elif flight is None:
                yield step
            elif flight.done is None:  # no way to tell what became of it
                yield step._replace(fetch_s=None, shapes=None)
            else:
                yield step._replace(done=max(flight.done, step.launched))

    def input_ran_out(self) -> None:
        self._ran_out = self.clock()

    def end_input(self) -> None:
        """End the steps, and give the input the time from the last one until it ran out."""
        self.steps_began = None
        if self._ran_out is not None and self._ran_out > self.mark:
            self.finished.append(InputStop(self.mark, self._ran_out))
            self.mark = self._ran_out

    def restart_input(self, since: float) -> None:
        """Give the input the time from `since` until now, between two epochs."""
        self.mark = since
        self.end_freeing()
        self.finished.append(InputStop(self.mark, self.clock()))

    def freeing_callback(self) -> Callable[[object], object]:
        """Return a callback for a weak reference to an iterator, which notes when that is freed.

        It runs no Python code, since an exception from a signal would be lost there.
        """
        return functools.partial(next, map(self.freed_at.append, iter(self.clock, None)))

    def end_freeing(self) -> None:
        """Keep a stall out of the input's time: a spent iterator has no batch left to wait for."""
        since = self.freed_at.pop() if self.freed_at else None
        if since is None or since < self.mark:  # a step or a callback has had that time
            return
        if (elapsed_s := self.clock() - since) >= _LEAST_STALL_S:
            self.stalls += 1
            self.stalls_s += elapsed_s
            self.mark += elapsed_s

    def begin_validation(self) -> None:
        """Start a validation. Setting it up counts too, where it is known when the input ended."""
        began = self.clock() if self._ran_out is None or self.runs_ahead else self.mark
        if self.validations == 1:
            self._first_validation_s = self._validation_s
        self.validations += 1
        self._validation_mark = began - self.hooks_s
        self.validating = True
        self.begin_epoch()

    def end_validation(self) -> None:
        so_far_s = self.validation_so_far_s()
        self.validating = False
        self._validation_s = so_far_s
        self.steps_began = None
        self.mark = self.clock()

    def extend_validation(self, seconds: float, only_freeing: bool) -> None:
        self._validation_s += seconds
        if only_freeing and seconds >= _LEAST_STALL_S:
            self.validation_stalls_s += seconds

    def validation_so_far_s(self) -> float:
        if not self.validating:
            return self._validation_s
        now = self.clock()
        in_hooks_s = self.hooks_s + self.in_callback_s(now)
        return self._validation_s + max(now - in_hooks_s - self._validation_mark, 0.0)

    @property
    def ended_validations(self) -> int:
        return self.validations - self.validating

    def later_validation_s(self) -> float | None:
        """The mean of the validations that have ended, without the first, which may compile."""
        later = self.ended_validations - 1
        if later <= 0:
            return None
        return (self._validation_s - self._first_validation_s) / later

    @contextmanager
    def watcher_time(self) -> Iterator[None]:
        """Book the block to the watcher, and keep it out of the next or the open step."""
        start = self.clock()
        try:
            yield
        finally:
            elapsed_s = self.clock() - start
            self.watcher_s += elapsed_s
            self.mark += elapsed_s
