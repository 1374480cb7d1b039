"""The owner of one watched call: it wires the stages together, and cleans up however that ends."""

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from keras_gpuwatch.backends.keras import call as keras_call
from keras_gpuwatch.backends.keras.call import KerasCall
from keras_gpuwatch.backends.keras.loaders import describe_loader
from keras_gpuwatch.backends.keras.sizes import state_memory
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.console import Console, notebook
from keras_gpuwatch.diagnosis.lasting import LastingFindings
from keras_gpuwatch.measure.completion import Completions
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.ticks import ticks
from keras_gpuwatch.notebook.panel import Panel
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.system.background import Background, in_forked_child
from keras_gpuwatch.watch.batch_values import BatchValues
from keras_gpuwatch.watch.capturing import Capturing
from keras_gpuwatch.watch.hardware import HardwareWatch
from keras_gpuwatch.watch.header import report_header, weight_tensors
from keras_gpuwatch.watch.history import history_of
from keras_gpuwatch.watch.listener import RunListener
from keras_gpuwatch.watch.origin import CallOrigin
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.writer import Writer

_QUICK_TICK_S, _SLOW_TICK_S = 0.05, 0.25
_LEAST_IMPLICIT_STEPS = 3  # a smaller call that nobody asked to watch leaves no output
_SILENT_S, _SILENT_COMPILING_S = 10.0, 60.0  # unless it stands still for longer than this
_PANEL = "The notebook's panel"
_CLOSE_LIMIT_S = 120.0  # each part's own limit is shorter

_running: list["Run"] = []


def running() -> list["Run"]:
    return list(_running)


class Driver(Protocol):
    """What tells the listener. It may hold the model, so the run holds it weakly."""

    def install(self) -> None: ...

    def has_ended(self) -> bool:
        """Whether the call is over. Keras calls no last hook after an exception."""

    def remove(self) -> None: ...


@dataclass
class Outcome:
    """What a callback keeps of a run: the run while it lasts, then only its report."""

    final: Report | None = None
    run: "Run | None" = None

    def report(self) -> Report | None:
        """Return the report so far, or the final one if the call is over."""
        run = self.run
        if run is not None and not run.has_ended():
            return run.supervisor.ask(run.report_up_to_now)
        if run is not None:
            run.finish(complete=False)
        return self.final


class Run:
    """Watches one call.

    It is made and started on the training thread. A supervisor thread accounts, and closes it.

    Args:
        call: None for a hand-written loop.
        callbacks: The call's other callbacks.
        stands_for_model: What keeps the run folder and step axis when there is no model.
    """

    def __init__(
        self,
        plan: Plan,
        model: Any,
        origin: CallOrigin,
        call: KerasCall | None = None,
        callbacks: Sequence[Any] = (),
        stands_for_model: Any = None,
    ) -> None:
        self.stopwatch = stopwatch = Stopwatch()
        self.console = console = Console(plan.verbose, held=plan.implicit)
        self.adapter = adapter = adapter_for(model, stopwatch.clock)
        self.listener = listener = RunListener(self, stopwatch, adapter, console)
        self.outcome = Outcome(run=self)
        self.thread = threading.get_ident()
        self.supervisor = Background(self._supervise, "gpuwatch")
        console.log_through = self._off_training_thread
        self.needs_steps = True
        self._plan = plan
        self.origin = origin
        worker = adapter.worker()
        console.verbose &= worker.rank == 0
        header = report_header(plan, adapter, worker, call, list(callbacks))
        self._history = history_of(stands_for_model if model is None else model, header.kind)
        folders = [
            self._history.folder(log_dir, header.model_name, worker) for log_dir in plan.log_dirs
        ]
        announced = origin.site.alerts if plan.implicit else set()
        self._writer = Writer(folders, plan, console, announced)
        self.recorder = Recorder(
            header,
            stopwatch,
            plan.update_freq,
            self._writer.add_scalars,
            call.frame if call else None,
        )
        self._capturing = Capturing(plan, adapter, self.recorder, self._writer, console)
        self._values = BatchValues(adapter, self.recorder)
        listener.captures = self._capturing.captures(
            stopwatch, self.supervisor, listener.wait_for_device
        )
        listener.point_steps = None if plan.update_freq == "auto" else plan.update_freq
        listener.batches_per_step = adapter.spe if call else 1
        self._hardware = HardwareWatch(
            model,
            adapter.name,
            monitor=plan.monitor,
            placement=plan.placement,
            on_scalars=self.recorder.add_readings,
            console=console,
            kind=header.kind,
            says_once=plan.implicit,
        )
        adapter.on_first_batch = self._hardware.note_batch
        adapter.is_validating = lambda: stopwatch.validating
        adapter.on_iterator_freed = stopwatch.freeing_callback()
        callback_list = call.callback_list if call else None
        self._keras_waits = call and keras_call.keras_waits_for_device(callback_list, call.kind)
        self._has_progress_bar = keras_call.draws_progress_bar(callback_list)
        self._driver: Callable[[], Driver | None] | None = None
        self._open_at = _LEAST_IMPLICIT_STEPS if plan.implicit else 0
        if worker.rank:  # once a step has finished, the chief has made the shared folder
            self._open_at = max(self._open_at, 1)
        self._panel: Panel | None = None
        self._lasting = LastingFindings()
        self._complete = False
        self._ended: float | None = None
        self._is_ending = False

    def start(self, driver: Driver | None = None) -> None:
        """Start the threads, and have `driver` hook into the call."""
        self._driver = weakref.ref(driver) if driver else None
        self.origin.begin()
        with self.console.guard(_PANEL):
            self._open_panel()
        self.supervisor.start()
        _running.append(self)
        with self.console.guard("Watching", self.end):
            if driver:
                driver.install()
            self._hardware.start()
            self._open_output()
        self.stopwatch.watcher_s += self.stopwatch.clock() - self.stopwatch.made

    def describe_input(self, data: Any, arguments: dict[str, Any]) -> None:
        with self.console.guard("Describing the input"):
            loader = describe_loader(data, arguments, self.adapter.name)
            validation = None
            if (held_out := arguments.get("val_x")) is not None:
                own = {**arguments, "steps_per_epoch": None, "epoch_iterator": None}
                validation = describe_loader(held_out, own, self.adapter.name)
            self.recorder.set_input(loader, validation)
            self._values.note_data(data)

    def before_first_epoch(self) -> None:
        """Find where the step axis goes on.

        That cannot be done sooner, since BackupAndRestore loads the optimizer as training begins.
        """
        offset = self._history.steps or 0
        if self._history.steps is None:
            with self.console.guard("Continuing the step axis"):
                offset = keras_call.optimizer_steps(self.adapter.model())
        self.recorder.step_offset = offset

    def before_epoch(self) -> None:
        if not self.stopwatch.validating:
            self._values.begin_epoch()
        if self._panel is not None:
            with self.stopwatch.watcher_time(), self.console.guard(_PANEL):
                self._panel.restore()

    def after_first_launch(self) -> Completions | None:
        """Describe the built model. Return what follows the device, if that runs behind."""
        model, recorder = self.adapter.model(), self.recorder
        self._hardware.after_first_step()
        with self.console.guard("Sizing the model"):
            recorder.set_settings(weight_tensors=weight_tensors(model))
            recorder.set_model(self._hardware.snapshot(), self.adapter.dtypes or ())
            recorder.memory = state_memory(model, trains=recorder.header.kind == "fit")
            self.origin.note_model(model)
        with self.console.guard("The look at layers"):
            self._values.note_model(model)
            self._capturing.note_model(model, self._hardware.snapshot())
        with self.console.guard("Input wait"):
            if not self._keras_waits and (fence := self.adapter.fence()):
                return Completions(
                    fence, self.adapter.clock, self.console, self.listener.device_failed
                )
            if self.adapter.fails_late:
                self.listener.error_fence = self.adapter.fence()
        return None

    def after_step(self) -> None:
        """Open the output if it is time, or else have the supervisor take the backlog of steps."""
        with self.console.guard("Watching", self.end):
            if self._is_ending:
                self.stopwatch.finished.clear()
            elif self.needs_steps:
                self._open_output()
            else:
                self.supervisor.ask(self.recorder.take_steps)

    def epoch_figures(self) -> dict[str, float]:
        if self._plan.epoch_logs:
            with self.console.guard("epoch_logs"):
                self.listener.wait_for_device()  # as Keras is about to
                return self.supervisor.ask(self.recorder.epoch_figures)
        return {}

    def has_ended(self) -> bool:
        if self._is_ending:
            return True
        if self._driver is None:  # a hand-written loop ends its run itself
            return False
        driver = self._driver()
        return driver is None or driver.has_ended()

    def report(self) -> Report:
        """Return the report of the steps that have been taken. For the supervisor."""
        report = self.recorder.report(
            self._hardware.snapshot(),
            self._ended,
            complete=self._complete,
            failure=None if self._complete or self._ended is None else self.listener.failure,
            losses=self.listener.losses.kept,
            not_looked_inside=self._capturing.why_not_looked_inside(),
            **self.origin.of_calls(),
        )
        return replace(report, run_dir=self._writer.run_dir)

    def report_up_to_now(self) -> Report:
        """Return a report with the steps since the last tick too. For the supervisor.

        Without them, their time would pass for a gap between epochs.
        """
        with self.console.guard("Watching", self.end):
            self.recorder.take_steps()
        return self.report()

    def end(self) -> None:
        """Have the supervisor close the run."""
        self._is_ending = True
        self.supervisor.wake()

    def finish(self, complete: bool) -> None:
        """End the run, and wait until it is closed."""
        ends_it = not self._is_ending
        if ends_it:
            self._complete = complete
        self.end()
        self.supervisor.join(_CLOSE_LIMIT_S)
        report = self.outcome.final
        if ends_it and self._complete and report is not None:
            with self.console.guard("The summary"):
                self.origin.announce(report, self._plan, self.console, self._writer.report_files)

    def _off_training_thread(self, job: Callable[[], None]) -> None:
        if threading.get_ident() == self.thread:
            self.supervisor.ask(job)
        else:
            job()

    def _open_panel(self) -> None:
        """In a notebook, give a fit a panel. That has all that the console would have said."""
        shell, header, plan = notebook(), self.recorder.header, self._plan
        if shell is None or header.kind != "fit" or not (plan.summary and self.console.verbose):
            return
        if not self.origin.follows_short_calls():
            self._panel = Panel(shell, header, plan.implicit and self.origin.site.has_summary)
            self.console.verbose = False

    def _open_output(self) -> None:
        """Start writing and printing, once the call has proved large enough for that."""
        steps = self.stopwatch.steps
        self.console.mid_line = steps > 0 and self._has_progress_bar
        age_s = self.stopwatch.clock() - self.stopwatch.started
        may_be_folded = self._plan.implicit and self.origin.may_be_folded(age_s)
        if steps >= self._open_at and not may_be_folded:
            self.needs_steps = steps == 0
            self._writer.start()
            self.console.release()

    def _supervise(self) -> None:
        """Tick until the call has ended, and then close the run."""
        with self.console.guard("Watching"):
            for late in ticks(self._tick_s, self.supervisor.serve):
                if self.has_ended():
                    break
                self.recorder.woke(late)
                self.recorder.take_steps()
                self._capturing.tick()
                self._values.tick(self.stopwatch.steps)
                self._warn_if_wait_is_unseen()
                if self._writer.wants_report:
                    with self.console.guard("Logging"):
                        self._pass_on(self._lasting.steadied(self.report()))
                if self._sample_lines():
                    break
        self._is_ending = True
        self._close()

    def _sample_lines(self) -> bool:
        """Look where the user's code stands, and return whether the run was ended meanwhile."""
        with self.console.guard("Finding the slow lines"):
            was_woken = self.recorder.sample_lines(self.supervisor.serve)
            standstill = self.recorder.lines.standstill
            if standstill is not None and self.recorder.header.worker == 0:
                may_compile = standstill.during == "step"
                if standstill.seconds > (_SILENT_COMPILING_S if may_compile else _SILENT_S):
                    self._writer.start()
                    self.console.release()
            return was_woken
        return False

    def _pass_on(self, report: Report) -> None:
        self._writer.add_report(report)
        if self._panel is not None:
            with self.console.guard(_PANEL):
                self._panel.update(report)

    def _tick_s(self) -> float:
        """Return the mean time until the next tick.

        Each wake costs the training thread a little, so wake less once the fit is known.
        """
        captures = self.listener.captures.armed or self.listener.captures.is_reading
        return _QUICK_TICK_S if captures or self.recorder.is_unsure else _SLOW_TICK_S

    def _warn_if_wait_is_unseen(self) -> None:
        if self.recorder.has_unsplit_steps and self.listener.device_failure is None:
            self.console.warn(
                "Input wait",
                "input wait is unavailable: this Keras or training loop fetches its batches where "
                "keras-gpuwatch cannot time them. Step time is still measured.",
            )

    def _close(self) -> None:
        """Unhook, stop the threads and write the final report. A part that fails stops no other."""
        guard, listener, stopwatch = self.console.guard, self.listener, self.stopwatch
        with guard("Unhooking"):
            if driver := self._driver and self._driver():
                driver.remove()
            del driver
        if listener.completions is not None:
            listener.completions.stop(timeout_s=10.0 if self._complete else 0.3)
        with guard("Unhooking"):
            listener.close()
        self._complete &= listener.device_failure is None
        began = stopwatch.clock()
        self._capturing.close(hurried=not self._complete)
        self._hardware.stop()
        self.console.mid_line &= not self._complete
        with guard("The report"):
            self._take_last_steps()
            if not self._plan.implicit or self._is_out_of_memory():
                self._writer.start()
                self.console.release()
            self._writer.catch_up(patient=self._complete)
            closing_s = stopwatch.clock() - began
            stopwatch.watcher_s += closing_s
            self._ended = self._call_ended(noticed=began) + closing_s
            self.outcome.final = self._final_report()
        with guard("Logging"):
            self._writer.close(self.outcome.final)
        if self._panel is not None:
            with guard(_PANEL):
                self._panel.close(None if self.console.is_held else self.outcome.final)
        self._values.close()
        self._capturing.discard_unsaved()
        self.origin.end()
        self.outcome.run = None
        if self in _running:
            _running.remove(self)

    def _take_last_steps(self) -> None:
        """Account for all remaining steps, and leave the step axis for the model's next call."""
        steps = self.stopwatch.steps
        if self.recorder.step_offset is None:
            self.recorder.step_offset = self._history.steps or 0
        else:
            self._history.steps = self.recorder.step_offset + steps
        self.recorder.take_steps(last=True)
        self._values.tick(steps)
        self._warn_if_wait_is_unseen()

    def _call_ended(self, noticed: float) -> float:
        """Return when the call ended. The time until we noticed an error is not the call's."""
        failure = self.listener.failure
        if self._complete or failure is None or failure is self.listener.device_failure:
            return noticed
        return failure.moment

    def _final_report(self) -> Report:
        report = self.report()
        is_news = self.origin.add_report(report, self._plan, self.console, self.recorder)
        return self.report() if is_news else report

    def _is_out_of_memory(self) -> bool:
        failure = self.listener.failure
        return not self._complete and failure is not None and failure.out_of_memory is not None


@atexit.register
def _finish_all() -> None:
    for run in running():
        run.finish(complete=False)


@in_forked_child
def _leave_to_the_parent() -> None:
    while _running:
        _running.pop().end()
