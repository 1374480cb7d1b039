"""The account of a fit: every step and every other second, in bounded memory."""

import collections
import statistics
from collections.abc import Collection
from dataclasses import replace

from keras_gpuwatch.measure.backlog import Backlog
from keras_gpuwatch.measure.compiles import Compiles
from keras_gpuwatch.measure.gil import LoaderGil
from keras_gpuwatch.measure.profiled import Profiled
from keras_gpuwatch.measure.step import InputStop, Split, Splitter, Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.totals import Timeline, Totals
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import CallbackTime, FitSeconds, TimeDetail, Validation

_STARVED_SHARE = 0.1
_PAUSE_S = 0.001


class Ledger:
    """Adds up steps, off the training thread. The caller serialises access."""

    def __init__(self, stopwatch: Stopwatch, compiles_per_shape: bool | None) -> None:
        self._stopwatch = stopwatch
        self._splitter = Splitter()
        self.all = Totals()
        self.steady = Totals()
        self.timeline = Timeline()
        self.compiles = Compiles(compiles_per_shape)
        self.gil = LoaderGil(stopwatch.clock)
        self.batch_size: int | None = None
        self._profiled = Profiled()
        self._epoch = Totals()
        self._validation = Totals()
        self._validation_compiles = Compiles(compiles_per_shape)
        self._backlog = Backlog()
        self._hooks_s = self._costly_hooks_s = self._sync_s = self._fetch_s = 0.0
        self._epoch_start_wait_s = self._first_epoch_wait_s = self._handover_s = self._copy_s = 0.0
        self._epochs = self._bytes = self._paused_steps = 0
        self._last_restart_s = self._first_step_wait_s = self._batch_cpu_s = 0.0
        self._first_epoch_end = 0.0
        self._restart_s, self._least_restart_s = 0.0, float("inf")
        self._last_computes_s: collections.deque[float] = collections.deque(maxlen=16)
        self._last_compute_s: float | None = None
        self._passings_s: collections.deque[float] = collections.deque(maxlen=64)
        self._fetches_s: collections.deque[float] = collections.deque(maxlen=256)

    def add(self, step: Step) -> tuple[Split, bool]:
        """Return the step's split, and whether it counts towards the steady state."""
        if step.validation and step.first_of_epoch:
            self._backlog.begin_validation(step.start - step.restart_s, self._splitter.end)
        split = self._splitter.split(step)
        if not step.validation:
            split = self.gil.corrected(step, split)
        compute_s = split.total - split.callbacks if split.compute is None else split.compute
        if step.validation:
            self._add_validation(step, split, compute_s)
            return split, False

        if step.first_of_epoch:
            split = self._with_restart(step, split)
        self.all.add(step, split)
        self._hooks_s += step.hooks_s
        self._costly_hooks_s += split.callbacks
        self._sync_s += step.sync_s
        if step.first_of_epoch:
            self._epochs += 1
            if self._last_compute_s is not None:
                self._last_computes_s.append(self._last_compute_s)
            if self._epochs > 1:
                self._epoch_start_wait_s += split.wait or 0.0
            else:
                self._first_step_wait_s = split.wait or 0.0
        if self._epochs == 1:
            self._first_epoch_wait_s += split.wait or 0.0
            self._first_epoch_end = step.end
        if self.batch_size is None and step.samples is not None:
            self.batch_size = step.samples // step.batches
        if self.compiles.is_warm_up(step, compute_s):
            return split, False
        for earlier, old, new in self.gil.learn(step, split):
            self._correct(earlier, old, new)
        if not step.first_of_epoch:
            self._fetches_s.append((step.fetch_s or 0.0) / step.batches)
        if step.profiled:
            self._profiled.add(step, split)
            self._last_compute_s = None  # the steps before it ran while the loader was still busy
            return split, False

        self.steady.add(step, split)
        self._profiled.add_steady(step, compute_s)
        self._epoch.add(step, split)
        self._fetch_s += step.fetch_s or 0.0
        self._handover_s += step.handover_s
        self._copy_s += split.copy
        self._paused_steps += step.batches * (split.total - compute_s >= _PAUSE_S * step.batches)
        self._bytes += step.batch_bytes * step.batches
        self._batch_cpu_s += step.batch_cpu_s * step.batches
        if step.done is not None and not self.compiles.last_was_new:
            self._backlog.add(split.end, compute_s, step.batches)
        if step.passing_s is not None:
            self._passings_s.append(step.passing_s)
        if step.samples == (self.batch_size or 0) * step.batches:
            self._last_compute_s = compute_s / step.batches
        start_s = split.end - split.total - self._stopwatch.started
        self.timeline.add(self.all.steps, step, split, start_s)
        return split, True

    @property
    def is_starved(self) -> bool:
        return (self.steady.wait_share or 0.0) >= _STARVED_SHARE

    @property
    def batch_mib(self) -> float | None:
        return self._bytes / self.steady.steps / 2**20 if self._bytes else None

    def add_stop(self, stop: InputStop) -> None:
        """It counts only from when the device had finished the steps queued before it."""
        self._restart_s += max(stop.end - max(stop.start, self._splitter.end), 0.0)

    def fill(self, report: Report, total_s: float) -> Report:
        """Return `report` with everything about time filled in."""
        stall_s = self._first_step_stall_s()
        time_s, detail = self._account(total_s, stall_s)
        if self.steady.is_split:
            detail = replace(
                detail,
                fetch_ms=1000 * self._fetch_s / self.steady.steps,
                handover_ms=1000 * self._handover_s / self.steady.steps or None,
                passing_ms=_median_ms(self._passings_s, least=2),
                copy_ms=1000 * self._copy_s / self.steady.steps or None,
                input_restart_s=self._restart_s,
                loader_hooks_s=self._stopwatch.loader_hooks_s or None,
                epoch_end_compute_ms=self._epoch_end_compute_ms(),
                device_sync_s=self._sync_s,
                epoch_start_wait_s=self._epoch_start_wait_s,
                first_epoch_wait_s=self._first_epoch_wait_s + stall_s,
                first_step_wait_s=self._first_step_wait_s,
                first_step_stall_s=stall_s or None,
                paused_steps=self._paused_steps,
                loader_cpu_ms=1000 * self._batch_cpu_s / self.steady.steps or None,
                latest_fetches_ms=tuple(round(1000 * s, 2) for s in self._fetches_s),
                fetch_with_profiled_ms=self._fetch_with_profiled_ms(),
                capture_drag_s=self._profiled.drag_s(self.steady),
            )
        return replace(
            report,
            steps=self.all.steps,
            samples_per_s=self.steady.samples_per_s,
            step_ms=self.steady.mean_ms(),
            input_wait_share=self.steady.wait_share,
            time_s=time_s,
            time_detail=detail,
            timeline=self.timeline.windows(),
        )

    def _epoch_end_compute_ms(self) -> float | None:
        """Known from the third epoch on, by those epochs that ended outside a capture."""
        return _median_ms(self._last_computes_s, least=1) if self._epochs > 2 else None

    def _fetch_with_profiled_ms(self) -> float | None:
        steps, fetch_s = self._profiled.totals.steps, self._fetch_s + self._profiled.fetch_s
        return 1000 * fetch_s / (self.steady.steps + steps) if steps else None

    def _first_step_stall_s(self) -> float:
        """An eager step compiles nothing, but stalls on the GIL while a loader fills its queue."""
        known = self.compiles.is_eager and self.all.is_split
        return min(self.compiles.first_s(), self.gil.longest_stall_s) if known else 0.0

    def _add_validation(self, step: Step, split: Split, compute_s: float) -> None:
        self._validation.add(step, split)
        lost_s = self._backlog.lost_s(step.end, self._validation_compiles.must_compile(step))
        self._validation_compiles.is_warm_up(step, compute_s + lost_s)
        if lost_s:
            self.all.shorten(lost_s)
            self.steady.shorten(lost_s)

    def _with_restart(self, step: Step, split: Split) -> Split:
        """Making an iterator has a fixed cost, which is no step's. But a slow pipeline is also
        slow to stop and start, and after a starved epoch that excess is the next step's wait."""
        self._least_restart_s = min(self._least_restart_s, step.restart_s)
        starved = split.wait is not None and (self._epoch.wait_share or 0.0) >= _STARVED_SHARE
        # One slow restart may be a garbage collection, so go by the quicker of the last two.
        repeated_s = min(step.restart_s, self._last_restart_s)
        excess_s = max(repeated_s - self._least_restart_s, 0.0) if starved else 0.0
        self._epoch, self._last_restart_s = Totals(), step.restart_s
        self._restart_s += step.restart_s - excess_s
        if split.wait is None:
            return split
        return split._replace(total=split.total + excess_s, wait=split.wait + excess_s)

    def _correct(self, step: Step, old: Split, new: Split) -> None:
        self._costly_hooks_s += new.callbacks - old.callbacks
        moved_s = (new.wait or 0.0) - (old.wait or 0.0)
        self._first_epoch_wait_s += moved_s * (step.end <= self._first_epoch_end)
        for totals in (self.all, self._profiled.totals if step.profiled else self.steady):
            totals.wait_s += moved_s
            totals.compute_s += (new.compute or 0.0) - (old.compute or 0.0)

    def _account(self, total_s: float, stall_s: float) -> tuple[FitSeconds, TimeDetail]:
        watch = self._stopwatch
        callbacks = self._callbacks()
        callbacks_s = sum(callback.total_s for callback in callbacks)
        compile_s = self.compiles.first_s()
        recompile_s, recompiles = self.compiles.later()
        if not self.all.is_split:
            recompile_s, recompiles = 0.0, None
        compute_s = max(self.all.compute_s - compile_s - recompile_s, 0.0)
        if not self.all.is_split:
            compute_s = 0.0

        in_validation_s = max(watch.validation_so_far_s() - self._backlog.seconds, 0.0)
        validation_compile_s = min(self._validation_compiles.first_s(), in_validation_s)
        validation_s = in_validation_s - validation_compile_s
        compile_s += validation_compile_s - stall_s
        validation = Validation(
            watch.validations, self._validation.steps, stalls_s=watch.validation_stalls_s or None
        )
        if self._validation.is_split:
            later_s, later = self._validation_compiles.later()
            validation = replace(
                validation,
                input_wait_s=self._validation.wait_s,
                recompile_s=min(later_s, validation_s),
                recompiles=later,
            )

        restart_s = self._restart_s if self.all.is_split else 0.0
        wait_s = self.all.wait_s + restart_s + stall_s if self.all.is_split else 0.0
        parts_s = compile_s + recompile_s + wait_s + callbacks_s + validation_s + watch.watcher_s
        # On an asynchronous device, our own work can overlap the last steps' compute.
        compute_s = max(min(compute_s, total_s - parts_s), 0.0)
        other_s = max(total_s - parts_s - compute_s, 0.0)
        outside_steps_s = total_s - self.all.total_s - in_validation_s - watch.watcher_s
        between_epochs_s = outside_steps_s - restart_s - (callbacks_s - self._costly_hooks_s)
        time_s = FitSeconds(
            total=total_s,
            compile=compile_s,
            recompile=recompile_s if self.all.is_split else None,
            input_wait=wait_s if self.all.is_split else None,
            compute=compute_s if self.all.is_split else None,
            callbacks=callbacks_s if watch.times_callbacks else None,
            validation=validation_s,
            watcher=watch.watcher_s,
            other=other_s,
        )
        return time_s, TimeDetail(
            epochs=self._epochs,
            between_epochs_s=min(max(between_epochs_s, 0.0), other_s),
            callbacks=callbacks,
            validation=validation if watch.validations else None,
            recompiles=recompiles,
            steady_steps=self.steady.steps,
            iterator_stalls=watch.stalls or None,
            iterator_stalls_s=watch.stalls_s or None,
            loader_work_s=self.gil.work_s,
        )

    def _callbacks(self) -> tuple[CallbackTime, ...]:
        """Batch hooks count only as far as the device stood idle for them."""
        costly = self._costly_hooks_s / self._hooks_s if self._hooks_s else 1.0
        by_name: dict[str, dict[str, float]] = {}
        for (name, hook), seconds in self._stopwatch.hook_seconds.copy().items():
            scale = costly if hook.startswith("on_train_batch") else 1.0
            if seconds:
                by_name.setdefault(name, {})[hook] = seconds * scale
        times = [CallbackTime(name, sum(hooks.values()), hooks) for name, hooks in by_name.items()]
        return tuple(sorted(times, key=lambda callback: -callback.total_s))


def _median_ms(seconds: Collection[float], least: int) -> float | None:
    return 1000 * statistics.median(seconds) if len(seconds) >= least else None
