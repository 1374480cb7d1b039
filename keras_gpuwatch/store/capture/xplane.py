"""Reads the `.xplane.pb` captures of TensorFlow and JAX."""

import bisect
import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_gpuwatch.store.capture import schema
from keras_gpuwatch.store.capture.programs import Programs
from keras_gpuwatch.store.capture.trace import CaptureError, InputEvents, Op, Span, Trace, merged

GPU_PLANE, SHOWN_GPU_PLANE = "/device:GPU:", "/device:CUSTOM:GPU:"
MARKER, HOST_MARKER = "train", "host step"
STEPS_LINE = "Steps, by keras-gpuwatch"

_FETCH = re.compile(r"IteratorGetNext\w*(Op::DoCompute)?")
_JAX_STEP = re.compile(r"PjitFunction\(\w*(train|test|predict)_step\)")
_OP = re.compile(r"([^:\s]+):([A-Za-z_]\w*)")  # "scope:Type"
_NO_WORK = re.compile(r"Iterator|Optional|Timestamp|^_(?!Fused|Mkl)|^NoOp$|PartitionedCall$|While$")
# What runs inside an interleave or flat_map is that stage's work, and a cache's is in "...Impl".
# The last is the relay through which we time fetches.
_NESTED = re.compile(r"(Interleave|FlatMap)\w*\[|(Memory|File)Cache$|::NonSerializable")
_REPEAT_INDEX = re.compile(r"(?<=Repeat)\[\d+\]")


class _Event(NamedTuple):
    name: str
    start: float
    end: float
    raw: Any


def host_plane(space: Any) -> Any:
    plane = next((plane for plane in space.planes if plane.name == "/host:CPU"), None)
    if plane is None:
        raise CaptureError("it holds no events")
    return plane


def gpu_planes(space: Any) -> list[Any]:
    return [one for one in space.planes if one.name.startswith((GPU_PLANE, SHOWN_GPU_PLANE))]


def read_xplane(space: Any) -> Trace:
    metadata = next((plane for plane in space.planes if plane.name == "/host:metadata"), None)
    programs, gpus = Programs(metadata), gpu_planes(space)
    host = _Host(host_plane(space), programs, has_gpu=bool(gpus))
    trace = host.trace
    for plane in gpus[:1]:  # mirrored cards do the same work
        trace.ops += _kernels(plane, programs, host.launches)
    return trace


def _events(line: Any, names: dict[int, str]) -> Iterator[_Event]:
    origin = line.timestamp_ns / 1e6
    for event in line.events:
        start = origin + event.offset_ps / 1e9
        yield _Event(names.get(event.name_id, ""), start, start + event.duration_ps / 1e9, event)


@dataclass(slots=True)
class _Calls:
    """The events of one name."""

    example: Any
    first: float  # start
    last: float  # start
    count: int = 0
    total: float = 0.0

    def over(self, span: float) -> float:
        """A capture loses the calls that its ends cut, up to two of six. Go by their pace."""
        count: float = self.count
        if count >= 3 and self.last > self.first:
            count = min(max(span * (count - 1) / (self.last - self.first), count), count + 2)
        return self.total / self.count * count


class _Host:
    def __init__(self, plane: Any, programs: Programs, has_gpu: bool) -> None:
        self.trace = trace = Trace()
        self.launches: dict[int, float] = {}  # by the id that ties a kernel to its launch
        self._programs, self._has_gpu = programs, has_gpu
        self._stat_names = schema.names(plane.stat_names)
        self._input: dict[str, _Calls] = {}
        self._jax_steps: list[Span] = []
        self._runs: dict[tuple[str, int], list[Op]] = collections.defaultdict(list)
        names = schema.names(plane.event_names)
        self._ends: dict[str, list[float]] = collections.defaultdict(list)
        self._is_tensorflow = not any(name.startswith("PjitFunction") for name in names.values())
        first, last = float("inf"), float("-inf")
        for line in plane.lines:
            if line.name != STEPS_LINE:
                in_input = line.name.startswith("tf_data") and "get_next" not in line.name
                for event in _events(line, names):
                    first, last = min(first, event.start), max(last, event.end)
                    self._add(event, in_input)
        trace.fetches = merged(trace.fetches)
        trace.runs_ahead = not self._is_tensorflow
        trace.input = self._input_events(max(last - first, 0.0))
        self._find_steps(last)

    def _add(self, event: _Event, in_input: bool) -> None:
        name, start, end, raw = event
        op = _OP.fullmatch(name)
        if name.startswith("Iterator::") or (in_input and op):
            calls = self._input.setdefault(name, _Calls(raw, start, start))
            calls.first, calls.last = min(calls.first, start), max(calls.last, start)
            calls.count, calls.total = calls.count + 1, calls.total + end - start
        elif in_input or name.startswith(("Memory", "Threadpool", "Wait for")):
            pass
        elif name.startswith("end: "):
            self._ends[name.removeprefix("end: ")].append(end)
        elif name in (MARKER, HOST_MARKER):
            self.trace.markers.append(Span(start, end))
            batches = schema.stats(raw, self._stat_names).get("batches")
            if type(batches) is int and batches > 0:
                self.trace.batches_per_marker = batches
        elif _FETCH.fullmatch(op[2] if op else name):
            self.trace.fetches.append(Span(start, end))
        elif op:
            if self._is_tensorflow and not _NO_WORK.search(op[2]):
                self.trace.ops.append(Op(start, end, start, op[1], op[2]))
        elif _JAX_STEP.fullmatch(name):
            self._jax_steps.append(Span(start, end))
        elif raw.stats:
            self._add_compiled(event, schema.stats(raw, self._stat_names))

    def _add_compiled(self, event: _Event, stats: dict[str, Any]) -> None:
        if "correlation_id" in stats:
            self.launches[stats["correlation_id"]] = event.start
        elif "run_id" in stats and "hlo_op" in stats and not self._has_gpu:
            module, name = str(stats.get("hlo_module")), str(stats["hlo_op"])
            program = self._programs.named(module, stats.get("program_id", 0))
            if not program.only_calls_others(name):
                op = Op(event.start, event.end, event.start, program.scope(name), name)
                self._runs[module, stats["run_id"]].append(op)

    def _find_steps(self, last: float) -> None:
        """Keras's own captures have no markers. And on a CPU, nothing ties JAX's ops to one."""
        trace = self.trace
        trace.markers = _outermost(trace.markers)
        for ends in self._ends.values():
            ends.sort()
        for ops in self._runs.values():
            ops[:] = map(self._until_its_end, ops)
        if self._is_tensorflow:
            trace.ops += [op for ops in self._runs.values() for op in ops]
            if not trace.markers and trace.fetches:
                starts = [fetch.start for fetch in trace.fetches]
                trace.markers = list(map(Span, starts, [*starts[1:], last]))
        elif self._runs:
            self._tie_runs_to_markers()
        else:
            trace.markers = trace.markers or merged(self._jax_steps)

    def _until_its_end(self, op: Op) -> Op:
        """A compiled op's event only starts its work on the thread pool. Another marks the end."""
        ends = self._ends[op.type]
        position = bisect.bisect_left(ends, op.start)
        return op._replace(end=max([op.end, *ends[position : position + 1]]), type="XLA")

    def _tie_runs_to_markers(self) -> None:
        trace = self.trace
        costs: dict[str, float] = collections.defaultdict(float)
        for (module, _), ops in self._runs.items():
            costs[module] += sum(op.end - op.start for op in ops)
        main = max(costs, key=costs.__getitem__)
        runs = sorted(sorted(ops) for (module, _), ops in self._runs.items() if module == main)
        each = len(runs) / len(trace.markers) if trace.markers else 0
        if each not in (1, trace.batches_per_marker):
            trace.markers = [Span(ops[0].start, max(op.end for op in ops)) for ops in runs]
            each = 1
        for position, ops in enumerate(runs):
            launched = trace.markers[int(position // each)].start
            trace.ops += [op._replace(launched=launched) for op in ops]

    def _input_events(self, span: float) -> InputEvents:
        events = InputEvents(span=span)
        for name, calls in self._input.items():
            if op := _OP.fullmatch(name):
                if not _NO_WORK.search(op[2]):
                    events.ops[op[2]] = events.ops.get(op[2], 0.0) + calls.over(span)
            elif not _NESTED.search(name):
                path = tuple(_REPEAT_INDEX.sub("", name).split("::")[1:])
                events.stages[path] = events.stages.get(path, 0.0) + calls.over(span)
                events.calls[path] = events.calls.get(path, 0) + calls.count
                label = schema.stats(calls.example, self._stat_names).get("name", "")
                events.labels[path] = str(label)
        return events


def _outermost(markers: list[Span]) -> list[Span]:
    """Keras 2 marks steps too, around ours."""
    kept: list[Span] = []
    for marker in sorted(markers):
        if not kept or marker.start >= kept[-1].end:
            kept.append(marker)
    return kept


def _kernels(plane: Any, programs: Programs, launches: dict[int, float]) -> list[Op]:
    names, stat_names = schema.names(plane.event_names), schema.names(plane.stat_names)
    ops = []
    graphs: dict[tuple[Any, Any], list[Op]] = collections.defaultdict(list)
    for line in plane.lines:
        for name, start, end, raw in _events(line, names):
            stats = schema.stats(raw, stat_names)
            launch, instruction = stats.get("correlation_id", 0), str(stats.get("hlo_op", ""))
            program = programs.named(str(stats.get("hlo_module")), stats.get("program_id", 0))
            framework_op = _OP.fullmatch(str(stats.get("tf_op", "")))
            scope = framework_op[1] if framework_op and not instruction else ""
            scope = scope or program.scope(instruction)
            op = Op(start, end, launches.get(launch, start), scope, name, on_gpu=True)
            if instruction.startswith("command_buffer"):
                graphs[program, launch].append(op)
            else:
                ops.append(op)
    for (program, _), kernels in graphs.items():
        kernels.sort()
        scopes = program.scopes_in_graph(tuple(op.type for op in kernels))
        ops += [op._replace(scope=scope) for op, scope in zip(kernels, scopes, strict=True)]
    return ops
