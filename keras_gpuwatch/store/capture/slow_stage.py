"""Finds the slow tf.data stage among a capture's events."""

import re
from collections.abc import Sequence

from keras_gpuwatch.record.inputs import SlowStage, Stage
from keras_gpuwatch.store.capture.trace import InputEvents

_Path = tuple[str, ...]

_LEAST_BUSY_SHARE = 0.1  # of the capture, for a stage to be worth naming
_ONLY_WAITING = ("Root", "Prefetch", "Model", "MaxIntraOpParallelism", "PrivateThreadPool")
_BRANCH = re.compile(r"\[(\d+)\]$")  # as in "Zip[1]::Map", the map on its second input


def slow_stage(events: InputEvents, stages: Sequence[Stage]) -> SlowStage | None:
    """Return the stage that costs most, if it is busy for enough of the capture.

    A stage costs the time its consumer spent in it, less the time it spent in its inputs.

    The inputs count on whichever thread they ran. That is what clears a parallel stage that only
    waits for a slow one upstream.
    """
    costs = dict(events.stages)
    for path, ms in events.stages.items():
        if (consumer := _consumer(path)) in costs:
            costs[consumer] -= ms
    # A stage that the user did not write, as a strategy's or ours, only waits for theirs.
    costs = {
        path: ms
        for path, ms in costs.items()
        if ms > 0 and path[-1] not in _ONLY_WAITING and _candidates(path, stages)
    }
    if not costs or max(costs.values()) < _LEAST_BUSY_SHARE * events.span:
        return None
    path = max(costs, key=costs.__getitem__)
    stage = _users_stage(path, events, stages)
    others_ops = {op for other in stages for op in other.ops} - set(stage.ops)
    ops = {op: ms for op, ms in events.ops.items() if op not in others_ops}
    op = max(ops, key=ops.__getitem__, default=None)
    return SlowStage(
        stage=stage,
        share=costs[path] / sum(costs.values()),
        op=op if op is not None and ops[op] >= costs[path] / 10 else None,
        kept_share=_kept_share(path, events),
    )


def _consumer(path: _Path) -> _Path:
    """Return the path of the stage that reads from this one."""
    return (*path[:-2], *(_BRANCH.sub("", name) for name in path[-2:-1]))


def _kept_share(path: _Path, events: InputEvents) -> float | None:
    """Return the share of its elements that a later `filter` lets through."""
    for end in range(len(path) - 1, 0, -1):
        given = events.calls.get(path[: end + 1])
        kept = events.calls.get(path[:end])
        if "Filter" in path[end - 1] and given and kept:
            return min(kept / given, 1.0)
    return None


def _family(iterator: str) -> str:
    """Return the kind of stage behind an iterator's name, as in ParallelMapV2 or MapAndBatch."""
    return re.sub(r"^(Parallel|Forever|Finite|Memory|File)|(V\d+|Impl|And\w+)$", "", iterator)


def _candidates(path: _Path, stages: Sequence[Stage]) -> list[Stage]:
    """Return those of the user's stages that an iterator may stand for."""
    family = _family(path[-1])
    if family == "Generator" and not any("FlatMap" in name for name in path):
        return []
    kinds = (family, "Generator") if family == "FlatMap" else (family,)
    return [stage for stage in stages if _family(stage.kind) in kinds]


def _source_first(path: _Path) -> list[float]:
    """Return a key that sorts paths as `Loader.stages` are, from the source onwards."""
    branches = [_BRANCH.search(name) for name in path[:-1]]
    return [*(int(branch[1]) if branch else 0 for branch in branches), float("inf")]


def _users_stage(path: _Path, events: InputEvents, stages: Sequence[Stage]) -> Stage:
    """Return the user's stage behind an iterator.

    Undo tf.data's rewrites: go by `name=`, else by position, else by the costliest op.
    """
    family = _family(path[-1])
    candidates = _candidates(path, stages)
    label = events.labels[path]
    names = re.split(r"[(),]", label)
    fusions_with_batch = 1 if path[-1] == "MapAndBatch" else 0
    is_single_map = family == "Map" and label.count("fused(") <= fusions_with_batch
    if is_single_map:
        named = [stage for stage in candidates if stage.name in names]
        traced = [other for other in events.stages if _family(other[-1]) == family]
        if named:
            return named[0]
        if len(traced) == len(candidates):
            return candidates[sorted(traced, key=_source_first).index(path)]
    return max(
        candidates,
        key=lambda stage: (sum(events.ops.get(op, 0.0) for op in stage.ops), stage.name in names),
    )
