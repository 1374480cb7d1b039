"""The account of a fit: every step and every other second, in bounded memory."""

import math
from dataclasses import replace
from typing import NamedTuple

from keras_gpuwatch.measure.backlog import Backlog
from keras_gpuwatch.measure.compiles import Compiles
from keras_gpuwatch.measure.profiled import Profiled
from keras_gpuwatch.measure.step import InputStop, Step, samples_in
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.totals import Timeline, Totals
from keras_gpuwatch.measure.wait import Split, Splitter
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import (
    CallbackTime,
    FitSeconds,
    Recompiles,
    TimeDetail,
    Validation,
)


class _StepParts(NamedTuple):
    """The seconds of the training steps."""

    compile_s: float
    profiler_s: float | None
    recompile_s: float = 0.0
    recompiles: Recompiles | None = None
    restart_s: float = 0.0  # part of `wait_s`
    wait_s: float = 0.0
    compute_s: float = 0.0


class Ledger:
    """Adds up steps, on the supervisor's thread."""

    def __init__(self, stopwatch: Stopwatch, compiles_per_shape: bool | None) -> None:
        self._stopwatch = stopwatch
        self.splitter = Splitter()
        self.end = -math.inf  # of the latest step
        self.all = Totals()
        self.steady = Totals()
        self.epoch = Totals()  # the latest one's steps, without first compilation
        self.timeline = Timeline()
        self.compiles = Compiles(compiles_per_shape)
        self.batch_size: int | None = None
        self.began_by_compiling = False  # as the framework says
        self._profiled = Profiled()
        self._validation = Totals()
        self._validation_compiles = Compiles(compiles_per_shape)
        self._validation_starts = Totals()  # the first step of each run
        self._validation_hooks_s = self._validation_lost_s = 0.0
        self._backlog = Backlog()
        self._epochs = 0
        self._first_epoch_steps: int | None = None
        self._hooks_s = self._costly_hooks_s = self._sync_s = self._restart_s = 0.0
        self._fetch_s = self._receiving_s = self._copy_s = 0.0  # in steady steps
        self._first_step_wait_s = self._first_epoch_wait_s = self._epoch_start_wait_s = 0.0

    def add(self, step: Step) -> tuple[Split, bool]:
        """Add a step. Return its split, and whether it counts towards the steady state."""
        if step.validation and step.first_of_epoch:
            self._backlog.begin_validation(step.start - step.restart_s, self.end)
        split = self.splitter.split(step)
        self.end = split.end
        compute_s = split.total - split.callbacks if split.compute is None else split.compute
        if step.validation:
            self._add_validation(step, split, compute_s)
            return split, False

        self.all.add(step, split)
        self._hooks_s += step.hooks_s
        self._costly_hooks_s += split.callbacks
        self._sync_s += step.sync_s
        if step.first_of_epoch:
            self._begin_epoch(step, split.wait or 0.0)
        if self._epochs == 1:
            self._first_epoch_wait_s += split.wait or 0.0
        if self.compiles.is_warm_up(step, compute_s):
            return split, False
        self.epoch.add(step, split)
        if step.profiled:
            self._profiled.add(step, split)
            return split, False

        self.steady.add(step, split)
        self._profiled.add_steady(step, compute_s)
        self._fetch_s += split.fetch
        self._receiving_s += split.receiving
        self._copy_s += split.copy
        if step.done is not None and not self.compiles.last_was_new:
            self._backlog.add(split.end, compute_s, step.batches)
        start_s = split.end - split.total - self._stopwatch.started
        self.timeline.add(self.all.steps, step, split, start_s)
        return split, True

    def take_any_shape(self) -> None:
        """Note that the step was traced for all lengths, so a new shape need not compile."""
        self.compiles.takes_any_shape = self._validation_compiles.takes_any_shape = True

    def add_stop(self, stop: InputStop) -> None:
        """Add a stop of the input, from when the device had finished the steps before it."""
        self._restart_s += max(stop.end - max(stop.start, self.end), 0.0)

    @property
    def waited_s(self) -> float:
        """All the wait for input so far, validation's included."""
        return self.all.wait_s + self._restart_s + self._validation.wait_s

    def fill(self, report: Report, total_s: float) -> Report:
        """Return `report` with everything about time filled in."""
        time_s, detail = self._account(report, total_s)
        if self.steady.is_split:
            ms_per_step = 1000 / self.steady.steps
            detail = replace(
                detail,
                fetch_ms=self._fetch_s * ms_per_step,
                handover_ms=self._receiving_s * ms_per_step or None,
                copy_ms=self._copy_s * ms_per_step or None,
                loader_hooks_s=self._stopwatch.loader_hooks_s or None,
                device_sync_s=self._sync_s,
                epoch_start_wait_s=self._epoch_start_wait_s,
                first_epoch_wait_s=self._first_epoch_wait_s,
                first_step_wait_s=self._first_step_wait_s,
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

    def _begin_epoch(self, step: Step, wait_s: float) -> None:
        self._epochs += 1
        self.epoch = Totals()
        self._restart_s += step.restart_s
        if self._epochs == 2:
            self._first_epoch_steps = self.all.steps - step.batches
        if self._epochs > 1:
            self._epoch_start_wait_s += wait_s
        else:
            self._first_step_wait_s = wait_s
            self.began_by_compiling = step.compiled
        if self.batch_size is None and step.samples is not None:
            self.batch_size = samples_in(step.full_shapes) or step.samples // step.batches

    def _add_validation(self, step: Step, split: Split, compute_s: float) -> None:
        self._validation.add(step, split)
        self._validation_hooks_s += split.callbacks
        if step.first_of_epoch:
            self._validation_starts.add(step, split)
        lost_s = self._backlog.lost_s(step.end, self._validation_compiles.must_compile(step))
        self._validation_compiles.is_warm_up(step, compute_s + lost_s)
        if lost_s:
            self._validation_lost_s += lost_s
            self.all.shorten(lost_s)
            self.steady.shorten(lost_s)

    def _unfinished_s(self, until: float) -> float:
        """The time in training steps that have not ended, or that failed."""
        stopwatch = self._stopwatch
        began = stopwatch.steps_began
        if began is None or stopwatch.validating:
            return stopwatch.failed_s
        open_s = until - max(began, self.end) - stopwatch.in_callback_s(until)
        return max(open_s, stopwatch.failed_s)

    def _parts_of_steps(self) -> _StepParts:
        """Divide the training steps' time. Unless all are split, only compilation is known."""
        compile_s = self.compiles.first_s()
        profiler_s = self._profiled.overhead_s(self.steady)
        if not self.all.is_split:
            return _StepParts(compile_s, profiler_s)
        recompile_s, recompiles = self.compiles.later()
        later_wait_s = self.steady.wait_s - self._epoch_start_wait_s  # past each epoch's first step
        restart_s = self.splitter.restart_wait_s(
            self._restart_s,
            self._stopwatch.loader_hooks_s,
            wait_share=later_wait_s / (self.steady.total_s or 1.0),
        )
        compute_s = max(self.all.compute_s - compile_s - recompile_s, 0.0)
        if profiler_s:
            profiler_s = min(profiler_s, compute_s)
            compute_s -= profiler_s
        wait_s = self.all.wait_s + restart_s
        return _StepParts(
            compile_s, profiler_s, recompile_s, recompiles, restart_s, wait_s, compute_s
        )

    def _account(self, report: Report, total_s: float) -> tuple[FitSeconds, TimeDetail]:
        """Divide `total_s` into parts that add up to it. What no part claims is "other"."""
        stopwatch = self._stopwatch
        until = stopwatch.started + total_s
        callbacks = self._callbacks(until)
        callbacks_s = sum(callback.total_s for callback in callbacks)
        unfinished_s = 0.0 if report.complete else self._unfinished_s(until)
        steps = self._parts_of_steps()
        watcher_s = stopwatch.watcher_s + (steps.profiler_s or 0.0)

        wait_s = steps.wait_s
        standstill = report.standstill
        hangs_in_loader = self.all.is_split and standstill and standstill.during == "input"
        if hangs_in_loader:
            wait_s += unfinished_s

        in_validation_s = max(stopwatch.validation_so_far_s() - self._backlog.seconds, 0.0)
        validation_compile_s = min(self._validation_compiles.first_s(), in_validation_s)
        validation_s = in_validation_s - validation_compile_s
        compile_s = steps.compile_s + validation_compile_s

        parts_s = compile_s + steps.recompile_s + wait_s + callbacks_s + validation_s + watcher_s
        # On an asynchronous device, our own work can overlap the last steps' compute.
        compute_s = max(min(steps.compute_s, total_s - parts_s), 0.0)
        other_s = max(total_s - parts_s - compute_s, 0.0)

        # Of "other", these have names: the set-up, an unfinished step, and the epochs' gaps.
        setup_s = stopwatch.setup_s and min(stopwatch.setup_s, other_s)
        between_s = total_s - self.all.total_s - unfinished_s - in_validation_s
        between_s -= stopwatch.watcher_s
        between_s -= steps.restart_s + (callbacks_s - self._costly_hooks_s) + (setup_s or 0.0)
        unnamed_s = other_s - (setup_s or 0.0)
        unfinished_s = 0.0 if hangs_in_loader else min(unfinished_s, unnamed_s)

        time_s = FitSeconds(
            total=total_s,
            compile=compile_s,
            callbacks=callbacks_s if stopwatch.times_callbacks else None,
            validation=validation_s,
            watcher=watcher_s,
            other=other_s,
        )
        detail = TimeDetail(
            epochs=self._epochs,
            first_epoch_steps=self._first_epoch_steps,
            between_epochs_s=min(max(between_s, 0.0), unnamed_s - unfinished_s),
            callbacks=callbacks,
            validation=self._validation_detail(validation_s) if stopwatch.validations else None,
            recompiles=steps.recompiles,
            steady_steps=self.steady.steps,
            capture_drag_s=steps.profiler_s,
            setup_s=setup_s,
            unfinished_step_s=unfinished_s,
            iterator_stalls=stopwatch.stalls or None,
            iterator_stalls_s=stopwatch.stalls_s or None,
        )
        if self.all.is_split:
            time_s = replace(
                time_s, recompile=steps.recompile_s, input_wait=wait_s, compute=compute_s
            )
            detail = replace(detail, input_restart_s=steps.restart_s)
        return time_s, detail

    def _validation_detail(self, validation_s: float) -> Validation:
        """Divide validation's time. What its steps do not explain went on starting its runs."""
        stopwatch, totals = self._stopwatch, self._validation
        later_run_s = stopwatch.later_validation_s()
        if later_run_s is not None:  # less what is the training steps' backlog, and the stalls
            apart_s = self._backlog.seconds + stopwatch.validation_stalls_s
            later_run_s = max(later_run_s - apart_s / stopwatch.validations, 0.0)
        detail = Validation(
            stopwatch.validations,
            totals.steps,
            stalls_s=stopwatch.validation_stalls_s or None,
            later_run_s=later_run_s,
        )
        if not totals.is_split:
            return detail

        starts, compiles = self._validation_starts, self._validation_compiles
        recompile_s, recompiles = compiles.later()
        wait_s = totals.wait_s
        if totals.steps > starts.steps:
            usual_s = (wait_s - starts.wait_s) / (totals.steps - starts.steps)
            wait_s = min(wait_s, usual_s * totals.steps)
        compute_s = totals.total_s - totals.wait_s - self._validation_hooks_s
        compute_s -= compiles.first_s() + recompile_s - self._validation_lost_s

        # Each part in turn gets no more than is left.
        left_s = max(validation_s - stopwatch.validation_stalls_s, 0.0)
        recompile_s = min(recompile_s, left_s)
        left_s -= recompile_s
        wait_s = min(wait_s, left_s)
        left_s -= wait_s
        compute_s = min(max(compute_s, 0.0), left_s)
        return replace(
            detail,
            recompile_s=recompile_s,
            recompiles=recompiles,
            input_wait_s=wait_s,
            compute_s=compute_s,
            starting_s=left_s - compute_s,
        )

    def _callbacks(self, until: float) -> tuple[CallbackTime, ...]:
        """Return each callback's time, the slowest first.

        Batch hooks count only as far as the device stood idle for them.
        """
        costly = self._costly_hooks_s / self._hooks_s if self._hooks_s else 1.0
        ended_s = self._stopwatch.hook_seconds.copy()
        by_name: dict[str, dict[str, float]] = {}
        for (name, hook), seconds in self._stopwatch.callback_seconds(until).items():
            if hook.startswith("on_train_batch"):
                seconds -= (1 - costly) * ended_s.get((name, hook), 0.0)
            if seconds:
                by_name.setdefault(name, {})[hook] = seconds
        times = [CallbackTime(name, sum(hooks.values()), hooks) for name, hooks in by_name.items()]
        return tuple(sorted(times, key=lambda callback: -callback.total_s))
