"""Reads a TensorFlow capture: which tf.data stage is slow, and which ops ran on the host."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.tensorflow.slow_stage import Events, slow_stage
from keras_gpuwatch.record.devices import OpTime
from keras_gpuwatch.record.inputs import SlowStage, Stage

MAX_TRACE_BYTES = 16 * 2**20  # about a second of reading, in Python, beside the training thread
MAX_FILE_BYTES = 128 * 2**20  # with the XLA programs and device events, which are not read

_CALLS_FOR_A_PACE = 3
# What runs inside an interleave or flat_map is that stage's work, and a cache's is in "...Impl".
_NESTED = re.compile(r"(Interleave|FlatMap)\w*\[|(Memory|File)Cache$")
_REPEAT_INDEX = re.compile(r"(?<=Repeat)\[\d+\]")
_OP_EVENT = re.compile(r"[^:\s]+:([A-Za-z_]\w*)")  # "node/name:OpType"
_NOT_THE_MODEL = re.compile(r"Iterator|Optional|Timestamp|^_(Arg|Retval|Send|Recv)|^NoOp$")


@dataclass(slots=True)
class _Calls:
    """The events of one name, in picoseconds."""

    example: Any
    first: int  # start
    last: int  # start
    count: int = 0
    total: int = 0

    def seconds(self, span: int) -> float:
        """A capture loses the calls that its ends cut, up to two of six. Go by their pace."""
        count: float = self.count
        if count >= _CALLS_FOR_A_PACE and self.last > self.first:
            count = min(max(span * (count - 1) / (self.last - self.first), count), count + 2)
        return self.total / self.count * count / 1e12


class TraceTooLarge(Exception):
    pass


def read_trace(folder: str, stages: Sequence[Stage]) -> tuple[SlowStage | None, tuple[OpTime, ...]]:
    """Return the slow stage among the user's `stages`, and the model's costliest host ops."""
    events = Events()
    for path in Path(folder).rglob("*.xplane.pb"):
        _check_size(path.stat().st_size, MAX_FILE_BYTES)
        # Its planes are field 1, as a BytesList's values are. That splits it with none parsed.
        for plane in tf.train.BytesList.FromString(path.read_bytes()).value:
            if b"/host:CPU" in plane[:32]:  # a plane begins with its id and name
                _check_size(len(plane), MAX_TRACE_BYTES)
                _add_plane(_xplane().FromString(plane), events)
    costliest = sorted(events.model_ops.items(), key=lambda item: -item[1])[:15]
    slow = slow_stage(events, stages) if stages else None
    return slow, tuple(OpTime(op, 1000 * s) for op, s in costliest)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise TraceTooLarge(f"over {most // 2**20} MiB, so it was saved but not read")


def _xplane() -> Any:
    try:
        return importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XPlane
    except ImportError:
        return importlib.import_module("tensorflow.core.profiler.protobuf.xplane_pb2").XPlane


def _add_plane(plane: Any, events: Events) -> None:
    in_input: dict[int, _Calls] = {}
    elsewhere: dict[int, _Calls] = {}
    for line in plane.lines:
        _add_line(line, in_input if line.name.startswith("tf_data") else elsewhere)
    every = [*in_input.values(), *elsewhere.values()]
    ended = max((calls.last + calls.total // calls.count for calls in every), default=0)
    span = ended - min((calls.first for calls in every), default=0)
    events.span_s = max(events.span_s, span / 1e12)
    for seen, ops in ((in_input, events.input_ops), (elsewhere, events.model_ops)):
        for key, calls in seen.items():
            name = plane.event_metadata[key].name
            if name.startswith("Iterator::"):
                if not _NESTED.search(name):
                    path = tuple(_REPEAT_INDEX.sub("", name).split("::")[1:])
                    events.stages[path] = events.stages.get(path, 0.0) + calls.seconds(span)
                    events.labels[path] = _label(plane, calls.example)
            elif (op := _OP_EVENT.fullmatch(name)) and not _NOT_THE_MODEL.search(op[1]):
                seconds = calls.seconds(span) if seen is in_input else calls.total / 1e12
                ops[op[1]] = ops.get(op[1], 0.0) + seconds


def _add_line(line: Any, seen: dict[int, _Calls]) -> None:
    origin = 1000 * line.timestamp_ns
    for event in line.events:
        start = origin + event.offset_ps
        calls = seen.get(event.metadata_id)
        if calls is None:
            calls = seen[event.metadata_id] = _Calls(event, start, start)
        elif start > calls.last:
            calls.last = start
        elif start < calls.first:
            calls.first = start
        calls.count += 1
        calls.total += event.duration_ps


def _label(plane: Any, event: Any) -> str:
    for stat in event.stats:
        if plane.stat_metadata[stat.metadata_id].name == "name":
            return str(stat.str_value or plane.stat_metadata[stat.ref_value].name)
    return ""
