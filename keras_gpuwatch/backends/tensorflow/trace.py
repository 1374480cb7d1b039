"""Reads a TensorFlow capture: which tf.data stage is slow, and which ops ran on the host."""

import collections
import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_gpuwatch.record.devices import OpTime
from keras_gpuwatch.record.inputs import SlowStage, Stage

MAX_TRACE_BYTES = 16 * 2**20  # about a second of reading, in Python, beside the training thread
MAX_FILE_BYTES = 128 * 2**20  # with the XLA programs and device events, which are not read

_LEAST_BUSY_SHARE = 0.1  # of the capture, for a stage to be worth naming
_ONLY_WAITING = ("Root", "Prefetch", "Model", "MaxIntraOpParallelism", "PrivateThreadPool")
# What runs inside an interleave or flat_map is that stage's work, and a cache's is in "...Impl".
_NESTED = re.compile(r"(Interleave|FlatMap)\w*\[|(Memory|File)Cache$")
_WORKS_AHEAD = re.compile(r"Prefetch|Parallel|MapAndBatch")
_REPEAT_INDEX = re.compile(r"(?<=Repeat)\[\d+\]")
_BRANCH = re.compile(r"\[(\d+)\]$")  # as in "Zip[1]::Map", the map on its second input
_OP_EVENT = re.compile(r"[^:\s]+:([A-Za-z_]\w*)")  # "node/name:OpType"
_NOT_THE_MODEL = re.compile(r"Iterator|Optional|Timestamp|^_(Arg|Retval|Send|Recv)|^NoOp$")


@dataclass
class _Events:
    """Seconds inside each kind of host event."""

    stages: dict[tuple[str, ...], float] = field(default_factory=dict)
    labels: dict[tuple[str, ...], str] = field(default_factory=dict)
    input_ops: dict[str, float] = field(default_factory=dict)
    model_ops: dict[str, float] = field(default_factory=dict)
    span_s: float = 0.0


class TraceTooLarge(Exception):
    pass


def read_trace(folder: str, stages: Sequence[Stage]) -> tuple[SlowStage | None, tuple[OpTime, ...]]:
    """Return the slow stage among the user's `stages`, and the model's costliest host ops."""
    events = _Events()
    for path in Path(folder).rglob("*.xplane.pb"):
        _check_size(path.stat().st_size, MAX_FILE_BYTES)
        # Its planes are field 1, as a BytesList's values are. That splits it with none parsed.
        for plane in tf.train.BytesList.FromString(path.read_bytes()).value:
            if b"/host:CPU" in plane[:32]:  # a plane begins with its id and name
                _check_size(len(plane), MAX_TRACE_BYTES)
                _add_plane(_xplane().FromString(plane), events)
    costliest = sorted(events.model_ops.items(), key=lambda item: -item[1])[:15]
    slow_stage = _slow_stage(events, stages) if stages else None
    return slow_stage, tuple(OpTime(op, 1000 * s) for op, s in costliest)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise TraceTooLarge(f"over {most // 2**20} MiB, so it was saved but not read")


def _xplane() -> Any:
    try:
        return importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XPlane
    except ImportError:
        return importlib.import_module("tensorflow.core.profiler.protobuf.xplane_pb2").XPlane


def _add_plane(plane: Any, events: _Events) -> None:
    first_ps, last_ps = float("inf"), 0
    for line in plane.lines:
        picoseconds: dict[int, int] = collections.Counter()
        example = {}
        for event in line.events:
            picoseconds[event.metadata_id] += event.duration_ps
            example[event.metadata_id] = event
        if example:
            origin_ps = 1000 * line.timestamp_ns
            first_ps = min(first_ps, origin_ps + line.events[0].offset_ps)
            last_ps = max(
                last_ps, *(origin_ps + e.offset_ps + e.duration_ps for e in example.values())
            )
        ops = events.input_ops if line.name.startswith("tf_data") else events.model_ops
        for key, total_ps in picoseconds.items():
            name, seconds = plane.event_metadata[key].name, total_ps / 1e12
            if name.startswith("Iterator::"):
                if not _NESTED.search(name):
                    path = tuple(_REPEAT_INDEX.sub("", name).split("::")[1:])
                    events.stages[path] = events.stages.get(path, 0.0) + seconds
                    events.labels[path] = _label(plane, example[key])
            elif (op := _OP_EVENT.fullmatch(name)) and not _NOT_THE_MODEL.search(op[1]):
                ops[op[1]] = ops.get(op[1], 0.0) + seconds
    events.span_s = max(events.span_s, (last_ps - first_ps) / 1e12)


def _label(plane: Any, event: Any) -> str:
    for stat in event.stats:
        if plane.stat_metadata[stat.metadata_id].name == "name":
            return str(stat.str_value or plane.stat_metadata[stat.ref_value].name)
    return ""


def _slow_stage(events: _Events, stages: Sequence[Stage]) -> SlowStage | None:
    """A stage costs the time its consumer spent in it, less the time it spent in its inputs.

    The inputs count on whichever thread they ran. That is what clears a parallel stage that only
    waits for a slow one upstream.
    """
    costs = dict(events.stages)
    for path, seconds in events.stages.items():
        consumer = (*path[:-2], *(_BRANCH.sub("", name) for name in path[-2:-1]))
        if consumer in costs:
            costs[consumer] -= seconds
    costs = {path: s for path, s in costs.items() if s > 0 and path[-1] not in _ONLY_WAITING}
    if not costs:
        return None
    path = max(costs, key=lambda path: costs[path])
    if costs[path] < _LEAST_BUSY_SHARE * events.span_s:
        return None
    stage = _users_stage(path, events, stages)
    others_ops = {op for other in stages for op in other.ops} - set(stage.ops)
    ops = {op: seconds for op, seconds in events.input_ops.items() if op not in others_ops}
    parallel = "Parallel" in path[-1] or path[-1] == "MapAndBatch"
    op = max(ops, key=lambda op: ops[op], default=None)
    if op is not None and ops[op] < costs[path] / 10:
        op = None
    total_s = sum(costs.values())
    return SlowStage(
        stage=stage,
        share=costs[path] / total_s,
        op=op,
        concurrency=max(sum(ops.values()) / events.span_s, 1.0) if parallel else 1.0,
        later_share=sum(s for other, s in costs.items() if not _feeds(other, path)) / total_s,
        stages_at_once=total_s / _longest_leg_s(costs),
    )


def _longest_leg_s(costs: dict[tuple[str, ...], float]) -> float:
    """The cost of the slowest run of stages that work in turn, which sets the pipeline's pace.

    A stage that works ahead ends such a run, unless it has a cost: that already leaves out its
    inputs' time.
    """
    legs: dict[tuple[str, ...], float] = collections.defaultdict(float)
    for path, seconds in costs.items():
        consumers = (path[:length] for length in range(len(path) - 1, 0, -1))
        ends = (c for c in consumers if _WORKS_AHEAD.match(c[-1]) and c not in costs)
        legs[next(ends, ())] += seconds
    return max(legs.values())


def _feeds(source: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Whether `source` is the stage at `path`, or lies before it."""
    if len(source) < len(path):
        return False
    return (*source[: len(path) - 1], _BRANCH.sub("", source[len(path) - 1])) == path


def _family(iterator: str) -> str:
    """The kind of stage behind an iterator's name, as in ParallelMapV2 or MapAndBatch."""
    return re.sub(r"^(Parallel|Forever|Finite|Memory|File)|(V\d+|Impl|And\w+)$", "", iterator)


def _source_first(path: tuple[str, ...]) -> list[float]:
    branches = [_BRANCH.search(name) for name in path[:-1]]
    return [*(int(branch[1]) if branch else 0 for branch in branches), float("inf")]


def _users_stage(path: tuple[str, ...], events: _Events, stages: Sequence[Stage]) -> Stage:
    """Undo tf.data's rewrites: go by `name=`, else by position, else by the costliest op."""
    family = _family(path[-1])
    kinds = (family, "Generator") if family == "FlatMap" else (family,)
    candidates = [stage for stage in stages if stage.kind in kinds]
    label = events.labels[path]
    names = re.split(r"[(),]", label)
    if family == "Map" and label.count("fused(") <= (path[-1] == "MapAndBatch"):
        named = [stage for stage in candidates if stage.name in names]
        traced = [other for other in events.stages if _family(other[-1]) == family]
        if named:
            return named[0]
        if len(traced) == len(candidates):
            return candidates[sorted(traced, key=_source_first).index(path)]
    return max(
        candidates,
        key=lambda stage: (
            sum(events.input_ops.get(op, 0.0) for op in stage.ops),
            stage.name in names,
        ),
        default=Stage(family),
    )
