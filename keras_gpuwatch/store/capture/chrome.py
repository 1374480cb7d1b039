"""Reads torch's captures, which are Chrome traces."""

import bisect
import json
from typing import Any

from keras_gpuwatch.store.capture.trace import Op, Span, Trace, merged

_PART = "keras:"  # begins the name of a range that marks a layer, the loss or the like
_BACKWARD = "autograd::engine::evaluate_function"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def read_chrome(data: bytes) -> Trace:
    events = [event for event in json.loads(data)["traceEvents"] if event.get("ph") == "X"]
    events.sort(key=lambda event: event["ts"])
    trace, parts = Trace(), _Parts()
    for event in events:
        if event.get("cat") == "user_annotation":
            name, span = event["name"], _span(event)
            if name.startswith("ProfilerStep#"):
                trace.markers.append(span)
                trace.batches_per_marker = int(name.partition(" x")[2] or 1)
            elif name.startswith(("enumerate(DataLoader)", "IteratorGetNext")):
                trace.fetches.append(span)
            elif name.startswith(_PART):
                parts.add(span, name.removeprefix(_PART))
    forward = _Parts(parts)
    scopes: dict[int, str] = {}  # by the number that ties an op to its backward pass
    for event in (event for event in events if event.get("cat") == "cpu_op"):
        span, number = _span(event), event.get("args", {}).get("Sequence number")
        if event["name"].startswith(_BACKWARD):
            parts.add(span, f"gradient_tape/{scopes.get(number, '')}")
        elif scope := forward.at(span.start):
            scopes[number] = scope if number is not None else ""
            if event["name"] == "aten::select":  # counts a loop's turns, and takes no time
                trace.ops.append(
                    Op(span.start, span.start, span.start, f"{scope}/select", "select")
                )
    trace.ops += [Op(*span, span.start, f"{scope}/", "torch") for span, scope in parts.ranges]
    trace.ops += _kernels(events, parts)
    trace.fetches = merged(trace.fetches)
    trace.runs_ahead = True  # or at least, a step's fetch comes before its marker
    return trace


def _kernels(events: list[Any], parts: "_Parts") -> list[Op]:
    launches = {
        event["args"].get("correlation"): _span(event).start
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    ops = []
    for event in (event for event in events if event.get("cat") in _ON_GPU):
        span = _span(event)
        launched = launches.get(event["args"].get("correlation"), span.start)
        scope = parts.at(launched)
        ops.append(Op(*span, launched, scope and f"{scope}/", event["name"], on_gpu=True))
    return ops


def _span(event: Any) -> Span:
    return Span(event["ts"] / 1000, (event["ts"] + event["dur"]) / 1000)


class _Parts:
    """Named ranges of time. One that begins inside another is left out."""

    def __init__(self, other: "_Parts | None" = None) -> None:
        self.ranges: list[tuple[Span, str]] = list(other.ranges) if other else []

    def add(self, span: Span, scope: str) -> None:
        if not self.at(span.start):
            bisect.insort(self.ranges, (span, scope))

    def at(self, moment: float) -> str:
        position = bisect.bisect_right(self.ranges, moment, key=lambda item: item[0].start)
        span, scope = self.ranges[position - 1] if position else (Span(moment, moment), "")
        return scope if moment < span.end else ""
