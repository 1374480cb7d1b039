"""Turns queued steps and readings into scalars and reports, off the training thread."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import CodeType

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.measure.ledger import Ledger
from keras_gpuwatch.measure.points import Points
from keras_gpuwatch.measure.step import InputStop, Split, Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.triggers import Triggers
from keras_gpuwatch.options import UpdateFreq
from keras_gpuwatch.record.devices import Devices, OpTime
from keras_gpuwatch.record.inputs import Inputs, Loader, SlowStage
from keras_gpuwatch.record.report import Capture, Report
from keras_gpuwatch.system.load import LoadMeter

_SOME_WAIT = 0.02  # of a step
_NEVER_RESTS = 0.8  # of the time
_BREAK_S = 0.05  # between two steps


class Recorder:
    """Safe to use from any thread.

    Args:
        header: The report's fixed fields.
        write: Takes a step on the scalars' axis, a Unix time, and values by tag.
    """

    def __init__(
        self,
        header: Report,
        stopwatch: Stopwatch,
        update_freq: UpdateFreq | None,
        write: Callable[[int, float, dict[str, float]], None],
    ) -> None:
        settings = header.environment.settings
        per_shape = None
        if settings.eager or (settings.backend == "torch" and settings.jit_compile is False):
            per_shape = False
        elif settings.jit_compile and settings.backend != "torch":
            per_shape = True
        self.header = header
        self.step_offset: int | None = None  # known once training has begun
        self.loader = Loader()
        self._stopwatch, self._write = stopwatch, write
        self._ledger = Ledger(stopwatch, per_shape)
        self._points = Points(update_freq, self._write_point) if update_freq else None
        self._triggers = Triggers()
        self._load = LoadMeter()
        self._last_end, self._last_was_profiled = stopwatch.started, False
        self._early_readings: list[tuple[float, dict[str, float]]] = []
        self._captures: list[Capture] = []
        self._slow_stage: SlowStage | None = None
        self._host_ops: tuple[OpTime, ...] = ()
        self._lock = threading.RLock()

    @property
    def steady_s(self) -> float:
        return self._ledger.steady.total_s

    @property
    def wants_probes(self) -> bool:
        return self._ledger.gil.wants_probes(self._ledger.is_starved)

    @property
    def input_keeps_up(self) -> bool:
        """Whether the steps so far hardly waited, and no loader can hide a wait in the GIL."""
        steady = self._ledger.steady
        can_hide = self.loader.overlapped and self._ledger.gil.loader_code
        return not can_hide and steady.is_split and steady.wait_s < _SOME_WAIT * steady.total_s

    def set_input(self, loader: Loader, code: frozenset[CodeType]) -> None:
        self.loader, self._ledger.gil.loader_code = loader, code

    def set_step_offset(self, offset: int) -> None:
        with self._lock:
            self.step_offset = offset
            for when, readings in self._early_readings:
                self._write(offset, when, readings)
            self._early_readings = []

    def add_readings(self, readings: dict[str, float]) -> None:
        with self._lock:
            if self.step_offset is None:
                self._early_readings.append((time.time(), readings))
                return
            self._write(self.step_offset + self._stopwatch.steps, time.time(), readings)
            if self._ledger.steady.steps:
                self._ledger.timeline.note(readings)

    def add_capture(
        self, capture: Capture, slow_stage: SlowStage | None, host_ops: tuple[OpTime, ...]
    ) -> None:
        with self._lock:
            self._captures.append(capture)
            self._slow_stage = slow_stage or self._slow_stage
            self._host_ops = host_ops or self._host_ops

    def take_steps(self, last: bool = False) -> str | None:
        """Account for the steps that have finished. Return a reason to capture, if one arose."""
        finished, ledger, reason = self._stopwatch.finished, self._ledger, None
        with self._lock:
            if last:
                ledger.gil.restore()
            ends_steady = False
            for _ in range(len(finished)):
                if finished[0].in_flight and not last:
                    break
                step = finished.popleft()
                if isinstance(step, InputStop):
                    ledger.add_stop(step)
                    continue
                split, ends_steady = ledger.add(step)
                if not step.validation:
                    self._note_break(step, split)
                    if self._points:
                        self._points.add(ledger.all.steps, step, split)
                if not ends_steady:
                    self._load.pause()
                elif not ledger.compiles.last_was_new:
                    reason = self._triggers.reason(step, split, ledger.steady) or reason
            if ends_steady and not self._may_be_in_break():
                self._load.checkpoint()
            if last:
                ledger.gil.leave_out(self._last_end, math.inf)
                if self._points:
                    self._points.flush()
        return reason

    def probe_loader(self, kept_waiting: bool) -> None:
        with self._lock:
            self._ledger.gil.probe(self._stopwatch.validating, kept_waiting)

    def report(self, devices: Devices, ended: float | None, complete: bool) -> Report:
        with self._lock:
            total_s = (ended or self._stopwatch.clock()) - self._stopwatch.started
            report = self._ledger.fill(self.header, total_s)
            settings = replace(report.environment.settings, batch_size=self._ledger.batch_size)
            load = self._load.load(
                loader_gil_share=self._gil_share(report),
                loader_cores=self._ledger.gil.cores,
                loader_blocked=self._ledger.gil.blocked,
                gil_taken_share=self._ledger.gil.taken,
                worker_cores=self._ledger.gil.worker_cpu.cores if self.loader.workers else None,
            )
            slow_stage = self._slow_stage or self._slow_python_stage()
            report = replace(
                report,
                complete=complete,
                step_offset=self.step_offset or 0,
                captures=tuple(self._captures),
                inputs=Inputs(self.loader, load, slow_stage, self._ledger.batch_mib),
                devices=replace(devices, host_ops=self._host_ops),
                environment=replace(report.environment, settings=settings),
            )
        return diagnose(report)

    def _note_break(self, step: Step, split: Split) -> None:
        """What the host does in a break between training steps says nothing about the steps."""
        if step.start - self._last_end > _BREAK_S:
            self._load.pause()
            self._ledger.gil.leave_out(self._last_end, step.start)
            if self._last_was_profiled and step.first_of_epoch and self.loader.stages:
                self._triggers.look_again()
        self._last_end, self._last_was_profiled = split.end, step.profiled

    def _may_be_in_break(self) -> bool:
        steady, batches = self._ledger.steady, self.header.environment.settings.steps_per_execution
        usual_s = batches * steady.total_s / steady.steps
        return self._stopwatch.clock() - self._last_end > usual_s + _BREAK_S

    def _gil_share(self, report: Report) -> float | None:
        """A Python loader works while the fit waits. In tf.data, another stage may be at work."""
        waited = None if self.loader.kind == "tf.data" else report.input_wait_share
        return self._ledger.gil.share(least_at_work=waited or 0.0)

    def _slow_python_stage(self) -> SlowStage | None:
        """A capture misses a call that outlasts it. But the threads' stacks show when Python is at
        work, and that names a stage if only one calls Python, one element at a time."""
        stages = [stage for stage in self.loader.stages if stage.calls_python]
        at_work = self._ledger.gil.at_work or 0.0
        if not self._captures or len(stages) != 1 or stages[0].parallel_calls is not None:
            return None
        return SlowStage(stages[0], at_work, op="PyFunc") if at_work >= _NEVER_RESTS else None

    def _write_point(self, step: int, end: float, values: dict[str, float]) -> None:
        when = time.time() - (self._stopwatch.clock() - end)
        self._write((self.step_offset or 0) + step, when, values)
