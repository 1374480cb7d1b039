"""Reads torch's captures, which are Chrome traces."""

import bisect
import collections
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from keras_gpuwatch.record.origins import Origin, shapes_text
from keras_gpuwatch.store.capture.trace import (
    LEAST_STEPS,
    Card,
    Op,
    Span,
    TooLarge,
    Trace,
    length,
    merged,
)

_STEP, _PART = "ProfilerStep#", "keras:"  # a part is a layer, the loss or the like
_USES_GPU = "keras-gpuwatch: on a GPU"
_BACKWARD = "autograd::engine::evaluate_function"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_BEFORE_2022 = {  # the categories had other names, and annotations were operators
    "Operator": "cpu_op",
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Runtime": "cuda_runtime",
}
_AROUND_OPS = (_STEP, "enumerate(DataLoader)", "Optimizer.")
_FIRST_EVENT = re.compile(rb'"traceEvents"\s*:\s*\[')
_EVENT = re.compile(rb'\{\s*"ph"')
_START = re.compile(rb'"ts": ?([\d.]+)')
_PIECE_BYTES = 1 << 20
_MOST_MIB = 512


class _Event(NamedTuple):
    span: Span
    category: str
    name: str
    link: int | None  # ties an op to its backward pass, or a launch to its kernel
    device: int | None
    shape: str | None = None


def read_chrome(stream: IO[bytes], most_bytes: int) -> Trace:
    """Read a trace, or only its first steps where all events come to more than `most_bytes`."""
    events, until = _events(stream, most_bytes)
    trace = Trace(runs_ahead=True, is_partial=until < math.inf)
    parts = _Parts()
    for event in events:
        if event.category == "user_annotation" and event.span.start < until:
            _add_annotation(trace, event, parts)
    _add_host_ops(trace, events, parts)
    _add_kernels(trace, events, parts)
    trace.fetches = merged(trace.fetches)
    trace.ms = max(event.span.end for event in events) - events[0].span.start
    return trace


def _add_annotation(trace: Trace, event: _Event, parts: "_Parts") -> None:
    """Note a range that marks a step, a fetch or a part of the model."""
    if event.name.startswith(_STEP):
        trace.markers.append(event.span)
        trace.batches_per_marker = int(event.name.partition(" x")[2] or 1)
    elif event.name.startswith(("enumerate(DataLoader)", "IteratorGetNext")):
        trace.fetches.append(event.span)
    elif event.name.startswith(_PART):
        parts.add(event.span, event.name.removeprefix(_PART))
    elif event.name == _USES_GPU:
        trace.used_gpu = True


def _add_host_ops(trace: Trace, events: list[_Event], parts: "_Parts") -> None:
    """Add an op for each call of a part, and torch's own ops. `parts` gains the backward pass."""
    forward = _Parts(parts)
    starts: list[float] = []  # of the ops that are no part of another
    busy_until = 0.0
    scopes: dict[int | None, str] = {}  # by the link between an op and its backward pass
    for span, category, name, link, _, shape in events:
        if category != "cpu_op":
            continue
        if span.start >= busy_until:
            starts.append(span.start)
            busy_until = span.end
            if name != "backward":  # the plain clock's, which knows no op
                origin = Origin(name.removeprefix(f"{_BACKWARD}: "), shape)
                trace.torch_calls.append(Op(*span, span.start, "", "torch", origin=origin))
        if name.startswith(_BACKWARD):
            parts.add(span, f"gradient_tape/{scopes.get(link, '')}")
        elif scope := forward.at(span.start):
            scopes[link] = scope if link is not None else ""
            if name == "aten::select":  # counts a loop's turns, and takes no time
                at = span.start
                trace.ops.append(Op(at, at, at, f"{scope}/select", "select", stands_for=0))
    for span, scope in parts.ranges:
        inside = bisect.bisect_left(starts, span.end) - bisect.bisect_left(starts, span.start)
        trace.ops.append(Op(*span, span.start, f"{scope}/", "torch", stands_for=inside))
    trace.torch_calls = [
        call._replace(scope=f"{parts.at(call.start)}/") for call in trace.torch_calls
    ]


def _events(stream: IO[bytes], most_bytes: int) -> tuple[list[_Event], float]:
    """Return the events by start, and the moment after which only kernels were read."""
    events: list[_Event] = []
    step_starts: list[float] = []
    until = math.inf
    size = 0
    for piece in _pieces(stream):
        is_late = until < math.inf and all(
            float(us) >= until * 1000 for us in _START.findall(piece)
        )
        if is_late and b'"kernel"' not in piece:
            continue
        size += len(piece)
        if size > _MOST_MIB << 20:
            raise TooLarge(f"its first steps are over the limit of {_MOST_MIB} MiB")
        for values in json.JSONDecoder().raw_decode(f"[{piece.decode(errors='replace')}")[0]:
            if values.get("ph") != "X":  # only these have a duration
                continue
            event = _event(values)
            events.append(event)
            if event.category == "user_annotation" and event.name.startswith(_STEP):
                step_starts.append(event.span.start)
        if until == math.inf and size > most_bytes and len(step_starts) > LEAST_STEPS:
            until = step_starts[-1]
    return sorted(events, key=lambda event: (event.span.start, -event.span.end)), until


def _event(values: Any) -> _Event:
    """Build an event from its JSON values, with the category that today's torch would give it."""
    name = sys.intern(values["name"])
    category = sys.intern(values.get("cat", ""))
    category = _BEFORE_2022.get(category, category)
    if category == "cpu_op" and name.startswith(_AROUND_OPS):
        category = "user_annotation"
    arguments = values.get("args", {})
    link = arguments.get("Sequence number", arguments.get("correlation"))
    sizes = arguments.get("Input Dims", ())
    shape = shapes_text(size for size in sizes if all(type(n) is int for n in size))
    span = Span(values["ts"] / 1000, (values["ts"] + values["dur"]) / 1000)
    return _Event(span, category, name, link, arguments.get("device"), shape)


def _pieces(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the list of events in pieces that each close it. One step can take 50 MiB."""
    _, text = _FIRST_EVENT.split(stream.read(_PIECE_BYTES), maxsplit=1)
    while more := stream.read(_PIECE_BYTES):
        if next_event := _EVENT.search(more):
            yield text + more[: next_event.start()] + b"{}]"
            text = more[next_event.start() :]
        elif len(text := text + more) > _MOST_MIB << 18:
            raise TooLarge(f"it is over the limit of {_MOST_MIB >> 2} MiB")
    yield text


def _add_kernels(trace: Trace, events: list[_Event], parts: "_Parts") -> None:
    """Add the cards that ran kernels, and the busiest one's work with the part that launched it."""
    on_gpu = [event for event in events if event.category in _ON_GPU]
    counts = collections.Counter(event.device for event in on_gpu if event.category == "kernel")
    for device, kernels in counts.items():
        busy = merged(event.span for event in on_gpu if event.device == device)
        trace.cards.append(Card(device or 0, kernels, length(busy)))
    if not trace.cards:
        return
    trace.cards.sort(key=lambda card: -card.busy_ms)
    launches = {
        event.link: event.span.start
        for event in events
        if event.category in ("cuda_runtime", "cuda_driver")
    }
    calls = trace.torch_calls
    for span, _, name, link, device, _ in on_gpu:
        if (device or 0) != trace.cards[0].index:
            continue
        launched = launches.get(link, span.start)
        position = bisect.bisect_right(calls, launched, key=lambda call: call.start)
        is_inside = position and launched <= calls[position - 1].end
        origin = calls[position - 1].origin if is_inside else Origin(name[:60])
        scope = parts.at(launched)
        if scope:
            scope += "/"
        trace.ops.append(Op(*span, launched, scope, name, on_gpu=True, origin=origin))


class _Parts:
    """Named ranges of time. One that begins inside another is left out."""

    def __init__(self, other: "_Parts | None" = None) -> None:
        self.ranges: list[tuple[Span, str]] = list(other.ranges) if other else []

    def add(self, span: Span, scope: str) -> None:
        if not self.at(span.start):
            bisect.insort(self.ranges, (span, scope))

    def at(self, moment: float) -> str:
        """Return the name of the range that holds `moment`, or ""."""
        position = bisect.bisect_right(self.ranges, moment, key=lambda item: item[0].start)
        if not position:
            return ""
        span, scope = self.ranges[position - 1]
        return scope if moment < span.end else ""
