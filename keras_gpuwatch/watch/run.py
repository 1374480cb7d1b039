"""The owner of one watched fit: it wires the stages together, and cleans up however it ends."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_gpuwatch.backends.adapter import adapter_for
from keras_gpuwatch.backends.keras import call as keras_fit
from keras_gpuwatch.backends.keras.loaders import describe_loader, loader_code
from keras_gpuwatch.backends.torch.handover import Handover
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.completion import Completions
from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.ticks import ticks
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store.folder import ModelHistory, history_of
from keras_gpuwatch.views import terminal
from keras_gpuwatch.watch.capturing import Capturing
from keras_gpuwatch.watch.hardware import HardwareWatch
from keras_gpuwatch.watch.header import report_header, weight_tensors
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.writer import Writer

_QUICK_TICK_S, _SLOW_TICK_S = 0.05, 0.25
_MAX_BACKLOG = 1000
_LEAST_IMPLICIT_STEPS = 3  # a smaller fit that nobody asked to watch leaves no output
_CLOSE_LIMIT_S = 120.0  # each part's own limit is shorter

_running: list["Run"] = []


def running() -> list["Run"]:
    return list(_running)


@dataclass
class Outcome:
    """What a callback keeps of a run: the run while it lasts, then only its report."""

    final: Report | None = None
    run: "Run | None" = None

    def report(self) -> Report | None:
        run = self.run
        if run is not None and not run.has_ended():
            return run.report()
        if run is not None:
            run.finish(complete=False)
        return self.final


class Run:
    """The training thread calls `start`, the step methods and `finish`. None of them raises.

    A supervisor thread does the accounting and the closing. It also notices when `fit` has left
    the stack, since Keras skips `on_train_end` after an exception.

    Args:
        fit: None for a hand-written loop.
        callbacks: The fit's other callbacks.
        stands_for_model: What keeps the run folder and step axis when there is no model.
    """

    def __init__(
        self,
        plan: Plan,
        model: Any,
        fit: keras_fit.FitCall | None = None,
        callbacks: Sequence[Any] = (),
        stands_for_model: Any = None,
    ) -> None:
        self.stopwatch = stopwatch = Stopwatch()
        self.console = console = Console(plan.verbose, held=plan.implicit)
        self.adapter = adapter = adapter_for(model, stopwatch.clock, console)
        adapter.on_iterator_freed = stopwatch.begin_freeing
        self.handover = Handover(stopwatch.clock)
        self.owner = fit.callback_list if fit else None
        self.outcome = Outcome(run=self)
        self._plan, self._fit = plan, fit
        worker = adapter.worker()
        console.verbose &= worker.rank == 0
        header = report_header(plan, adapter, worker, fit, list(callbacks))
        self._history: ModelHistory = history_of(stands_for_model if model is None else model)
        folders = [self._history.folder(d, header.model_name, worker) for d in plan.log_dirs]
        self._writer = Writer(folders, plan, self.report, console)
        self._recorder = Recorder(header, stopwatch, plan.update_freq, self._writer.add_scalars)
        self._capturing = Capturing(plan, adapter, stopwatch, self._recorder, self._writer)
        self.captures = self._capturing.captures
        self._hardware = HardwareWatch(
            model,
            adapter.name,
            monitor=plan.monitor,
            placement=plan.placement,
            on_scalars=self._recorder.add_readings,
            console=console,
        )
        self._completions: Completions | None = None
        self._unhook: Callable[[], None] | None = None
        self._described = self._launched = self._complete = False
        self._opening = True  # while the first steps still have one-off work to set off
        self._open_at = _LEAST_IMPLICIT_STEPS if plan.implicit else 0
        if worker.rank:  # once a step has finished, the chief has made the shared folder
            self._open_at = max(self._open_at, 1)
        self._ended: float | None = None
        self._ending = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="gpuwatch", daemon=True)

    def start(
        self, hook: Callable[[], None] | None = None, unhook: Callable[[], None] | None = None
    ) -> None:
        self._unhook = unhook
        self._supervisor.start()
        _running.append(self)
        with self.console.guard("Watching", self._ending.set):
            if hook:
                hook()
            if self._fit and "x" in self._fit.arguments:
                self.describe_input(self._fit.arguments["x"])
            self._hardware.start()
            self._open_output()
        self.stopwatch.watcher_s += self.stopwatch.clock() - self.stopwatch.started

    def describe_input(self, data: Any) -> None:
        if not self._described:
            self._described = True
            with self.console.guard("Describing the input"):
                arguments = self._fit.arguments if self._fit else {}
                loader = describe_loader(data, arguments, self.adapter.name)
                self._recorder.set_input(loader, loader_code(data, loader))

    def begin_epoch(self) -> None:
        if self._recorder.step_offset is None:
            # Not sooner: BackupAndRestore loads the optimizer as training begins.
            with self.stopwatch.watcher_time():
                self._read_step_offset()
        self.stopwatch.begin_epoch()

    def begin_step(self, fetched_already: bool) -> Step:
        self.stopwatch.end_freeing()
        profiled = self._capturing.reading
        if self.captures.armed and not self.stopwatch.validating:
            profiled |= self.captures.before_step(self.adapter.spe if self._fit else 1)
        step = self.stopwatch.begin_step(fetched_already)
        step.profiled = profiled
        return step

    def launched(self, step: Step, logs: Any) -> None:
        """The step has been handed to the device, which may still be working on it."""
        if not self._launched:
            self._launched = True
            began = self.stopwatch.clock()
            self._after_first_call()
            elapsed_s = self.stopwatch.clock() - began
            self.stopwatch.watcher_s += elapsed_s
            step.start += elapsed_s
        if self._completions is not None:
            try:
                self._completions.follow(step, logs)
            except Exception as error:  # noqa: BLE001
                step.fetch_s = None
                self.console.failed("Input wait", error)

    def end_step(self, step: Step, end: float) -> None:
        if self._ending.is_set():
            return
        self.stopwatch.end_step(step, end)
        if step.profiled:
            self.captures.after_step(step)
        if step.fetch_s is None and not step.validation:
            self.console.warn(
                "Input wait",
                "input wait is unavailable: this Keras or training loop fetches its batches in a "
                "way that keras-gpuwatch does not recognise. Step time is still measured.",
            )
        if len(self.stopwatch.finished) > _MAX_BACKLOG:  # steps of microseconds outrun us
            with self.stopwatch.watcher_time(), self.console.guard("Watching", self._ending.set):
                self._recorder.take_steps()
        if self._opening:
            with self.stopwatch.watcher_time(), self.console.guard("Logging"):
                self._open_output()

    def has_ended(self) -> bool:
        fit = self._fit
        return self._ending.is_set() or (fit is not None and fit.has_ended())

    def report(self) -> Report:
        report = self._recorder.report(self._hardware.snapshot(), self._ended, self._complete)
        return replace(report, run_dir=self._writer.run_dir)

    def finish(self, complete: bool) -> None:
        """End the run, and wait for the supervisor to close it."""
        mine = not self._ending.is_set()
        if mine:
            self._complete = complete
            self._ending.set()
        self._supervisor.join(_CLOSE_LIMIT_S)
        report = self.outcome.final
        if mine and complete and report is not None and self._plan.summary:
            with self.console.guard("The summary"):
                self.console.print("\n" + terminal.summary(report))

    def _read_step_offset(self) -> None:
        offset = self._history.steps or 0
        if self._history.steps is None:
            with self.console.guard("Continuing the step axis"):
                offset = keras_fit.optimizer_steps(self.adapter.model)
        self._recorder.set_step_offset(offset)

    def _after_first_call(self) -> None:
        adapter, header = self.adapter, self._recorder.header
        self._hardware.after_first_step(adapter.batch)
        adapter.batch, adapter.keep_batch = None, False
        with self.console.guard("Input wait"):
            waits = self._fit is not None and keras_fit.keras_waits_for_device(self.owner)
            if fence := adapter.fence(waits):
                self._completions = Completions(fence, adapter.clock, self.console)
                self.stopwatch.runs_ahead = True
        with self.console.guard("Counting weights"):
            if header.environment.settings.weight_tensors is None:  # it was not built yet
                count = weight_tensors(adapter.model)
                settings = replace(header.environment.settings, weight_tensors=count)
                environment = replace(header.environment, settings=settings)
                self._recorder.header = replace(header, environment=environment)

    def _open_output(self) -> None:
        steps = self.stopwatch.steps
        self.console.mid_line = steps > 0 and keras_fit.draws_progress_bar(self.owner)
        if steps >= self._open_at:
            self._opening = steps == 0
            self._writer.start()
            self.console.release()

    def _supervise(self) -> None:
        with self.console.guard("Watching"):
            for kept_waiting in ticks(self._tick_s, self._ending.wait):
                if self.has_ended():
                    break
                self._recorder.probe_loader(kept_waiting)
                self._capturing.tick(self._recorder.take_steps())
        self._ending.set()
        self._close()

    def _tick_s(self) -> float:
        """Each wake costs the training thread a little, so wake less once the fit is known."""
        if self.captures.armed or self._capturing.reading or self._recorder.wants_probes:
            return _QUICK_TICK_S
        if self._recorder.input_keeps_up:
            return _SLOW_TICK_S
        return min(max(self._recorder.steady_s / 10, _QUICK_TICK_S), _SLOW_TICK_S)

    def _close(self) -> None:
        guard, clock = self.console.guard, self.stopwatch.clock
        with guard("Unhooking"):
            self.handover.release()
            if self._unhook:
                self._unhook()
        if self._completions is not None:
            self._completions.stop(timeout_s=10.0 if self._complete else 0.3)
        began = clock()
        self._capturing.close(hurried=not self._complete)
        self._hardware.stop()
        self.console.mid_line &= not self._complete
        with guard("The report"):
            if self._recorder.step_offset is None:
                self._recorder.set_step_offset(self._history.steps or 0)
            else:
                self._history.steps = self._recorder.step_offset + self.stopwatch.steps
            self._recorder.take_steps(last=True)
            if not self._plan.implicit:
                self._writer.start()
            self._writer.catch_up(patient=self._complete)
            self._ended = clock()
            self.stopwatch.watcher_s += self._ended - began
            self.outcome.final = self.report()
        with guard("Logging"):
            self._writer.close(self.outcome.final)
        self._capturing.discard_unsaved()
        self.outcome.run = None
        if self in _running:
            _running.remove(self)
        # Let go of the model and the fit's frame now, and not at the next garbage collection.
        self._fit = self._unhook = self.owner = self.adapter.model = self.adapter.batch = None


@atexit.register
def _finish_all() -> None:
    for run in running():
        run.finish(complete=False)


if hasattr(os, "register_at_fork"):  # a forked loader has none of our threads
    os.register_at_fork(after_in_child=_running.clear)
