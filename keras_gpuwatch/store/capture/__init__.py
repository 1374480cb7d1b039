"""Reads saved profiler captures. Needs no GPU and no framework."""

import collections
import gzip
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from keras_gpuwatch.record.codec import decode, dumps
from keras_gpuwatch.record.devices import OpTime
from keras_gpuwatch.record.inputs import SlowStage, Stage
from keras_gpuwatch.record.model import LayerTime, ModelParts
from keras_gpuwatch.store.capture import schema, xplane
from keras_gpuwatch.store.capture.chrome import read_chrome
from keras_gpuwatch.store.capture.layers import layer_times
from keras_gpuwatch.store.capture.profile_tab import show_true_steps
from keras_gpuwatch.store.capture.slow_stage import slow_stage
from keras_gpuwatch.store.capture.steps import find_steps, typical
from keras_gpuwatch.store.capture.trace import CaptureError, TooLarge, length

__all__ = ["CaptureError", "Reading", "TooLarge", "find_capture", "save_parts"]

MAX_FILE_MIB = 128
_PARTS_FILE = "layers.json"
_ENDINGS = (".xplane.pb", ".xplane.pb.gz", ".pt.trace.json", ".pt.trace.json.gz")
_DAMAGE = (DecodeError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError)


def find_capture(path: Path) -> Path:
    """Return `path` if it is a file, and else the newest capture under it."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise CaptureError(f"{str(path)!r} does not exist. Give a capture's folder or its file.")
    found = [one for one in path.rglob("*") if one.name.endswith(_ENDINGS) and one.is_file()]
    if not found:
        raise CaptureError(f"{str(path)!r} holds no capture (*.xplane.pb or *.pt.trace.json).")
    return max(found, key=lambda one: one.stat().st_mtime)


def save_parts(folder: Path, parts: ModelParts) -> None:
    """Store the layers' names and classes beside a capture, for whoever reads it."""
    (folder / _PARTS_FILE).write_text(dumps(parts), encoding="utf-8")


class Reading:
    """What one capture tells, or `CaptureError`. A figure that it cannot tell is None.

    Args:
        events_mib: A limit on the events, which are read in Python. Most of a file is programs.
    """

    def __init__(self, file: Path, events_mib: int = MAX_FILE_MIB) -> None:
        self._space: Any = None
        try:
            self._read(file, events_mib)
            steps = typical(self._steps)
            batches = len(steps) * self._trace.batches_per_marker
            self.layer_times: tuple[LayerTime, ...] = layer_times(steps, batches, _parts(file))
        except TooLarge:
            raise
        except (CaptureError, OSError) as error:
            raise CaptureError(f"cannot read {file}: {error}") from None
        except (*_DAMAGE, RecursionError):
            raise CaptureError(f"cannot read {file}: it is damaged, or not a capture") from None
        trace, total = self._trace, length(step.span for step in steps)
        self.has_gpu = any(op.on_gpu for op in trace.ops)
        self.steps = len(self._steps) * trace.batches_per_marker or None
        self.step_ms = total / batches if total else None
        waited = sum(length(step.waits) for step in steps)
        busy = sum(length(step.gpu_busy) for step in steps)
        self.input_wait_share = waited / total if total and trace.fetches else None
        self.gpu_busy_share = busy / total if total and self.has_gpu else None

    def figures(self) -> dict[str, Any]:
        keys = ("steps", "step_ms", "input_wait_share", "gpu_busy_share")
        return {key: getattr(self, key) for key in keys}

    def slow_stage(self, stages: Sequence[Stage]) -> SlowStage | None:
        return slow_stage(self._trace.input, stages)

    def host_ops(self) -> tuple[OpTime, ...]:
        """The model's costliest ops on the host, apart from those that only launch kernels."""
        ops = self._trace.ops
        launchers = {op.scope for op in ops if op.on_gpu}
        totals: dict[str, float] = collections.defaultdict(float)
        for op in ops if self._space is not None else ():
            if not op.on_gpu and op.type != "XLA" and op.scope not in launchers:
                totals[op.type] += op.end - op.start
        return tuple(OpTime(*item) for item in sorted(totals.items(), key=lambda i: -i[1])[:15])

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

    def _read(self, file: Path, events_mib: int) -> None:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as stream:
            data = stream.read((MAX_FILE_MIB << 20) + 1)
        _check_size(file, len(data), MAX_FILE_MIB, "it is")
        if file.name.endswith((".json", ".json.gz")):
            _check_size(file, len(data), 4 * events_mib, "its events are")
            self._trace = read_chrome(data)
        else:
            self._space = space = schema.Space.FromString(data)
            planes = [xplane.host_plane(space), *xplane.gpu_planes(space)[:1]]
            _check_size(
                file, sum(plane.ByteSize() for plane in planes), events_mib, "its events are"
            )
            self._trace = xplane.read_xplane(space)
        self._steps = find_steps(self._trace)


def _check_size(file: Path, size: int, most_mib: int, subject: str) -> None:
    if size > most_mib << 20:
        raise TooLarge(file, f"{subject} over the limit of {most_mib} MiB")


def _parts(file: Path) -> ModelParts | None:
    beside = file.with_name(_PARTS_FILE)
    return decode(ModelParts, json.loads(beside.read_bytes())) if beside.is_file() else None
