"""What a capture says of the time per batch in a slow tf.data stage, and in the others."""

from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.supply import Supply
from keras_gpuwatch.record.inputs import SlowStage, Stage

_AUTOTUNE = -1


class StageTimes(NamedTuple):
    """Milliseconds per batch."""

    call_ms: float  # in the slow stage, summed over its calls, with their wait for input
    feeding_ms: float  # that wait: the stages just before a map
    all_ms: float  # in all stages, summed over their calls
    limit_ms: float  # the pace that the other stages allow
    later_limit_ms: float  # the same for the stages that do not feed the slow one


def stage_times(supply: Supply, slow: SlowStage) -> StageTimes:
    def ms(share: float) -> float:
        return supply.batch_ms * min(share * slow.stages_at_once, 1.0)

    at_once, rest_ms = concurrency(supply, slow), ms(1 - slow.share)
    later_ms = rest_ms if slow.later_share is None else ms(slow.later_share)
    feeding_ms = ms(slow.feeding_share or 0.0) if slow.stage.kind == "Map" else 0.0
    call_ms = (ms(slow.share) + feeding_ms) * at_once
    all_ms = call_ms - feeding_ms + rest_ms
    # Once the slow stage is parallel, a thread of its own drives the stages that feed it.
    limit_ms = max(feeding_ms, rest_ms - feeding_ms)
    if parallel := [s for s in supply.loader.stages if s.parallel_calls and s != slow.stage]:
        # A share is of the time for which a stage was waited for. Parallel ones work longer.
        unseen_ms = max((slow.busy_threads or 0.0) * supply.batch_ms - all_ms, 0.0)
        are_later = any(stage in parallel for stage in supply.stages_after(slow.stage))
        pace_ms = (unseen_ms + are_later * later_ms) / sum(_calls(supply, s) for s in parallel)
        all_ms += unseen_ms
        limit_ms, later_ms = max(limit_ms, pace_ms), max(later_ms, are_later * pace_ms)
    return StageTimes(call_ms, feeding_ms, all_ms, limit_ms, later_ms)


def concurrency(supply: Supply, slow: SlowStage) -> float:
    """A capture counts calls only roughly. The slow stage makes as many as it may."""
    calls = max(slow.concurrency, _calls(supply, slow.stage))
    has_larger_pool = slow.concurrency > thresholds.LARGER_POOL * supply.cores
    return calls if has_larger_pool else min(calls, supply.cores)


def _calls(supply: Supply, stage: Stage) -> int:
    return supply.cores if stage.parallel_calls == _AUTOTUNE else stage.parallel_calls or 1
