"""Follows a capture from the profiler to the log folder and the report."""

import importlib.util
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.keras import layers
from keras_gpuwatch.backends.keras.frozen import frozen_part
from keras_gpuwatch.backends.private import require
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.console import Console
from keras_gpuwatch.diagnosis.rules.layers import FUSED_IN_TORCH
from keras_gpuwatch.measure.captures import Captures, Profiler
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.record.model import ModelParts
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.system.background import Background
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.writer import Writer

EVENTS_MIB = 16  # about a second of reading, in Python, beside the training thread

_NO_VIEWER = "To view captures in TensorBoard's Profile tab, install keras-gpuwatch[profile]."


class Capturing:
    """Asks for the automatic captures that can show something, and reads and saves all."""

    def __init__(
        self, plan: Plan, adapter: Adapter, recorder: Recorder, writer: Writer, console: Console
    ) -> None:
        self._plan = plan
        self._auto = plan.profile_steps == "auto"
        self._adapter = adapter
        self._recorder = recorder
        self._writer = writer
        self._console = console
        self._parts: ModelParts | None = None
        self._unsaved: set[str] = set()
        self._hurried = False
        self._is_unread = False  # whether a capture has been taken and not yet read
        self._obstacle: str | None = None  # to looking inside the step unasked
        self._captures: Captures

    def captures(
        self, stopwatch: Stopwatch, supervisor: Background, wait_for_device: Callable[[], None]
    ) -> Captures:
        """Make and return what opens and closes the profiler for this run."""
        self._captures = Captures(
            self._profiler,
            self._plan.ranges,
            stopwatch,
            self._console,
            supervisor,
            self._taken,
            wait_for_device,
        )
        return self._captures

    def note_model(self, model: Any, devices: Devices) -> None:
        """Note what the model's layers suggest, and any reason not to look inside its step."""
        recorder, traits = self._recorder, devices.model
        if not self._plan.profile_steps or traits is None:
            return
        recorder.frozen = frozen = frozen_part(model)
        self._parts = layers.parts(model, frozen.layers if frozen else ())
        on_torch = self._adapter.name == "torch"
        kinds = self._parts.layers if self._parts else {}
        recorder.triggers.may_loop = layers.has_loops(model)
        recorder.triggers.may_waste = bool(
            frozen
            or (self._parts and not self._parts.stock_step)
            or (traits.own_layers or traits.own_metrics or traits.own_loss or traits.augmenting)
            or (on_torch and FUSED_IN_TORCH.keys() & kinds.values())
        )
        if on_torch and devices.placement and devices.placement.on_gpu:
            self._obstacle = (
                "On a GPU, torch's profiler slows all later steps, so we do not start it."
            )
        elif on_torch and model.jit_compile:
            self._obstacle = "Marking its layers would make torch compile the step again."

    def tick(self) -> None:
        """Ask for an automatic capture if there is a reason, and stop one that has seen enough."""
        reason = self._recorder.take_reason()
        if reason and self._auto and self._writer.saves_captures and self._would_show(reason):
            is_granted = self._captures.request(reason)
            if is_granted and reason == "layers":
                self._recorder.triggers.asked_inside = True
        self._captures.poll()

    def why_not_looked_inside(self) -> str | None:
        """Return why no automatic capture has given time by layer, if none has."""
        triggers = self._recorder.triggers
        if triggers.has_seen_inside or not self._auto:
            return None
        if self._parts is None and self._adapter.name != "tensorflow":
            return "Only a Keras model's layers are looked at automatically."
        if triggers.asked_inside:
            return "The automatic capture has given no time by layer."
        return self._obstacle or triggers.why_not_inside

    def close(self, hurried: bool) -> None:
        """Save any open capture. In a hurry, as after a crash, save it without reading it."""
        self._hurried = hurried
        self._captures.close()

    def discard_unsaved(self) -> None:
        if not self._writer.is_busy:
            for folder in self._unsaved:
                shutil.rmtree(folder, ignore_errors=True)

    def _would_show(self, reason: str) -> bool:
        """Whether a capture could show something new about that."""
        on_tensorflow = self._adapter.name == "tensorflow"
        if reason != "layers":  # on other backends, a capture of the input sees only tf.data
            return on_tensorflow or self._recorder.loader.kind == "tf.data"
        if self._obstacle or self._is_unread or self._recorder.triggers.has_seen_inside:
            return False
        return on_tensorflow or self._parts is not None

    def _profiler(self, reason: str) -> Profiler:
        """Return a profiler that can show what the capture is taken for."""
        if reason == "layers" and self._adapter.name == "torch":
            from keras_gpuwatch.backends.torch.layer_clock import LayerClock

            return LayerClock(self._adapter.model)
        require(Feature.PROFILING)
        if reason in ("requested", "layers"):
            return self._adapter.profiler()
        from keras_gpuwatch.backends.tensorflow.profiler import TensorFlowProfiler

        return TensorFlowProfiler()

    def _taken(self, capture: Capture) -> None:
        self._unsaved.add(capture.path)
        self._is_unread = True
        self._writer.add_job(lambda: self._read_and_save(capture))

    def _read_and_save(self, capture: Capture) -> None:
        """Read a capture and move it to the log folder, on the writer's thread."""
        mended = None
        if not self._hurried:
            self._captures.is_reading = True
            with self._console.guard("Reading captures"):
                capture, mended = self._read(capture)
            self._captures.is_reading = False
        self._is_unread = False
        if (saved := self._writer.save_capture(capture, mended)) is not None:
            self._recorder.add_capture(saved)
        if capture.note:
            self._console.say(capture.note)
        if capture.profiler != "torch" and not self._auto and not _has_viewer():
            self._console.say_once(_NO_VIEWER)

    def _read(self, capture: Capture) -> tuple[Capture, bytes | None]:
        """Pass on what a capture shows. Return it with its figures, and any mended file."""
        from keras_gpuwatch.store.capture import Reading, TooLarge, find_capture, save_parts

        file = find_capture(Path(capture.path))
        if self._parts is not None:
            save_parts(file.parent, self._parts)
        try:
            reading = Reading(file, EVENTS_MIB, self._adapter.op_origins())
        except TooLarge as error:
            note = (
                f"The capture from step {capture.first_step} was saved but not read: {error.why}."
            )
            return replace(capture, note=note), None
        stages = self._recorder.loader.stages
        slow_stage = reading.slow_stage(stages) if stages else None
        if capture.profiler != self._adapter.name:  # it saw the input, and nothing of the model
            self._recorder.add_insight(slow_stage)
            return capture, None
        self._recorder.add_insight(
            slow_stage, reading.host_ops(), reading.layer_times, reading.costly_ops
        )
        return replace(capture, **reading.figures()), reading.for_profile_tab(capture.first_step)


def _has_viewer() -> bool:
    return any(map(importlib.util.find_spec, ("xprof", "tensorboard_plugin_profile")))
