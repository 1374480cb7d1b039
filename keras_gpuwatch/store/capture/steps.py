"""Finds a capture's steps, and the time in them that went on waiting for input."""

import bisect
import itertools
import statistics
from typing import NamedTuple

from keras_gpuwatch.store.capture.trace import Op, Span, Trace, length, merged

_DISTURBED = 1.5  # times the usual step
_BREAK_MS = 20.0  # a longer gap lies between epochs, unless most steps or gaps are as long


class CapturedStep(NamedTuple):
    span: Span
    ops: list[Op]
    waits: list[Span]
    gpu_busy: list[Span]
    between_ms: float  # before its marker, and no fetch: callbacks, and the loop itself


def find_steps(trace: Trace) -> list[CapturedStep]:
    """Divide the trace into steps.

    A step runs from the end of the one before until both the host and its ops have finished.
    """
    markers = trace.markers
    starts = [marker.start for marker in trace.markers]
    ops: list[list[Op]] = [[] for _ in markers]
    for op in trace.ops:
        position = bisect.bisect_right(starts, op.launched) - 1
        if position >= 0 and op.launched < markers[position].end:
            ops[position].append(op)
    on_gpu = merged((op.start, op.end) for op in trace.ops if op.on_gpu)
    waits = _without(trace.fetches, on_gpu or merged((op.start, op.end) for op in trace.ops))
    usual = statistics.median(end - start for start, end in markers) if markers else 0.0
    gaps = [0.0, *(after.start - before.end for before, after in itertools.pairwise(markers))]
    longest_gap = max(usual, _BREAK_MS, 3 * statistics.median_low(gaps))
    steps: list[CapturedStep] = []
    for marker, own in zip(markers, ops, strict=True):
        start = steps[-1].span.end if steps else marker.start
        fetching = sum(end - begin for begin, end in _within(waits, Span(start, marker.start)))
        between = max(marker.start - start - fetching, 0.0)
        if between > longest_gap:
            start = marker.start
            between = 0.0
        span = Span(start, max(start, marker.end, *(op.end for op in own)))
        steps.append(CapturedStep(span, own, _within(waits, span), _within(on_gpu, span), between))
    return steps


def typical(steps: list[CapturedStep]) -> list[CapturedStep]:
    """Leave out the first step, for which the input got ahead while the profiler started."""
    return steps[1:] or steps


def compute_ms(step: CapturedStep) -> float:
    return length([step.span]) - length(step.waits) - step.between_ms


def undisturbed(steps: list[CapturedStep]) -> list[CapturedStep]:
    """Leave out steps that took far longer than the usual one: any pause falls in some op."""
    usual_ms = statistics.median_low(map(compute_ms, steps)) if steps else 0.0
    return [step for step in steps if compute_ms(step) <= _DISTURBED * usual_ms] or steps


def _within(spans: list[Span], window: Span) -> list[Span]:
    """Return the parts of sorted `spans` that lie inside `window`."""
    first = bisect.bisect_right(spans, window.start, key=lambda span: span.end)
    last = bisect.bisect_left(spans, window.end, key=lambda span: span.start)
    cut = (Span(max(a, window.start), min(b, window.end)) for a, b in spans[first:last])
    return [span for span in cut if span.start < span.end]


def _without(spans: list[Span], busy: list[Span]) -> list[Span]:
    """Return the parts of `spans` that lie outside all of `busy`."""
    left = []
    for span in spans:
        edges = [span.start, *(edge for taken in _within(busy, span) for edge in taken), span.end]
        left += [Span(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    return left
