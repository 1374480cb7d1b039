"""Turns queued steps and readings into scalars and reports, off the training thread."""

import collections
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from types import FrameType
from typing import Any

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.input_stats import competition
from keras_gpuwatch.measure.batches import BatchSizes
from keras_gpuwatch.measure.fingerprints import Fingerprints
from keras_gpuwatch.measure.ledger import Ledger
from keras_gpuwatch.measure.points import Points
from keras_gpuwatch.measure.step import InputStop, Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.triggers import Triggers
from keras_gpuwatch.measure.wait import Split
from keras_gpuwatch.options import UpdateFreq
from keras_gpuwatch.record.devices import Devices, OpTime
from keras_gpuwatch.record.inputs import Inputs, Loader, Padding, SlowStage
from keras_gpuwatch.record.model import FrozenPart, LayerTime, Memory
from keras_gpuwatch.record.places import CostlyOp
from keras_gpuwatch.record.report import Capture, Report, Settings
from keras_gpuwatch.record.timing import Progress
from keras_gpuwatch.system.load import LoadMeter
from keras_gpuwatch.watch.failure import Failure
from keras_gpuwatch.watch.line_sampler import LineSampler

_SOME_WAIT = 0.02  # of a step
_KNOWN_AFTER_S = 2.5  # of steady steps
_BREAK_S = 0.05  # between two steps


class Recorder:
    """The supervisor takes the steps and makes the reports.

    The `set_` methods are the training thread's, and the `add_` methods are for the samplers and
    the writer. Each of those changes only what no other thread does.

    Args:
        header: The report's fixed fields.
        write: Takes a step on the scalars' axis, a Unix time, and values by tag.
        call: The frame of the Keras call, or None for a hand-written loop.
    """

    def __init__(
        self,
        header: Report,
        stopwatch: Stopwatch,
        update_freq: UpdateFreq | None,
        write: Callable[[int, float, dict[str, float]], None],
        call: FrameType | None = None,
    ) -> None:
        settings = header.environment.settings
        self.header = header
        self.step_offset: int | None = None  # known once training has begun
        self.loader = Loader()
        self.memory = Memory()
        self.frozen: FrozenPart | None = None
        self.padding: Padding | None = None
        self._stopwatch = stopwatch
        self._write = write
        self.lines = LineSampler(stopwatch, call)
        self.fingerprints = Fingerprints(lambda: stopwatch.clock() - stopwatch.started)
        self._ledger = Ledger(stopwatch, _compiles_per_shape(settings))
        self._points = Points(update_freq, self._write_point) if update_freq else None
        self._batches = BatchSizes()
        self.triggers = Triggers()
        # torch starts the threads of its own pool as it needs them.
        self._load = LoadMeter(settings.backend != "torch", lambda: stopwatch.loading_cpu_s)
        self._last_end = stopwatch.started  # of the latest training step
        self._last_was_profiled = False
        # With the step and the Unix time of each.
        self._readings: collections.deque[tuple[int, float, dict[str, float]]] = collections.deque()
        self._captures: tuple[Capture, ...] = ()
        self._slow_stage: SlowStage | None = None
        self._host_ops: tuple[OpTime, ...] = ()
        self._layer_times: tuple[LayerTime, ...] = ()
        self._costly_ops: tuple[CostlyOp, ...] = ()
        self._on_gpu = False
        self._utilization: list[float] = []  # in this epoch
        self._reason: str | None = None

    @property
    def steps_s(self) -> float:
        return self._ledger.all.total_s

    @property
    def batch_size(self) -> int | None:
        return self._ledger.batch_size

    @property
    def began_by_compiling(self) -> bool:
        return self._ledger.began_by_compiling

    @property
    def has_unsplit_steps(self) -> bool:
        return self._ledger.all.unsplit_steps > 0

    @property
    def is_unsure(self) -> bool:
        """Whether the input may be at fault, and it takes more looks to tell how."""
        steady = self._ledger.steady
        waits = (steady.wait_share or 0.0) >= _SOME_WAIT or not steady.steps
        may_hide = self.loader.overlapped and not self.loader.in_memory
        is_young = steady.total_s < _KNOWN_AFTER_S
        needs_looks = self._load.late_wakes_are_few or self.lines.is_learning
        return (is_young and (waits or may_hide)) or needs_looks

    def set_input(self, loader: Loader, validation: Loader | None) -> None:
        self.loader = self._ledger.splitter.loader = loader
        self._load.counts_children = loader.processes or loader.kind == "grain"
        self.header = replace(self.header, inputs=Inputs(loader, validation_loader=validation))
        self.lines.inputs = self.header.inputs

    def set_settings(self, **changes: Any) -> None:
        self.header = _with_settings(self.header, **changes)

    def set_model(self, devices: Devices, dtypes: tuple[str, ...]) -> None:
        self._batches.dtypes = dtypes
        self._on_gpu = devices.placement is not None and devices.placement.on_gpu
        if self.header.environment.settings.traces_all_lengths and not self._on_gpu:
            self._ledger.take_any_shape()

    def add_readings(self, readings: dict[str, float]) -> None:
        self._readings.append((self._stopwatch.steps, time.time(), readings))

    def add_capture(self, capture: Capture) -> None:
        self._captures += (capture,)

    def add_insight(
        self,
        slow_stage: SlowStage | None,
        host_ops: tuple[OpTime, ...] = (),
        layer_times: tuple[LayerTime, ...] = (),
        costly_ops: tuple[CostlyOp, ...] = (),
    ) -> None:
        """Keep what a capture showed, over what earlier ones did."""
        self._slow_stage = slow_stage or self._slow_stage
        self._host_ops = host_ops or self._host_ops
        if layer_times or costly_ops:  # the shares of one capture belong together
            self._layer_times, self._costly_ops = layer_times, costly_ops
            self.triggers.has_seen_inside = True

    def woke(self, late: bool) -> None:
        self._load.woke(late)

    def sample_lines(self, rest: Callable[[float], bool]) -> bool:
        """Look where the user's code stands. Return True if `rest` did, between two looks."""
        ledger = self._ledger
        batches = self.header.environment.settings.steps_per_execution
        call_s = batches * (ledger.steady.mean_ms().total or 0) / 1000
        self.lines.note_standstill(ledger.end, call_s)
        return self.lines.tick(ledger.waited_s, rest)

    def take_reason(self) -> str | None:
        """Return why an automatic capture would be worth taking now, if it would."""
        reason, self._reason = self._reason, None
        return reason

    def take_steps(self, last: bool = False) -> None:
        """Account for the steps that have finished."""
        ends_steady = False
        for step in self._stopwatch.take(last):
            if isinstance(step, InputStop):
                self._ledger.add_stop(step)
            else:
                ends_steady = self._take(step)
        self._take_readings()
        self.fingerprints.waited_s = self._ledger.waited_s
        if ends_steady and not self._may_be_in_break() and self._load.checkpoint():
            self._look_for_competition()
        if last and self._points:
            self._points.flush()

    def epoch_figures(self) -> dict[str, float]:
        """Return the figures for this epoch's logs, with the same keys each time.

        What was not measured is NaN, as trackers need numbers.
        """
        self.take_steps()
        epoch = self._ledger.epoch
        share = epoch.wait_share
        figures = {
            "input_wait_pct": None if share is None else 100 * share,
            "samples_per_s": epoch.samples_per_s,
            "step_ms": epoch.mean_ms().total,
        }
        if self._on_gpu:
            busy, self._utilization = self._utilization, []
            figures["gpu_utilization_pct"] = statistics.fmean(busy) if busy else None
        return {
            f"gpuwatch/{key}": math.nan if value is None else value
            for key, value in figures.items()
        }

    def report(
        self,
        devices: Devices,
        ended: float | None,
        complete: bool,
        failure: Failure | None = None,
        **more: Any,
    ) -> Report:
        """Return the diagnosed report so far. `more` are further fields of it."""
        total_s = (ended or self._stopwatch.clock()) - self._stopwatch.started
        header = _with_settings(self.header, batch_size=self._ledger.batch_size)
        standstill = None if complete else self.lines.standstill
        header = replace(
            header, complete=complete, standstill=standstill, progress=self._progress()
        )
        report = self._ledger.fill(header, total_s)
        batches = self._batches
        load = self._load.load(report.input_wait_share or 0.0)
        last = self._ledger.end
        out_of_memory = None
        if failure and failure.out_of_memory:
            out_of_memory = replace(failure.out_of_memory, earlier_shape=batches.largest)
        return diagnose(
            replace(
                report,
                slow_lines=self.lines.slow_lines(report),
                ended_early=ended is not None and not complete,
                ended_by=failure.name if failure else None,
                step_offset=self.step_offset or 0,
                updated_at=_in_utc(time.time()),
                last_step_at=_in_utc(self._unix_time(last)) if math.isfinite(last) else None,
                captures=self._captures,
                layer_times=self._layer_times,
                costly_ops=self._costly_ops,
                frozen=self.frozen,
                inputs=replace(
                    report.inputs,
                    load=load,
                    slow_stage=self._slow_stage,
                    batch_mib=batches.mean_mib,
                    batch_dtype=batches.dtype,
                    batch_shapes=batches.largest_shapes,
                    padding=self.padding,
                    samples=self.fingerprints.samples(self._epoch_is_a_pass()),
                ),
                devices=replace(devices, host_ops=self._host_ops),
                memory=replace(self.memory, batch_mib=batches.largest_mib),
                out_of_memory=out_of_memory,
                **more,
            )
        )

    def _epoch_is_a_pass(self) -> bool:
        """Whether each epoch goes through all of the data.

        A hand-written loop may leave an epoch at any point.
        """
        settings = self.header.environment.settings
        limit, length = settings.steps_per_epoch, self.loader.batches
        return settings.loop == "fit" and (limit is None or limit == length)

    def _progress(self) -> Progress | None:
        planned, stopwatch = self.header.progress, self._stopwatch
        if planned is None:
            return None
        epochs = stopwatch.epochs
        return replace(
            planned,
            planned_epochs=planned.planned_epochs - (stopwatch.first_epoch or 0),
            ended_epochs=epochs.ended,
            ended_steps=epochs.steps,
            ended_validations=stopwatch.ended_validations,
            epoch_steps=epochs.first_steps,
        )

    def _take_readings(self) -> None:
        """Write the samplers' readings, and add those of steady steps to the timeline."""
        while self._readings and self.step_offset is not None:
            step, when, readings = self._readings.popleft()
            self._write(self.step_offset + step, when, readings)
            if self._ledger.steady.steps and step:
                self._ledger.timeline.note(readings)
                busy = (
                    value for tag, value in readings.items() if tag.endswith("/utilization_pct")
                )
                self._utilization = [*self._utilization[-1000:], *busy]

    def _take(self, step: Step) -> bool:
        """Account for one step, and return whether it was a steady one."""
        ledger = self._ledger
        split, is_steady = ledger.add(step)
        if not step.validation:
            self._batches.add(step)
            self._note_break(step, split)
            if self._points:
                self._points.add(ledger.all.steps, step, split)
        if not is_steady:
            self._load.pause()
        elif not ledger.compiles.last_was_new:
            reason = self.triggers.reason(step, split, ledger.steady)
            if reason and not (reason == "layers" and self._reason):  # any other is more urgent
                self._reason = reason
        return is_steady

    def _look_for_competition(self) -> None:
        """Note whether the pipeline takes the model's cores.

        That is worth a capture, though nothing waits.
        """
        if self.loader.stages and self._ledger.steady.total_s < 10 * _KNOWN_AFTER_S:
            load = self._load.load(self._ledger.steady.wait_share or 0.0)
            self.triggers.input_competes = bool(competition(self.loader, load, self._on_gpu))

    def _note_break(self, step: Step, split: Split) -> None:
        """Leave any break before this step out of the host's load.

        What the host does in a break between training steps says nothing about the steps.
        """
        if step.start - self._last_end > _BREAK_S:
            self._load.pause()
            if self._last_was_profiled and step.first_of_epoch and self.loader.stages:
                self.triggers.look_again()
        self._last_end = split.end
        self._last_was_profiled = step.profiled

    def _may_be_in_break(self) -> bool:
        """Whether the last step ended longer ago than a step takes."""
        steady, batches = self._ledger.steady, self.header.environment.settings.steps_per_execution
        usual_s = batches * steady.total_s / steady.steps
        return self._stopwatch.clock() - self._last_end > usual_s + _BREAK_S

    def _write_point(self, step: int, end: float, values: dict[str, float]) -> None:
        self._write((self.step_offset or 0) + step, self._unix_time(end), values)

    def _unix_time(self, moment: float) -> float:
        return time.time() - (self._stopwatch.clock() - moment)


def _compiles_per_shape(settings: Settings) -> bool | None:
    """Whether each new shape is certain to compile, or never does. None where it depends."""
    on_torch = settings.backend == "torch"
    if settings.eager or (on_torch and settings.jit_compile is False):
        return False
    if settings.jit_compile and not on_torch:
        return True
    return None


def _in_utc(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, timezone.utc).isoformat(timespec="milliseconds")


def _with_settings(report: Report, **changes: Any) -> Report:
    settings = replace(report.environment.settings, **changes)
    return replace(report, environment=replace(report.environment, settings=settings))
