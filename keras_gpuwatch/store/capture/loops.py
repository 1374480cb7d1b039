"""The cheap ops inside a TensorFlow loop. The profiler notes that they ran, but not their names."""

import bisect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.store.capture.schema import Event
from keras_gpuwatch.store.capture.trace import Op, Span

EVENT = "ExecutorState::Process"  # one op or more
TYPE = "unnamed"

_LOOP = re.compile(r"/(while|TensorArray|TensorList)")
_BACKWARD = "gradient_tape/"
_ENOUGH_RUNS = 2000  # for a thread; beyond that, neighbouring events are read as one
_LONGEST_RUN_MS = 0.2


@dataclass(slots=True)
class _Run:
    """Neighbouring events of one thread, which are read as one."""

    start: float
    end: float
    count: int
    last_event: Any


def unnamed_ops(
    threads: list[tuple[Iterator[Event], int]],
    stats: Callable[[Any], dict[str, Any]],
    named: list[Op],
    markers: list[Span],
) -> Iterator[Op]:
    """Yield an op for each run of cheap ops, under the layer whose named op is nearest in time.

    Args:
        threads: The events of each, and about how many those are.
    """
    owners = {_owner(scope) for scope in {op.scope for op in named} if _LOOP.search(scope)}
    if not owners:
        return
    # When each named op of those layers began, and its layer.
    forward: list[tuple[float, str]] = []
    backward: list[tuple[float, str]] = []
    for op in sorted(named):
        scope = op.scope.removeprefix(_BACKWARD)
        if owner := next(filter(scope.startswith, owners), None):
            of_its_pass = forward if scope == op.scope else backward
            of_its_pass.append((op.start, owner))
    if not forward:
        return
    # Some of the gradient's ops run at the very start, so go by where the forward pass ends.
    passes = []
    for marker in markers:
        forward_ends = max((when for when, _ in forward if when < marker.end), default=0.0)
        passes += [(marker.start, False), (max(forward_ends, marker.start), bool(backward))]
    for run in (run for thread in threads for run in _runs(*thread)):
        if turn := stats(run.last_event).get("iter_num"):
            _, is_backward = passes[max(bisect.bisect(passes, (run.start,)) - 1, 0)]
            if is_backward:
                scope = _BACKWARD + _nearest(backward, run.start)
            else:
                scope = _nearest(forward, run.start)
            yield Op(
                run.start, run.end, run.start, scope, TYPE, stands_for=run.count, turn=int(turn)
            )


def _nearest(starts: list[tuple[float, str]], moment: float) -> str:
    """Return the layer whose op began nearest to `moment`. `starts` is sorted."""
    position = bisect.bisect(starts, (moment,))
    neighbours = starts[max(position - 1, 0) : position + 1]
    _, owner = min((abs(when - moment), owner) for when, owner in neighbours)
    return owner


def _owner(scope: str) -> str:
    return _LOOP.split(scope.removeprefix(_BACKWARD))[0] + "/"


def _runs(events: Iterator[Event], count: int) -> list[_Run]:
    """Join a thread's events into runs, if they are many. An event may overlap the next."""
    runs: list[_Run] = []
    most = count // _ENOUGH_RUNS
    for _, start, end, raw in events:
        run = runs[-1] if runs else None
        if run and run.count < most and run.start <= start and end - run.start < _LONGEST_RUN_MS:
            run.end = max(end, run.end)
            run.count += 1
            run.last_event = raw
        else:
            runs.append(_Run(start, end, 1, raw))
    return runs
