"""What to do about a slow tf.data stage, and what that would save."""

import math
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.stages import StageTimes, concurrency, stage_times
from keras_gpuwatch.diagnosis.supply import Supply
from keras_gpuwatch.diagnosis.uneven import held_ms
from keras_gpuwatch.record.inputs import ENDLESS, SlowStage, Stage

PREFETCH = "`.prefetch(tf.data.AUTOTUNE)`"

_KEEP_COUNT = ("Map", "Shuffle", "Prefetch", "Cache", "Take", "Skip", "Repeat", "AssertCardinality")


class Remedy(NamedTuple):
    name: str
    saved_s: float
    fix: str
    calls: int | None = None
    threads: int | None = None
    limit_ms: float | None = None  # the other stages' time per batch, where that caps the gain


def remedy_for(supply: Supply, slow: SlowStage) -> Remedy:
    """Prefer parallel calls, since a cache needs memory and repeats random augmentation."""
    parallel, cache = _parallel(supply, slow), _cache(supply, slow)
    if parallel and supply.is_worth(parallel.saved_s) and parallel.saved_s >= cache.saved_s / 2:
        return parallel
    if supply.is_worth(cache.saved_s):
        return cache
    fix = "Do its work once, before training, and read the result (`Dataset.save` and `load`)."
    return _without_stage(supply, slow, Remedy("precompute", supply.ceiling_s, fix))


def _parallel(supply: Supply, slow: SlowStage) -> Remedy | None:
    if slow.stage.kind not in ("Map", "Interleave") or supply.is_gil_bound or not supply.load:
        return None
    later = [stage.kind for stage in supply.stages_after(slow.stage)]
    steady, filling_s = supply.without_slow_starts(concurrency(supply, slow)), 0.0
    if any(kind in ("Shuffle", "Skip") or "Window" in kind for kind in later):
        filling_s = supply.wait_s - steady.wait_s  # a slow start is then this stage's own work
    else:
        supply = steady
    times = stage_times(supply, slow)
    # Calls can share a batch only if it is put together after this stage.
    shared = any("Batch" in kind for kind in later)
    calls, threads, batch_ms = _plan_calls(supply, slow, times, shared)
    saved_s = supply.saved_s(batch_ms, first_batch_ms=batch_ms if shared else times.all_ms)
    # The model idles while a buffer fills, so it hides none of that work.
    saved_s -= filling_s * min(batch_ms, supply.busy_ms) / supply.batch_ms
    fix = f"Pass it `num_parallel_calls={calls}`"
    if slow.stage.kind == "Interleave":
        fix += " with a `cycle_length` of at least that"
    if threads:
        fix += f", and set `threading.private_threadpool_size = {threads}` in `tf.data.Options`"
    if not supply.loader.overlapped:
        fix += f", and end the pipeline with {PREFETCH}"
    limit_ms = times.limit_ms if times.limit_ms > supply.busy_ms else None
    return Remedy(
        "threads" if threads else "parallel", saved_s, f"{fix}.", calls, threads, limit_ms
    )


def _plan_calls(
    supply: Supply, slow: SlowStage, times: StageTimes, shared: bool
) -> tuple[int, int | None, float]:
    """Return the calls, the threads if tf.data's own are too few, and the time between batches."""
    call_ms = times.call_ms
    calls = supply.workers_for(call_ms)
    # tf.data has one thread per core. Only a stage that already uses them all needs more calls.
    if concurrency(supply, slow) < thresholds.CPU_SATURATED * supply.cores:
        calls = min(calls, supply.cores + (times.feeding_ms >= thresholds.OTHER_STAGES * call_ms))
    batch_ms = max(call_ms / calls, times.limit_ms)
    # Calls that fill the pool would hold up another slow stage, and could slow the fit down.
    beside_ms, spare = times.all_ms - call_ms, 0
    if beside_ms >= thresholds.OTHER_STAGES * times.all_ms:
        spare = math.ceil(beside_ms / max(batch_ms, supply.busy_ms))
    threads = max(calls + spare, supply.cores)
    batch_ms = max(batch_ms, times.all_ms / threads)
    if slow.stage.kind == "Map" and not shared:
        most = calls if spare else thresholds.MOST_CALLS
        calls, uneven_ms = _calls_past_slow_ones(supply, slow.stage, call_ms, calls, most)
        batch_ms = max(batch_ms, uneven_ms)
    if slow.stage.calls_python:
        batch_ms = max(batch_ms, supply.gil_ms)
    return calls, threads if threads > supply.cores else None, batch_ms


def _calls_past_slow_ones(
    supply: Supply, stage: Stage, call_ms: float, calls: int, most: int
) -> tuple[int, float]:
    """A finished call keeps its place until the ones before it end, so uneven ones need spares.

    Returns the calls with those spares, and the time between batches.
    """
    # An autotuned prefetch starts empty and grows too slowly to count on.
    prefetches = [later for later in supply.stages_after(stage) if later.kind == "Prefetch"]
    buffered = min(sum(later.fixed_size for later in prefetches), thresholds.REPLAYED_STEPS)
    even_ms, paces = call_ms / calls, {}
    for count in (calls * 2**n for n in range(int(math.log2(most / calls)) + 1)):
        lost_ms = held_ms(supply, call_ms, supply.busy_ms, calls, count, buffered=buffered)
        paces[count] = max(even_ms, supply.busy_ms) + lost_ms if lost_ms else even_ms
    near_ms = (1 + thresholds.MENTION_SHARE) * max(min(paces.values()), supply.busy_ms)
    return next((n, ms) for n, ms in paces.items() if ms <= near_ms)


def _cache(supply: Supply, slow: SlowStage) -> Remedy:
    """A cache serves nothing until it has seen its input end."""
    later = supply.stages_after(slow.stage)
    repeat = _repeat_of(supply, slow.stage)
    kinds = [stage.kind for stage in later]
    is_cut = "Take" in kinds[: later.index(repeat) if repeat in later else None]
    if repeat and repeat not in later:
        where = "Move `repeat` after it, and put `.cache()` between the two"
    elif is_cut:
        where = "Add `.cache()` after the `take` that follows it"
    else:
        where = "Add `.cache()` after it"
    fix = (
        f"{where}, or `.cache(filename)` if the data does not fit in memory, so that only the "
        "first pass over the data pays. Keep random augmentation after the cache."
    )
    saved_s, batches = supply.cache_saves_s, _batches_per_pass(supply, repeat)
    if batches is not None:
        saved_s = supply.ceiling_s * max(1 - batches / supply.report.steps, 0.0)
    return _without_stage(supply, slow, Remedy("cache", saved_s, fix))


def _repeat_of(supply: Supply, stage: Stage) -> Stage | None:
    """The `repeat` that makes a stage's input endless, or else the first one after it."""
    later = supply.stages_after(stage)
    ends = stage.count not in (None, ENDLESS)
    for other in supply.loader.stages:
        if other.kind == "Repeat" and (other in later or (other.count == ENDLESS and not ends)):
            return other
    return None


def _batches_per_pass(supply: Supply, repeat: Stage | None) -> float | None:
    """How many batches it takes for the data to come round again. None stands for an epoch."""
    stages = supply.loader.stages
    if repeat is None:
        if not supply.loader.continues:
            return None
        count = stages[-1].count if stages else None
        return math.inf if count is None or count == ENDLESS else count
    batches: float | None = stages[stages.index(repeat) - 1].count
    if batches is None or batches == ENDLESS:
        return None
    for stage in supply.stages_after(repeat):
        if stage.kind in ("Batch", "PaddedBatch") and stage.size:
            batches /= stage.size
        elif stage.kind not in _KEEP_COUNT:
            return None
    return batches


def _without_stage(supply: Supply, slow: SlowStage, remedy: Remedy) -> Remedy:
    """Cut a remedy's gain by the wait that the stages after the slow one still cause."""
    later_ms = stage_times(supply, slow).later_limit_ms
    if later_ms <= supply.busy_ms:
        return remedy
    left = (later_ms - supply.busy_ms) / (supply.wait_ms + supply.cold_ms)
    return remedy._replace(saved_s=remedy.saved_s * max(1 - left, 0.0), limit_ms=later_ms)
