"""tf.data pipelines: their stages, and the order of those."""

from collections.abc import Iterator
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes import stages
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.changes.cache import cache
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS, stage_advice
from keras_gpuwatch.diagnosis.changes.stages import costly_stage, stage_name
from keras_gpuwatch.diagnosis.facts import is_worth, of_whole
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats
from keras_gpuwatch.diagnosis.time_parts import recurring_stalls_s
from keras_gpuwatch.diagnosis.where import trial_tells
from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.report import Report


def no_prefetch(report: Report) -> Iterator[Cause]:
    """Find a pipeline that makes each batch only when the model asks for it."""
    stats = input_stats(report)
    if stats is not None and is_worth(report, seconds := _prefetch_hides_s(stats)):
        yield Cause(
            "no_prefetch",
            "The tf.data pipeline makes each batch only when asked, so the model waits for it.",
            stages.prefetch(stats),
            seconds,
            part=Part.INPUT,
            evidence={"batch_ms": stats.batch_ms},
        )


def _prefetch_hides_s(stats: InputStats) -> float:
    """Return the wait that a `prefetch` would hide: at most as long as the rest of the step.

    JAX overlaps the two anyway.
    """
    settings = stats.report.environment.settings
    runs_ahead = settings.backend == "jax" and not settings.sync_forced_by
    if stats.loader.kind != "tf.data" or stats.loader.overlapped or runs_ahead:
        return 0.0
    if not stats.is_starved:
        return 0.0
    return stats.wait_s * min(stats.busy_ms / stats.wait_ms, 1.0)


def slow_stage(report: Report) -> Iterator[Cause]:
    """Find the stage for which a starved model waits."""
    stats = input_stats(report)
    slow = report.inputs.slow_stage
    if stats is None or not stats.is_starved or not is_worth(report, stats.lost_s):
        return
    stage = costly_stage(stats)
    if stage is None or _prefetch_hides_s(stats) >= 2 / 3 * stats.lost_s:
        return
    summary = f"The pipeline cannot keep up, and its only costly stage is {stage_name(stage)}."
    if slow is not None:
        why = f", mostly in {_op(slow.op)}" if slow.op else ""
        summary = f"Of the wait for tf.data, {slow.share:.0%} goes to {stage_name(stage)}{why}."
    evidence = {
        "stage": stage.name or stage.function or stage.kind,
        "op": slow.op if slow else None,
    }
    advice = unless_unseen(stats, stage, stage_advice(stats, stage))
    if stats.comes_out(stage) == "fresh" and advice.settings.get("remedy") == "cache":
        summary += " The files before it are also decoded again in every epoch."
        rest = stages.do_beforehand(stats, stage).text
        advice = replace(advice, text=f"{advice.text} That leaves {stage_name(stage)}. {rest}")
    yield Cause("slow_stage", summary, advice, stats.lost_s, part=Part.INPUT, evidence=evidence)


def unless_unseen(stats: InputStats, stage: Stage, advice: Advice) -> Advice:
    """Return `advice`, or a safer one in its place.

    Keeping what Python makes is advised only once that was seen to be the same each time.
    """
    if advice.settings.get("remedy") not in ("cache", "precompute") or stats.comes_out(stage):
        return advice
    text = "Make its Python cheaper. It was not seen whether that gives the same samples each time."
    if advice.trial is not None:
        text += (
            f" {trial_tells(stats.report, 'keeping them, and checks that training stays the same')}"
        )
    return Advice(text, advice.trial, {"remedy": "cheaper"})


def _op(op: str) -> str:
    return f"Python code ({op})" if "PyFunc" in op else f"the op {op}"


def discarded_work(report: Report) -> Iterator[Cause]:
    """Find a `skip`, `shard` or `filter` that throws away what a costly stage has made."""
    stats = input_stats(report)
    slow = report.inputs.slow_stage
    stage = costly_stage(stats) if stats else None
    if stats is None or stage is None or not is_worth(report, stats.lost_s):
        return
    for later in stats.stages_after(stage):
        if later.kind == "Cache":
            return
        kept = slow.kept_share if slow and later.kind == "Filter" else None
        if later.kind == "Shard" and later.size:
            kept = 1 / later.size
        elif later.kind == "Skip" and (later.size or 0) > 0:
            count = later.count if (later.count or 0) > 0 else stats.batches
            kept = (count or 0) / ((count or 0) + (later.size or 0))
        if kept is not None and 1 - kept >= thresholds.DISCARDED_SHARE:
            call = later.kind.lower()
            yield Cause(
                "discarded_work",
                f"In every epoch, `{call}` throws away {1 - kept:.0%} of what "
                f"{stage_name(stage)} has made.",
                unless_refused(stages.move_earlier, stats, later) or _discard_at_source(later),
                stats.lost_s,
                part=Part.INPUT,
                evidence={"stage": call, "discarded_share": 1 - kept},
            )


def _discard_at_source(later: Stage) -> Advice:
    return Advice(
        f"Apply `{later.kind.lower()}` to the file names or indices, before that stage. "
        "That can change which samples are kept."
    )


def shuffle_refill(report: Report) -> Iterator[Cause]:
    """Find epochs that begin by waiting for a shuffle buffer to fill."""
    stats = input_stats(report)
    shuffle = stats.stage_that_fills if stats else None
    if stats is None or shuffle is None or shuffle.kind != "Shuffle":
        return
    if not is_worth(report, stats.refill_s):
        return
    slow = report.inputs.slow_stage
    if slow is not None and shuffle not in stats.stages_after(slow.stage):
        # The capture fell between two refills, and says nothing of what fills the buffer.
        stats = replace(
            stats, report=replace(report, inputs=replace(report.inputs, slow_stage=None))
        )
    stage = costly_stage(stats)
    is_before = stage is not None and shuffle in stats.stages_after(stage)
    keeps_up = stats.start_s < stats.batches * stats.busy_ms / 1000  # beside the steps
    moved = unless_refused(stages.move_earlier, stats, shuffle) if is_before else None
    is_same = stage is not None and stats.comes_out(stage) == "same"
    cached = unless_refused(cache, stats) if is_before and is_same else None
    cache_mib = cached.settings["cache_mib"] if cached else None
    is_small = cache_mib is not None and cache_mib <= thresholds.SMALL_CACHE_MIB
    advice = cached or moved
    if moved and keeps_up and not is_small:
        advice = moved
    yield Cause(
        "shuffle_refill",
        f"Each epoch begins by waiting {stats.start_s:.3g} s, while the shuffle buffer refills.",
        advice
        or Advice(
            "Shuffle the file names or indices, all of them, before the stages that read and "
            "decode, and remove the later `shuffle`. Items that come from one file then stay "
            "together.",
            settings={"remedy": "reorder"},
        ),
        stats.lost_s if stats.refill_s >= stats.wait_s / 2 else stats.refill_s,
        part=Part.INPUT,
        evidence={"wait_per_epoch_s": stats.start_s},
    )


def iterator_stall(report: Report) -> Iterator[Cause]:
    """Find the time for which TensorFlow stalled while it freed an iterator.

    tf.data's autotuner can miss the signal to stop, and freeing the iterator then waits out its
    sleep. It comes and goes between identical fits.
    """
    detail = report.time_detail
    validation = report.time_detail.validation
    stalls = detail.iterator_stalls or 0
    lost_s = recurring_stalls_s(report)
    if not is_worth(report, lost_s):
        return
    after = []
    if stalls:
        after.append(f"the input's iterator after {stalls} of {detail.epochs} epochs")
    if validation and validation.stalls_s:
        after.append("validation's iterator")
    advice = unless_refused(TRIALS["no_autotune"].propose, report) or Advice(
        "Keras makes that pipeline itself, so there is no option to set. With a `tf.data.Dataset` "
        "of your own, you can turn its autotuner off. Fewer, longer epochs stall less often."
    )
    yield Cause(
        "iterator_stall",
        f"TensorFlow stalled while freeing {' and '.join(after)}, for {of_whole(report, lost_s)}. "
        "That is usually tf.data's autotuner.",
        advice,
        lost_s,
        Cost.ESTIMATE,
        evidence={"stalls": stalls, "seconds": lost_s},
        lies_in="stalls",
    )
