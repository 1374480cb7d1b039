"""The one listener that every driver tells. It runs on the training thread, so it does little."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.console import Console, ignoring
from keras_gpuwatch.measure.captures import Captures
from keras_gpuwatch.measure.completion import Completions, Fence
from keras_gpuwatch.measure.losses import Losses
from keras_gpuwatch.measure.quick_calls import QuickCalls
from keras_gpuwatch.measure.step import Fetches, Flight, StepPlace
from keras_gpuwatch.measure.stopwatch import OpenHook, Stopwatch
from keras_gpuwatch.watch.failure import Failure, note_failure

_MAY_HAVE_COMPILED_S = 0.01  # after a longer step, the framework is asked
_COMPILED_SHARE = 0.05  # of that step; tracing is only a part of compiling
_MAX_BACKLOG = 1000


class Owner(Protocol):
    """The run, as its listener needs it."""

    needs_steps: bool  # whether `after_step` has anything to do

    def before_first_epoch(self) -> None: ...

    def before_epoch(self) -> None: ...

    def after_first_launch(self) -> Completions | None: ...

    def after_step(self) -> None: ...

    def epoch_figures(self) -> dict[str, float]: ...

    def finish(self, complete: bool) -> None: ...


class RunListener:
    """Implements `measure.listener.Listener`: it turns what a driver tells into steps.

    After a framework's step has filled the caches, a Python call costs a microsecond or two. So for
    a call in a run of quick ones, `step_began` and `step_ended` return early.
    """

    captures: Captures  # the owner sets this, since captures need `wait_for_device`

    def __init__(self, owner: Owner, stopwatch: Stopwatch, adapter: Adapter, console: Console):
        self.clock: Callable[[], float] = stopwatch.clock
        self.batches_per_step = 1
        self.point_steps: int | None = None  # in a scalar point, if the user has fixed that
        self.follows_launch = True
        self.completions: Completions | None = None
        # Where Keras waits for each step, but drops the error of one that failed on the device.
        self.error_fence: Fence | None = None
        self.failure: Failure | None = None
        self.device_failure: Failure | None = None
        self.losses = Losses()
        self._owner = owner
        self._stopwatch = stopwatch
        self._adapter = adapter
        self._console = console
        self._quick = QuickCalls()
        self._began = False  # whether any epoch has
        self._launched = False  # whether any step has been
        self._after_run = False  # whether a run of quick calls came just before the open step
        self._compiling_s = 0.0
        # Of the open step:
        self._is_open = self._profiled = False
        self._hooks_s = self._end_hooks_s = 0.0
        self._collected: tuple[Fetches, float] | None = None  # with when its call returned
        self._flight: Flight | None = None

    # Around the steps.

    def epoch_began(self, epoch: int | None = None) -> None:
        self._leave_open_step(counts=False)
        self.failure = None
        if not self._began:
            self._began = True
            self._stopwatch.first_epoch = epoch
            with self._stopwatch.watcher_time():
                self._owner.before_first_epoch()
        self._owner.before_epoch()
        self._stopwatch.begin_epoch()

    def input_ran_out(self) -> None:
        self._stopwatch.input_ran_out()

    def input_restarted(self, since: float) -> None:
        self._stopwatch.restart_input(since)

    def steps_ended(self) -> None:
        self._leave_open_step(counts=True)  # Keras 2 trains a last, partial call
        self.failure = None
        self._stopwatch.end_input()
        self.captures.end_marker()

    def validation_began(self) -> None:
        self._leave_open_step(counts=False)
        self._stopwatch.begin_validation()

    def validation_ended(self) -> None:
        self._stopwatch.end_validation()

    def validation_went_on(self, seconds: float, only_freeing: bool) -> None:
        self._stopwatch.extend_validation(seconds, only_freeing)

    def epoch_figures(self) -> dict[str, float]:
        return self._owner.epoch_figures()

    def epoch_ended(self, epoch: int, loss: Any, val_loss: Any) -> None:
        self._stopwatch.end_epoch()
        self.losses.add(epoch, loss, val_loss)

    def loader_hook_ran(self, seconds: float) -> None:
        self._stopwatch.loader_hooks_s += seconds

    def finished(self) -> None:
        self._owner.finish(complete=True)

    def close(self) -> None:
        """Drop any open step and release the adapter. For the supervisor, after the call."""
        self._leave_open_step(counts=False)
        self._adapter.release()
        self.failure = self.device_failure or self.failure

    def wait_for_device(self) -> None:
        if self.completions is not None:
            self.completions.catch_up()
            self._stopwatch.skip()

    # In each step.

    def step_began(self, fetched_already: bool) -> float:
        self._is_open = True
        self.failure = None
        if self._quick.room:
            return self._quick.end
        stopwatch, captures = self._stopwatch, self.captures
        if self._quick.calls:
            self._collect()
            self._collected = None
        self._profiled = captures.is_reading
        if captures.armed and not stopwatch.validating:
            stopwatch.end_freeing()
            self._profiled |= captures.before_step(self.batches_per_step)
        self.follows_launch = not self._launched or self.completions is not None
        if stopwatch.first_of_epoch:
            self._newly_compiling_s()
        stopwatch.begin_step(fetched_already)
        return stopwatch.mark

    def fetch(self, batches: Iterator[Any]) -> Any:
        began = time.thread_time()
        try:
            if not self.captures.armed:
                return next(batches)
            with self.captures.fetch_marker():
                return next(batches)
        finally:
            self._stopwatch.loading_cpu_s += time.thread_time() - began

    def step_launched(self, logs: Any) -> None:
        if not self._is_open:
            return
        stopwatch = self._stopwatch
        fetches, _ = self._collect()
        if not self._launched:
            self._launched = True
            before_s = stopwatch.watcher_s
            with stopwatch.watcher_time():
                self.completions = self._owner.after_first_launch()
            self._adapter.called += stopwatch.watcher_s - before_s
            stopwatch.runs_ahead = self.completions is not None
        self._flight = self._follow(fetches, logs)

    def step_ended(self, returned: float, end: float, batches: int = 1, logs: Any = None) -> None:
        if not self._is_open:
            return
        adapter, quick = self._adapter, self._quick
        hooks_s, end_hooks_s = self._hooks_s, self._end_hooks_s
        seen = adapter.seen
        busy_s = end - adapter.called - end_hooks_s
        sync_s = end - returned - end_hooks_s
        self._is_open = False
        self._hooks_s = self._end_hooks_s = 0.0
        if quick.room and quick.join(end, seen, adapter.fetch_s, busy_s, sync_s, hooks_s):
            adapter.seen, adapter.fetch_s = (), 0.0
            return

        stopwatch = self._stopwatch
        fetches, _ = self._collect(returned)
        flight = self._flight
        self._flight = self._collected = None
        adapter.seen, adapter.fetch_s = (), 0.0
        if flight is None and (late := self._follow(fetches, logs)) and not late.is_over:
            flight = late
        if self.error_fence is not None and self.device_failure is None:
            self._look_for_error(self.error_fence, fetches, logs)
        compiled = busy_s > _MAY_HAVE_COMPILED_S
        compiled = compiled and self._newly_compiling_s() > _COMPILED_SHARE * busy_s
        start = stopwatch.mark
        most = self._most_quick_calls(fetches.batches or batches)
        stopwatch.end_step(
            fetches if fetches.batches else Fetches(max(batches, 1)),
            end,
            flight,
            busy_s=busy_s,
            sync_s=sync_s,
            hooks_s=hooks_s,
            end_hooks_s=end_hooks_s,
            profiled=self._profiled,
            compiled=compiled,
        )
        if self._profiled:
            self._profiled = False
            self.captures.after_step(flight)
        # Steps of microseconds outrun the thread that accounts for them.
        if self._owner.needs_steps or len(stopwatch.finished) > _MAX_BACKLOG:
            with stopwatch.watcher_time():
                self._owner.after_step()
        quick.follow(start, stopwatch.mark, seen, most)
        self._after_run = False
        if quick.room:
            self.follows_launch = False

    def callback_began(self, name: str, hook: str, began: float) -> None:
        self._stopwatch.in_callback = tuple.__new__(OpenHook, (name, hook, began))  # quicker

    def callback_ran(self, name: str, hook: str, seconds: float) -> None:
        stopwatch = self._stopwatch
        stopwatch.in_callback = None
        stopwatch.hook_seconds[name, hook] += seconds
        stopwatch.hooks_s += seconds
        if self._is_open:
            self._hooks_s += seconds
            if hook.endswith("_batch_end"):
                self._end_hooks_s += seconds

    def failed(self, error: BaseException) -> None:
        with self._console.guard("Explaining the error"):
            stopwatch = self._stopwatch
            fetches, _ = self._collect()
            if (running := stopwatch.in_callback) is not None:
                self.callback_ran(running.name, running.hook, self.clock() - running.began)
            is_known = self.failure is not None and self.failure.error_id == id(error)
            if not is_known and not isinstance(error, (StopIteration, GeneratorExit)):
                step = self._place(fetches) if self._is_open else None
                self.failure = note_failure(error, stopwatch, step, self._adapter.model())
        if not self._is_open:
            self._collected = None

    def device_failed(self, error: Exception, step: StepPlace) -> None:
        """Note that the device ran out of memory in a step, or raise any other error.

        This is for any thread. Keras may go on with spoilt weights, and raise only much later.
        """
        failure = note_failure(error, self._stopwatch, step, self._adapter.model())
        if failure.out_of_memory is None:  # it may be ours
            raise error
        self.device_failure = failure
        if not step.validation:
            self._stopwatch.spoilt_from = step.trained_before

    def _leave_open_step(self, counts: bool) -> None:
        """End any run of quick calls, and forget the open call.

        With `counts`, a call that ran out of data after some batches is a step all the same.
        """
        fetches, returned = self._collect()
        if counts and fetches.batches:
            self.step_ended(returned, returned)
        self._quick.clear()
        self._is_open = self._profiled = False
        self._hooks_s = self._end_hooks_s = 0.0
        self._collected = self._flight = None
        self._adapter.seen, self._adapter.fetch_s = (), 0.0

    def _collect(self, returned: float | None = None) -> tuple[Fetches, float]:
        """End any run of quick calls, and learn what the open call fetched."""
        if self._collected is None:
            quick = self._quick
            returned = returned or self.clock()
            earlier, latest = Fetches(quick.calls), Fetches(0)
            try:
                earlier, latest = self._adapter.take(quick.calls, quick.fetch_s, returned)
            except Exception as error:  # noqa: BLE001
                self._console.failed("Input wait", error)
            self._collected = (latest, returned)
            calls = quick.calls
            times = {"busy_s": quick.busy_s, "sync_s": quick.sync_s, "hooks_s": quick.hooks_s}
            quick.clear()
            if calls:
                self._after_run = True
                self._stopwatch.end_step(earlier, quick.end, None, calls=calls, **times)
        return self._collected

    def _most_quick_calls(self, batches: int) -> float:
        """How many calls may form a run after the step that is about to end."""
        stopwatch, completions = self._stopwatch, self.completions
        if batches > 1 or stopwatch.first_of_epoch or self._profiled or self._owner.needs_steps:
            return 0
        # The host's times say nothing while the device lags. Two single steps in a row show how
        # much of a fetch the device hides.
        if completions is not None and (self._after_run or completions.lags):
            return 0
        if stopwatch.validating:
            return math.inf
        steps = stopwatch.steps + 1
        per_point = self.point_steps
        in_point = per_point - 1 - steps % per_point if per_point else math.inf
        return min(in_point, self.captures.steps_until_next(steps))

    def _follow(self, fetches: Fetches, logs: Any) -> Flight | None:
        """Return what will tell when the device has finished the step, if it runs behind."""
        if self.completions is None:
            return None
        try:
            return self.completions.follow(fetches, logs, self._place(fetches))
        except Exception as error:  # noqa: BLE001
            self._console.failed("Input wait", error)
            return Flight()

    def _place(self, fetches: Fetches) -> StepPlace:
        return StepPlace(self._stopwatch.steps, self._stopwatch.validating, fetches.shapes)

    def _look_for_error(self, fence: Fence, fetches: Fetches, logs: Any) -> None:
        try:
            fence.wait(fence.mark(logs))
        except Exception as error:  # noqa: BLE001
            with ignoring(Exception):  # any other error is Keras's to raise
                self.device_failed(error, self._place(fetches))

    def _newly_compiling_s(self) -> float:
        """Return the framework's time in compiling since this was last called."""
        before = self._compiling_s
        try:
            self._compiling_s = self._adapter.compiling_s()
        except Exception as error:  # noqa: BLE001
            self._console.failed("Counting compilations", error)
        return self._compiling_s - before
