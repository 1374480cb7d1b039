"""Finds the slow tf.data stage among a capture's events."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from keras_gpuwatch.record.inputs import SlowStage, Stage

_LEAST_BUSY_SHARE = 0.1  # of the capture, for a stage to be worth naming
_ONLY_WAITING = ("Root", "Prefetch", "Model", "MaxIntraOpParallelism", "PrivateThreadPool")
_WORKS_AHEAD = re.compile(r"Prefetch|Parallel|MapAndBatch")
_BRANCH = re.compile(r"\[(\d+)\]$")  # as in "Zip[1]::Map", the map on its second input


@dataclass
class Events:
    """Seconds inside each kind of host event."""

    stages: dict[tuple[str, ...], float] = field(default_factory=dict)
    labels: dict[tuple[str, ...], str] = field(default_factory=dict)
    input_ops: dict[str, float] = field(default_factory=dict)
    model_ops: dict[str, float] = field(default_factory=dict)
    span_s: float = 0.0


def slow_stage(events: Events, stages: Sequence[Stage]) -> SlowStage | None:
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
        feeding_share=sum(s for other, s in costs.items() if _feeds_in_turn(other, path)) / total_s,
        busy_threads=sum(events.input_ops.values()) / events.span_s,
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


def _feeds_in_turn(source: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Whether `source` lies before the stage at `path`, and works only while that one asks."""
    between = source[len(path) :]
    return bool(between) and _feeds(source, path) and not any(map(_WORKS_AHEAD.match, between))


def _family(iterator: str) -> str:
    """The kind of stage behind an iterator's name, as in ParallelMapV2 or MapAndBatch."""
    return re.sub(r"^(Parallel|Forever|Finite|Memory|File)|(V\d+|Impl|And\w+)$", "", iterator)


def _source_first(path: tuple[str, ...]) -> list[float]:
    branches = [_BRANCH.search(name) for name in path[:-1]]
    return [*(int(branch[1]) if branch else 0 for branch in branches), float("inf")]


def _users_stage(path: tuple[str, ...], events: Events, stages: Sequence[Stage]) -> Stage:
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
