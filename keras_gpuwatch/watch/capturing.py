"""Follows a capture from the profiler to the log folder and the report."""

import importlib.util
import shutil
from dataclasses import replace

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.measure.captures import Captures, Profiler
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.record.devices import OpTime
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.writer import Writer

_NO_STEPS = "XProf finds no steps in a TensorFlow capture when steps_per_execution is above 1."
_NO_VIEWER = "To view captures in TensorBoard's Profile tab, install keras-gpuwatch[profile]."


class Capturing:
    def __init__(
        self, plan: Plan, adapter: Adapter, stopwatch: Stopwatch, recorder: Recorder, writer: Writer
    ) -> None:
        self._auto = plan.profile_steps == "auto"
        self._adapter, self._recorder, self._writer = adapter, recorder, writer
        self._console = adapter.console
        self._unsaved: set[str] = set()
        self._said: set[str] = set()
        self._hurried = False
        self.reading = False  # reading a capture slows the steps beside it
        self.captures = Captures(self._profiler, plan.ranges, stopwatch, self._console, self._taken)

    def tick(self, reason: str | None) -> None:
        """`reason` is why an automatic capture would be worth taking now, if it would."""
        tensorflow = self._adapter.name == "tensorflow" or self._recorder.loader.kind == "tf.data"
        if reason and self._auto and tensorflow and self._writer.saves_captures:
            self.captures.request(reason)
        if self.captures.armed:
            self.captures.poll()

    def close(self, hurried: bool) -> None:
        """Save any open capture. In a hurry, as after a crash, save it without reading it."""
        self._hurried = hurried
        self.captures.close()

    def discard_unsaved(self) -> None:
        if not self._writer.is_busy:
            for folder in self._unsaved:
                shutil.rmtree(folder, ignore_errors=True)

    def _profiler(self) -> Profiler:
        if not self._auto:
            return self._adapter.profiler()
        from keras_gpuwatch.backends.tensorflow.profiler import TensorFlowProfiler

        return TensorFlowProfiler()

    def _taken(self, capture: Capture) -> None:
        self._unsaved.add(capture.path)
        self._writer.add_job(lambda: self._read_and_save(capture))

    def _read_and_save(self, capture: Capture) -> None:
        """Runs on the writer's thread."""
        notes, slow_stage = [], None
        host_ops: tuple[OpTime, ...] = ()
        if capture.profiler == "tensorflow" and not self._hurried:
            from keras_gpuwatch.backends.tensorflow.trace import TraceTooLarge, read_trace

            if self._recorder.header.environment.settings.steps_per_execution > 1:
                notes.append(_NO_STEPS)
            self.reading = True
            with self._console.guard("Reading captures"):
                try:
                    slow_stage, host_ops = read_trace(capture.path, self._recorder.loader.stages)
                except TraceTooLarge as why:
                    notes.append(f"The capture from step {capture.first_step} is {why}.")
            self.reading = False
        path = self._writer.save_capture(capture)
        if path is not None:
            saved = replace(capture, path=path, note=" ".join(notes) or None)
            self._recorder.add_capture(saved, slow_stage, host_ops)
        if capture.profiler != "torch" and not self._auto and not _has_viewer():
            notes.append(_NO_VIEWER)
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                self._console.say(note)


def _has_viewer() -> bool:
    return any(map(importlib.util.find_spec, ("xprof", "tensorboard_plugin_profile")))
