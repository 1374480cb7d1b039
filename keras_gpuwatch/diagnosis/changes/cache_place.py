"""Where a cache can go in a tf.data pipeline, and how large it would be.

A cache replays its first pass, so it has a place only where that can be made harmless.
"""

import math
from dataclasses import dataclass, replace

from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.changes.stages import (
    BATCHING,
    ONE_FOR_ONE,
    costly_stage,
    require_pipeline,
)
from keras_gpuwatch.diagnosis.input_stats import InputStats
from keras_gpuwatch.record.changes import Cache
from keras_gpuwatch.record.inputs import ENDLESS, Stage
from keras_gpuwatch.record.look import StageOutput

_KEEP_COUNT = (*ONE_FOR_ONE, "Shuffle", "Take", "Skip", "Repeat")
_ENDS_HELPER = ("Batch", "Prefetch", "Shuffle", "Zip")
_ONLY_REGROUP = ("Batch", "Prefetch", "Shuffle", "Take", "Skip")
_WORKING = ("Map", "Interleave", "FlatMap", "Generator")


@dataclass(frozen=True)
class Place:
    costly: Stage  # whose work the cache spares
    stage: Stage  # that the cache follows
    batches: float  # that it takes for the data to come round again
    follows_repeat: bool = False  # which would have to move behind the cache


def place_for_cache(stats: InputStats) -> Place:
    """Choose the stage for a cache to follow, or refuse if it would do harm or no good."""
    costly = _last_fixed_stage(stats)
    stage = _last_in_reach(stats, costly)
    before, later = stats.stages_up_to(stage), stats.stages_after(stage)
    repeat = _repeat_of(stats, stage)
    in_pass = later[: later.index(repeat)] if repeat in later else later
    cut = next((other for other in in_pass if other.kind == "Take"), None)
    is_shuffled = any(other.kind == "Shuffle" for other in before)
    batches = _batches_per_pass(stats, repeat)
    if any(other.kind == "Cache" for other in stats.stages_after(costly)):
        raise Refused("the pipeline has a cache there already")
    if stats.comes_out(cut or stage) == "fresh":
        raise Refused("a cache would freeze the random numbers that are drawn before it")
    if is_shuffled and (cut or any(other.kind in ("Take", "Skip") for other in before)):
        raise Refused("each epoch takes another part of the shuffled data, and a cache keeps one")
    epochs = stats.report.environment.settings.epochs or math.inf
    if stats.report.kind != "fit" or batches >= _epoch_batches(stats) * epochs:
        raise Refused(
            "this fit passes over the data only once, and a cache gains only on a second pass"
        )
    return Place(costly, cut or stage, batches, repeat is not None and repeat not in later)


def twin_place(stats: InputStats, place: Place) -> Place | None:
    """Return validation's place, given its `stats`, if one line makes that stage for it too."""
    own = place.stage
    if own.place is None or own.helper:
        return None
    for stage in stats.loader.stages:
        if (stage.place, stage.kind, stage.ops) == (own.place, own.kind, own.ops):
            return Place(stage, stage, stats.loader.stages[-1].count or stats.batches)
    return None


def change_for(stats: InputStats, place: Place) -> Cache:
    """Return the cache in memory, with what keeps each epoch's order fresh."""
    stage = place.stage
    before = stats.stages_up_to(stage)
    change = Cache(stats.data, stats.position(stage))
    shuffled = next((i for i, other in enumerate(before) if other.kind == "Shuffle"), None)
    if shuffled is None and _order_is_drawn(stats):
        shuffled = 0
    if shuffled is None:
        return change
    look = stats.report.look
    if look and look.at(stats.data).shuffle_can_move:
        return replace(change, moves=movable_shuffle(stats, place))
    batch = next((other for other in before[shuffled:] if other.kind in BATCHING), None)
    if batch and batch.kind != "Batch":
        raise Refused("its padded batches could not be made anew after a cache")
    count = max(stage.count or 0, 0) or math.ceil(_elements(stats, stage, place.batches))
    if batch is None or not batch.size:
        return replace(change, shuffle=count)
    if batch.drops_remainder:
        raise Refused(
            "each epoch drops other samples with its last batch, and a cache keeps one set"
        )
    return replace(change, shuffle=count * batch.size, batch=batch.size)


def _order_is_drawn(stats: InputStats) -> bool:
    """Whether the samples were seen in another order in each epoch, with no `shuffle` stage."""
    samples = stats.report.inputs.samples if stats.data == "training" else None
    has_shuffle = any(stage.kind == "Shuffle" for stage in stats.loader.stages)
    return samples is not None and samples.in_same_order is False and not has_shuffle


def movable_shuffle(stats: InputStats, place: Place) -> int | None:
    """Return the position of the one `shuffle` before the cache, if only maps lie between."""
    kinds = [stage.kind for stage in stats.stages_up_to(place.stage)]
    if kinds.count("Shuffle") != 1:
        return None
    position = kinds.index("Shuffle")
    return position if set(kinds[position + 1 :]) == {"Map"} else None


def size_mib(stats: InputStats, place: Place) -> float | None:
    """Return the size of a cache of the whole data set, if that is known.

    Where elements differ in size, the first ones say nothing of it.
    """
    item = item_stage(stats, place)
    if item.element_mib:
        count = max(item.count or 0, 0) or _elements(stats, item, place.batches)
        return item.element_mib * count
    if (output := output_of(stats, place)) and output.mib is not None:
        return output.mib
    report = stats.report
    has_seen_all = stats.data == "training" and report.steps >= place.batches
    is_as_batched = not any(stage.kind in _WORKING for stage in stats.stages_after(place.stage))
    if report.inputs.batch_mib and has_seen_all and is_as_batched:
        return report.inputs.batch_mib * place.batches
    return None


def item_stage(stats: InputStats, place: Place) -> Stage:
    """Return the stage that makes the items which the cache holds, singly or in batches."""
    before = stats.stages_up_to(place.stage)
    if place.stage.element_mib:
        return place.stage
    return next((stage for stage in before[::-1] if stage.kind not in _ONLY_REGROUP), before[0])


def output_of(stats: InputStats, place: Place) -> StageOutput | None:
    """Return what `try` saw of the items that the cache would hold."""
    look, position = stats.report.look, stats.position(item_stage(stats, place))
    outputs = look.at(stats.data).outputs if look else ()
    return next((output for output in outputs if output.position == position), None)


def _elements(stats: InputStats, stage: Stage, batches: float) -> float:
    """How many of the stage's elements make that many batches."""
    if any(other.kind in BATCHING for other in stats.stages_up_to(stage)):
        return batches
    sizes = (other.size for other in stats.stages_after(stage) if other.kind in BATCHING)
    return batches * (next(sizes, None) or stats.report.environment.settings.batch_size or 1)


def _last_fixed_stage(stats: InputStats) -> Stage:
    """Choose the stage whose work a cache is to spare.

    That is the costly one. If it is random, an earlier one may still decode the same each time.
    Where no one stage was seen to be slow, it is the last that works before anything is random.
    """
    require_pipeline(stats)
    stage = costly_stage(stats)
    if stage is not None and (not stage.is_random or stats.comes_out(stage) == "same"):
        return stage
    fixed = [
        other
        for other in stats.loader.stages
        if other.kind in _WORKING and not any(up.is_random for up in stats.stages_up_to(other))
    ]
    if stage is not None:
        return next((other for other in fixed[::-1] if other.decodes), stage)
    if not fixed:
        raise Refused("no stage does work that is the same in every epoch")
    return fixed[-1]


def _last_in_reach(stats: InputStats, stage: Stage) -> Stage:
    """Return the stage, from that one on, to which the user can best add a call.

    They can only add to what a library's helper returns, and helpers end by batching.
    """
    rest = stats.stages_after(stage)
    is_fixed = all(
        other.kind in (*BATCHING, "Prefetch", "Map") and not other.is_random for other in rest
    )
    if stats.data == "validation" and is_fixed and not any(other.calls_python for other in rest):
        return stats.loader.stages[-1]  # there it touches no code that training's data shares
    if not stage.helper:
        return stage
    last = stage
    for later in rest:
        is_inside = later.helper == stage.helper or (later.kind in _ENDS_HELPER and not later.place)
        is_batched = any(other.kind in BATCHING for other in stats.stages_up_to(last))
        if not is_inside or (last.kind == "Prefetch" and is_batched):
            break
        last = later
    return last


def _repeat_of(stats: InputStats, stage: Stage) -> Stage | None:
    """Return the `repeat` that makes a stage's input endless, or else the first one after it."""
    later = stats.stages_after(stage)
    ends = stage.count not in (None, ENDLESS)
    for other in stats.loader.stages:
        if other.kind == "Repeat" and (other in later or (other.count == ENDLESS and not ends)):
            return other
    return None


def _epoch_batches(stats: InputStats) -> float:
    """Return the batches of an epoch as planned, since no whole one may have been seen yet."""
    report, count = stats.report, stats.loader.stages[-1].count
    settings = report.environment.settings
    limit = settings.steps_per_epoch if stats.data == "training" else settings.validation_steps
    if limit or ((count or 0) > 0 and not stats.loader.continues):
        return limit or count or 0
    if (
        stats.data == "training"
        and not report.time_detail.first_epoch_steps
        and report.time_detail.epochs < 2
    ):
        raise Refused("no whole epoch was seen, so the size of a cache cannot be known")
    return stats.batches


def _batches_per_pass(stats: InputStats, repeat: Stage | None) -> float:
    """How many batches it takes for the data to come round again. If unknown, an epoch's."""
    stages = stats.loader.stages
    count = stages[-1].count if repeat is None else stages[stats.position(repeat) - 1].count
    if count is None or count == ENDLESS:
        if repeat is not None:  # all that is known is that it does come round
            return _epoch_batches(stats) - 1
        return math.inf if stats.loader.continues else _epoch_batches(stats)
    batches = float(count)
    if repeat is None:
        return batches
    for stage in stats.stages_after(repeat):
        if stage.kind in BATCHING and stage.size:
            batches /= stage.size
        elif stage.kind not in _KEEP_COUNT:
            return _epoch_batches(stats)
    return batches
