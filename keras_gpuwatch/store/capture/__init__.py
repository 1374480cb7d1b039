"""Reads saved profiler captures. Needs no GPU and no framework."""

import collections
import gzip
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from keras_gpuwatch.record.codec import decode, dumps
from keras_gpuwatch.record.devices import OpTime
from keras_gpuwatch.record.inputs import SlowStage, Stage
from keras_gpuwatch.record.model import ModelParts
from keras_gpuwatch.store.capture import schema, xplane
from keras_gpuwatch.store.capture.chrome import read_chrome
from keras_gpuwatch.store.capture.layers import Complete, inside_steps
from keras_gpuwatch.store.capture.profile_tab import show_true_steps
from keras_gpuwatch.store.capture.slow_stage import slow_stage
from keras_gpuwatch.store.capture.steps import find_steps, typical
from keras_gpuwatch.store.capture.trace import CaptureError, TooLarge, Trace, length

__all__ = ["CaptureError", "Reading", "TooLarge", "find_capture", "save_parts"]

MAX_FILE_MIB = 128
_MOST_HOST_OPS = 15
_PARTS_FILE = "layers.json"
_ENDINGS = (".xplane.pb", ".xplane.pb.gz", ".pt.trace.json", ".pt.trace.json.gz")
_DAMAGE = (DecodeError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError)
_NO_KERNELS = (
    "The model ran on a GPU, but the capture holds none of its kernels, so GPU time and time by "
    "layer are unavailable. NVIDIA's profiling library, CUPTI, was not found or was not allowed to "
    "run: see the framework's log, and on Windows put CUDA's extras\\CUPTI\\lib64 on the PATH."
)
_NO_STEPS = (
    "The capture marks no steps, so it has no figures per step. Take one with `profile_steps`, or "
    "run each step under `tf.profiler.experimental.Trace` or `jax.profiler.StepTraceAnnotation` "
    "with a `step_num`, or call `step()` on torch's profiler."
)
_GPU_STEPS = (
    "Steps are marked only on the GPU, from their first kernel to their last. Any wait before the "
    "first is left out, so the GPU may look busier than it was."
)


def find_capture(path: Path) -> Path:
    """Return `path` if it is a file, and else the newest capture under it."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise CaptureError(f"{str(path)!r} does not exist. Give a capture's folder or its file.")
    found = [file for file in path.rglob("*") if file.name.endswith(_ENDINGS) and file.is_file()]
    if not found:
        raise CaptureError(f"{str(path)!r} holds no capture (*.xplane.pb or *.pt.trace.json).")
    return max(found, key=lambda file: file.stat().st_mtime)


def save_parts(folder: Path, parts: ModelParts) -> None:
    """Store the layers' names and classes beside a capture, for whoever reads it."""
    (folder / _PARTS_FILE).write_text(dumps(parts), encoding="utf-8")


class Reading:
    """What one capture tells, or `CaptureError`. A figure that it cannot tell is None.

    Args:
        events_mib: Of more events than this, only the first steps are read, and at least three.
        complete: Adds what the model's traced graphs know of an op.
    """

    def __init__(
        self,
        file: Path,
        events_mib: float = MAX_FILE_MIB,
        complete: Complete = lambda _, origin: origin,
    ) -> None:
        self._space: Any = None
        try:
            self._trace = trace = self._read(file, int(events_mib * 2**20))
            self._steps = find_steps(trace)
            steps = typical(self._steps)
            batches = len(steps) * trace.batches_per_marker
            # Without the kernels, the host's ops would pass for all the work.
            self._lost_kernels = trace.used_gpu and not trace.cards
            self.layer_times, self.costly_ops = inside_steps(
                [] if self._lost_kernels else steps, trace, _parts(file), complete
            )
        except TooLarge:
            raise
        except (CaptureError, OSError) as error:
            raise CaptureError(f"cannot read {file}: {error}") from None
        except (*_DAMAGE, RecursionError):
            raise CaptureError(f"cannot read {file}: it is damaged, or not a capture") from None
        total = length(step.span for step in steps)
        self.cards = trace.cards
        self.capture_ms = trace.ms
        self.has_gpu = bool(trace.cards)
        self.steps = len(self._steps) * trace.batches_per_marker or None
        self.step_ms = total / batches if total else None
        self.between_steps_ms = None
        if total:
            self.between_steps_ms = sum(step.between_ms for step in steps) / batches
        waited = sum(length(step.waits) for step in steps)
        busy = sum(length(step.gpu_busy) for step in steps)
        self.input_wait_share = waited / total if total and trace.fetches else None
        self.gpu_busy_share = busy / total if total and self.has_gpu else None

    def figures(self) -> dict[str, Any]:
        """Return the fields of a report's `Capture`."""
        return {
            "steps": self.steps,
            "step_ms": self.step_ms,
            "input_wait_share": self.input_wait_share,
            "gpu_busy_share": self.gpu_busy_share,
            "note": _NO_KERNELS if self._lost_kernels else None,
        }

    def notes(self) -> list[str]:
        """Say why figures are missing, or are not what they seem."""
        trace = self._trace
        notes = []
        if self._lost_kernels:
            notes.append(_NO_KERNELS)
        if not self._steps:
            notes.append(_NO_STEPS)
        if trace.marked_on_gpu:
            notes.append(_GPU_STEPS)
        if self._steps and len(trace.cards) > 1:
            notes.append(
                f"Kernels ran on {len(trace.cards)} cards. A step's GPU figures are those of the "
                f"busiest, GPU {trace.cards[0].index}."
            )
        if trace.is_partial:
            notes.append("The capture is large, so only its first steps were read.")
        if self._steps and not trace.fetches:
            notes.append("Input wait is unavailable, as the capture marks no fetch of a batch.")
        if self._steps and not self.layer_times and not self._lost_kernels:
            notes.append(
                "Time by layer is unavailable, as no op in the steps carries a layer's name."
            )
        return notes

    def slow_stage(self, stages: Sequence[Stage]) -> SlowStage | None:
        """Return which of these tf.data stages took most time, if one stands out."""
        return slow_stage(self._trace.input, stages)

    def host_ops(self) -> tuple[OpTime, ...]:
        """Return the model's costliest ops on the host, without those that launch kernels."""
        if self._space is None or self._lost_kernels:
            return ()
        ops = self._trace.ops
        launchers = {op.scope for op in ops if op.on_gpu}
        totals: dict[str, float] = collections.defaultdict(float)
        for op in ops:
            if not op.on_gpu and op.type != "XLA" and op.scope not in launchers:
                totals[op.type] += op.end - op.start
        costliest = sorted(totals.items(), key=lambda item: -item[1])[:_MOST_HOST_OPS]
        return tuple(OpTime(name, ms) for name, ms in costliest)

    def for_profile_tab(self, first_step: int) -> bytes | None:
        """Return a mended copy of the capture, if XProf would show its steps wrongly."""
        trace = self._trace
        is_misread = self.has_gpu or trace.runs_ahead or trace.batches_per_marker > 1
        if self._space is None or self.input_wait_share is None or not is_misread:
            return None
        steps = typical(self._steps)
        first_step += (len(self._steps) - len(steps)) * trace.batches_per_marker
        show_true_steps(self._space, steps, first_step, trace.batches_per_marker)
        return bytes(self._space.SerializeToString())

    def _read(self, file: Path, events_bytes: int) -> Trace:
        """Read the file's events, in the format that its name gives."""
        opener: Any = gzip.open if file.suffix == ".gz" else open
        with opener(file, "rb") as stream:
            if file.name.endswith((".json", ".json.gz")):
                return read_chrome(stream, 4 * events_bytes)  # text is that much longer
            data = stream.read((MAX_FILE_MIB << 20) + 1)
        if len(data) > MAX_FILE_MIB << 20:
            raise TooLarge(f"it is over the limit of {MAX_FILE_MIB} MiB")
        used_gpu = b"GpuExecutable::" in data or re.search(rb"GPU_\d+_bfc", data) is not None
        self._space = schema.Space.FromString(data)
        del data
        trace = xplane.read_xplane(self._space, events_bytes)
        trace.used_gpu = used_gpu
        return trace


def _parts(file: Path) -> ModelParts | None:
    """Return what `save_parts` stored beside a capture, if anything."""
    beside = file.with_name(_PARTS_FILE)
    if not beside.is_file():
        return None
    return decode(ModelParts, json.loads(beside.read_bytes()))
