"""Reads the `.xplane.pb` captures of TensorFlow and JAX."""

import bisect
import collections
import math
import re
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.record.origins import Origin
from keras_gpuwatch.store.capture import gpu_planes, loops, schema
from keras_gpuwatch.store.capture.programs import Programs
from keras_gpuwatch.store.capture.trace import (
    LEAST_STEPS,
    CaptureError,
    InputEvents,
    Op,
    Span,
    Trace,
    merged,
)

MARKER = "train"
HOST_MARKER = "host step"
STEPS_LINE = "Steps, by keras-gpuwatch"

_TRAINING = (MARKER, HOST_MARKER, "train_function")  # the last is Keras 2's call of its step
_FETCH = re.compile(r"IteratorGetNext\w*(Op::DoCompute)?")
_JAX_STEP = re.compile(r"PjitFunction\(\w*(train|test|predict)_step\)")
_OP = re.compile(r"([^:\s]+):([A-Za-z_]\w*)")  # "scope:Type"
_NO_WORK = re.compile(r"Iterator|Optional|Timestamp|^_(?!Fused|Mkl)|^NoOp$|PartitionedCall$|While$")
_END = "end: "
_EXECUTOR = "ThunkExecutor::Execute"
# Most of a capture's events, and of no use here.
_PLUMBING = re.compile(
    rf"{_END}|{_EXECUTOR}|Memory(A|Dea)llocation$|Threadpool|Wait for|Executor[A-Z]|ParallelFor$|\$"
)
# What runs inside an interleave or flat_map is that stage's work, and a cache's is in "...Impl".
# The last is the relay through which we time fetches.
_NESTED = re.compile(r"(Interleave|FlatMap)\w*\[|(Memory|File)Cache$|::NonSerializable")
_REPEAT_INDEX = re.compile(r"(?<=Repeat)\[\d+\]")
_EVENT_BYTES = 64  # about; to ask for the size would write them all out again

_End = tuple[float, float]


def host_plane(space: Any) -> Any:
    plane = next((plane for plane in space.planes if plane.name == "/host:CPU"), None)
    if plane is None:
        raise CaptureError("it holds no events")
    return plane


def read_xplane(space: Any, most_bytes: int) -> Trace:
    """Read a capture, or only its first steps where all events come to more than `most_bytes`."""
    metadata = next((plane for plane in space.planes if plane.name == "/host:metadata"), None)
    programs = Programs(metadata)
    host = host_plane(space)
    cards = gpu_planes.busiest_first(space)
    gpu = cards[0][1] if cards else None  # mirrored cards do the same work, and wait for this one
    lines = [line for line in (*host.lines, *(gpu.lines if gpu else ())) if line.events]
    first, last = _extent(lines)
    share = most_bytes / max(_EVENT_BYTES * sum(len(line.events) for line in lines), 1)
    while True:
        until = first + share * (last - first) if 0 < share < 1 else math.inf
        trace = _Host(host, programs, until, gpu).read(first, last)
        trace.cards = [card for card, _ in cards]
        trace.ms = last - first
        if not trace.is_partial or not trace.markers or _keep_whole_steps(trace) >= LEAST_STEPS:
            return trace
        share *= 2


def _extent(lines: list[Any]) -> Span:
    """Return the time from the first event of these lines to the last."""
    edges = [
        line.timestamp_ns / 1e6 + ps / 1e9
        for line in lines
        for event in (line.events[0], line.events[-1])
        for ps in (event.offset_ps, event.offset_ps + event.duration_ps)
    ]
    return Span(min(edges, default=0.0), max(edges, default=0.0))


def _keep_whole_steps(trace: Trace) -> int:
    """Drop the step that the device had reached where reading stopped. Return how many are left."""
    ops = (op for op in trace.ops if op.scope and op.on_gpu == bool(trace.cards))
    reached = max(ops, default=None)
    if reached is None:
        return 0
    trace.markers = [marker for marker in trace.markers if marker.end < reached.launched]
    return len(trace.markers)


@dataclass(slots=True)
class _Calls:
    """The events of one name."""

    example: Any
    first: float  # start
    last: float  # start
    count: int = 0
    total: float = 0.0

    def over(self, span: float) -> float:
        """Return their time within `span`.

        A capture loses the calls that its ends cut, up to two of six. Go by their pace.
        """
        count: float = self.count
        if count >= 3 and self.last > self.first:
            count = min(max(span * (count - 1) / (self.last - self.first), count), count + 2)
        return self.total / self.count * count


class _Host:
    """Sorts the events of the host's plane into a `Trace`, up to the moment `until`."""

    def __init__(self, plane: Any, programs: Programs, until: float, gpu: Any | None) -> None:
        self._plane = plane
        self._programs = programs
        self._until = until
        self._gpu = gpu
        self._names = schema.names(plane.event_names)
        self._stats = schema.stats_reader(plane)
        is_jax = any(name.startswith("PjitFunction") for name in self._names.values())
        self._trace = Trace(runs_ahead=is_jax, is_partial=until < math.inf)
        self._launches: dict[int, float] = {}  # by the id that ties a kernel to its launch
        self._input: dict[str, _Calls] = {}
        self._markers: dict[str, list[Span]] = collections.defaultdict(list)  # by kind of step
        self._fetch_ops: list[Span] = []
        self._fetch_waits: list[Span] = []  # the wait itself, inside such an op
        self._jax_steps: list[Span] = []
        self._runs: dict[tuple[str, int], list[Op]] = collections.defaultdict(list)

    def read(self, first: float, last: float) -> Trace:
        trace = self._trace
        names = {key: name for key, name in self._names.items() if not _PLUMBING.match(name)}
        ops = {name: op.groups() for name in names.values() if (op := _OP.fullmatch(name))}
        work = {name: op for name, op in ops.items() if not _NO_WORK.search(op[1])}
        unnamed = {key: name for key, name in self._names.items() if name == loops.EVENT}
        threads = []
        for line in (line for line in self._plane.lines if line.name != STEPS_LINE):
            in_input = line.name.startswith("tf_data") and "get_next" not in line.name
            if not in_input:
                threads.append((schema.events(line, unnamed, self._until), len(line.events)))
            for name, start, end, raw in schema.events(line, names, self._until):
                if name.startswith("Iterator::") or (in_input and name in ops):
                    self._add_input(name, start, end, raw)
                elif name in work and not trace.runs_ahead:
                    scope, kind = work[name]
                    trace.ops.append(Op(start, end, start, scope, kind, origin=Origin(kind)))
                elif not in_input:
                    self._add(ops[name][1] if name in ops else name, Span(start, end), raw)
        trace.fetches = merged([*self._fetch_waits, *self._fetch_ops])
        trace.input = self._input_events(min(last, self._until) - first)
        self._find_steps(last)
        if self._gpu:
            launches = {} if trace.marked_on_gpu else self._launches
            trace.ops += gpu_planes.kernels(self._gpu, self._programs, launches, self._until)
        elif trace.batches_per_marker == 1 and trace.markers:  # or the step itself is in a loop
            trace.ops += list(loops.unnamed_ops(threads, self._stats, trace.ops, trace.markers))
        return trace

    def _add_input(self, name: str, start: float, end: float, raw: Any) -> None:
        calls = self._input.get(name) or self._input.setdefault(name, _Calls(raw, start, start))
        calls.first = min(calls.first, start)
        calls.last = max(calls.last, start)
        calls.count += 1
        calls.total += end - start

    def _add(self, name: str, span: Span, raw: Any) -> None:
        """Note an event that is a launch, a compiled op, a fetch or a step's marker."""
        stats = self._stats(raw)
        if "correlation_id" in stats:
            self._launches[stats["correlation_id"]] = span.start
        elif "run_id" in stats and "hlo_op" in stats and not self._gpu:
            module = str(stats.get("hlo_module"))
            name = str(stats["hlo_op"])
            program = self._programs.named(module, stats.get("program_id", 0))
            if not program.only_calls_others(name):
                op = program.named(Op(*span, span.start, "", name), name)
                self._runs[module, stats["run_id"]].append(op)
        elif fetch := _FETCH.fullmatch(name):
            spans = self._fetch_waits if fetch[1] else self._fetch_ops
            spans.append(span)
        elif name in _TRAINING or "step_num" in stats:
            kind = MARKER if name in _TRAINING else stats.get("graph_type", name)
            self._markers[kind].append(span)
            if type(batches := stats.get("batches")) is int and batches > 0:
                self._trace.batches_per_marker = batches
        elif _JAX_STEP.fullmatch(name):
            self._jax_steps.append(span)

    def _find_steps(self, last: float) -> None:
        """Set the trace's markers, and give it the compiled ops.

        Keras 3's own captures have no markers. And on a CPU, nothing ties JAX's ops to one.
        """
        trace, kinds = self._trace, self._markers
        trace.markers = _outermost(kinds.get(MARKER) or max(kinds.values(), key=len, default=[]))
        if self._runs:
            ends = _compiled_ends(self._plane, self._names, self._until)
            for ops in self._runs.values():
                ops[:] = (_until_its_end(op, ends[op.type]) for op in ops)
        if trace.runs_ahead and self._runs:
            self._tie_runs_to_markers()
        else:
            trace.ops += [op for ops in self._runs.values() for op in ops]
        if not trace.markers and self._gpu:
            trace.markers = gpu_planes.steps(self._gpu)
            trace.marked_on_gpu = bool(trace.markers)
        if trace.markers:
            return
        if trace.runs_ahead:
            trace.markers = merged(self._jax_steps)
        else:
            starts = [fetch.start for fetch in merged(self._fetch_waits or self._fetch_ops)]
            trace.markers = list(map(Span, starts, [*starts[1:], last]))

    def _tie_runs_to_markers(self) -> None:
        """Give each run of JAX's main program to the step that started it, by their order."""
        trace = self._trace
        costs: dict[str, float] = collections.defaultdict(float)
        for (module, _), ops in self._runs.items():
            costs[module] += sum(op.end - op.start for op in ops)
        main = max(costs, key=costs.__getitem__)
        runs = sorted(sorted(ops) for (module, _), ops in self._runs.items() if module == main)
        # Where reading stopped early, the host may be steps ahead of the runs.
        started = len(merged(self._jax_steps)) if trace.is_partial else len(runs)
        each = started / len(trace.markers) if trace.markers else 0
        if trace.is_partial:
            each = math.ceil(each)
        if each not in (1, trace.batches_per_marker) or len(runs) > each * len(trace.markers):
            trace.markers = [Span(ops[0].start, max(op.end for op in ops)) for ops in runs]
            each = 1
        for position, ops in enumerate(runs):
            launched = trace.markers[int(position // each)].start
            trace.ops += [Op(op.start, op.end, launched, *op[3:]) for op in ops]

    def _input_events(self, span: float) -> InputEvents:
        """Add up tf.data's events by stage and by op."""
        events = InputEvents(span=span)
        for name, calls in self._input.items():
            if op := _OP.fullmatch(name):
                if not _NO_WORK.search(op[2]):
                    events.ops[op[2]] = events.ops.get(op[2], 0.0) + calls.over(span)
            elif not _NESTED.search(name):
                path = tuple(_REPEAT_INDEX.sub("", name).split("::")[1:])
                events.stages[path] = events.stages.get(path, 0.0) + calls.over(span)
                events.calls[path] = events.calls.get(path, 0) + calls.count
                label = self._stats(calls.example).get("name", "")
                events.labels[path] = str(label)
        return events


def _outermost(markers: list[Span]) -> list[Span]:
    """Drop the markers that lie inside another. Keras 2 marks steps too, around ours."""
    kept: list[Span] = []
    for marker in sorted(markers):
        if not kept or marker.start >= kept[-1].end:
            kept.append(marker)
    return kept


def _compiled_ends(plane: Any, names: dict[int, str], until: float) -> dict[str, list[_End]]:
    """Return the ends of the compiled ops.

    By op: when its end was marked, and when its work had really ended.

    The thread that finishes an op first runs the ops that waited for it, and marks the end after
    all of those.
    """
    ends: dict[str, list[_End]] = collections.defaultdict(list)
    for line in plane.lines:
        running: list[Span] = []
        for name, start, end, _ in schema.events(line, names, until):
            finished = end
            while running and running[-1].end <= start:
                finished = running.pop().start
            if name == _EXECUTOR:
                running.append(Span(start, end))
            elif name.startswith(_END):
                ends[name.removeprefix(_END)].append((end, finished))
    for marks in ends.values():
        marks.sort()
    return ends


def _until_its_end(op: Op, ends: list[_End]) -> Op:
    """Extend an op to its marked end.

    A compiled op's event may only start its work on the thread pool.
    """
    position = bisect.bisect_left(ends, (op.start,))
    end = max(op.end, ends[position][1]) if position < len(ends) else op.end
    return op._replace(end=end, type="XLA")
