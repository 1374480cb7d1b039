"""tf.data pipelines: their stages, and the order of those."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Cause, Change, Cost, Part
from keras_gpuwatch.diagnosis.changes.stages import (
    PREFETCH,
    cache,
    commutes,
    stage_change,
    stage_name,
)
from keras_gpuwatch.diagnosis.facts import is_worth, of_whole
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.report import Report


def no_prefetch(report: Report) -> Iterator[Cause]:
    supply = supply_of(report)
    if supply is not None and is_worth(report, seconds := _prefetch_hides_s(supply)):
        yield Cause(
            "no_prefetch",
            "The tf.data pipeline makes each batch only when asked, so the model waits for it.",
            Change(f"End the pipeline with {PREFETCH}.", "prefetch"),
            seconds,
            part=Part.INPUT,
            evidence={"batch_ms": supply.batch_ms},
        )


def _prefetch_hides_s(supply: Supply) -> float:
    """No more of the wait than the rest of the step is long. JAX overlaps the two anyway."""
    settings = supply.report.environment.settings
    runs_ahead = settings.backend == "jax" and not settings.sync_forced_by
    if supply.loader.kind != "tf.data" or supply.loader.overlapped or runs_ahead:
        return 0.0
    return supply.wait_s * min(supply.busy_ms / supply.wait_ms, 1.0) if supply.is_starved else 0.0


def costly_stage(supply: Supply) -> Stage | None:
    """The one that a capture showed. Without a capture, the only one that can cost much."""
    slow = supply.report.inputs.slow_stage
    if slow is not None and supply.loader is supply.report.inputs.loader:
        return slow.stage
    stages = supply.loader.stages
    heavy = [s for s in stages if s.calls_python or any(op.startswith("Decode") for op in s.ops)]
    candidates = heavy or [stage for stage in stages if stage.kind in ("Map", "Interleave")]
    return candidates[0] if len(candidates) == 1 else None


def slow_stage(report: Report) -> Iterator[Cause]:
    supply, slow = supply_of(report), report.inputs.slow_stage
    if supply is None or not supply.is_starved or not is_worth(report, supply.lost_s):
        return
    stage = costly_stage(supply)
    if stage is None or _prefetch_hides_s(supply) >= 2 / 3 * supply.lost_s:
        return
    summary = f"The pipeline cannot keep up, and its only costly stage is {stage_name(stage)}."
    if slow is not None:
        why = f", mostly in {_op(slow.op)}" if slow.op else ""
        summary = f"Of tf.data's time, {slow.share:.0%} goes to {stage_name(stage)}{why}."
    evidence = {
        "stage": stage.name or stage.function or stage.kind,
        "op": slow.op if slow else None,
    }
    change = stage_change(supply, stage)
    yield Cause("slow_stage", summary, change, supply.lost_s, part=Part.INPUT, evidence=evidence)


def _op(op: str) -> str:
    return f"Python code ({op})" if "PyFunc" in op else f"the op {op}"


def discarded_work(report: Report) -> Iterator[Cause]:
    """A `skip`, `shard` or `filter` throws away what a costly stage has made."""
    supply, slow = supply_of(report), report.inputs.slow_stage
    stage = costly_stage(supply) if supply else None
    if supply is None or stage is None or not is_worth(report, supply.lost_s):
        return
    for later in supply.stages_after(stage):
        if later.kind == "Cache":
            return
        kept = slow.kept_share if slow and later.kind == "Filter" else None
        if later.kind == "Shard" and later.size:
            kept = 1 / later.size
        elif later.kind == "Skip" and (later.size or 0) > 0:
            count = later.count if (later.count or 0) > 0 else supply.batches
            kept = (count or 0) / ((count or 0) + (later.size or 0))
        if kept is not None and 1 - kept >= thresholds.DISCARDED_SHARE:
            call = later.kind.lower()
            yield Cause(
                "discarded_work",
                f"In every epoch, `{call}` throws away {1 - kept:.0%} of what "
                f"{stage_name(stage)} has made.",
                Change(_discard_sooner(supply, stage, later)),
                supply.lost_s,
                part=Part.INPUT,
                evidence={"stage": call, "discarded_share": 1 - kept},
            )


def _discard_sooner(supply: Supply, stage: Stage, later: Stage) -> str:
    factor = commutes(supply, stage, later)
    if later.kind == "Skip" and factor:
        return f"Move it before that stage, as `.skip({(later.size or 0) * factor})`."
    if later.kind == "Shard" and factor == 1:
        return "Move `shard` before that stage."
    if later.kind == "Filter":
        return (
            "Filter before that stage, if the test can go by what that is given, such as a label."
        )
    return (
        f"Apply `{later.kind.lower()}` to the file names or indices, before that stage. "
        "That changes which samples are kept."
    )


def shuffle_refill(report: Report) -> Iterator[Cause]:
    supply = supply_of(report)
    shuffle = supply.stage_that_fills if supply else None
    if supply is None or shuffle is None or shuffle.kind != "Shuffle":
        return
    if not is_worth(report, supply.refill_s):
        return
    stage = costly_stage(supply)
    is_before = stage is not None and shuffle in supply.stages_after(stage)
    keeps_up = supply.start_s < supply.batches * supply.busy_ms / 1000  # beside the steps
    change, cached = None, cache(supply, stage) if stage and is_before else None
    if stage and commutes(supply, stage, shuffle) == 1 and is_before and (keeps_up or not cached):
        text = f"Move `shuffle` before {stage_name(stage)}, with the same buffer size."
        change = Change(text, None, {"remedy": "reorder"})
    elif stage and cached:
        change = Change(f"For {stage_name(stage)}: {cached.text}", cached.trial, cached.settings)
    yield Cause(
        "shuffle_refill",
        f"Each epoch begins by waiting {supply.start_s:.3g} s, while the shuffle buffer refills.",
        change
        or Change(
            "Shuffle the file names or indices, all of them, before the stages that read and "
            "decode, and remove the later `shuffle`. Items that come from one file then stay "
            "together.",
            settings={"remedy": "reorder"},
        ),
        supply.lost_s if supply.refill_s >= supply.wait_s / 2 else supply.refill_s,
        part=Part.INPUT,
        evidence={"wait_per_epoch_s": supply.start_s},
    )


def iterator_stall(report: Report) -> Iterator[Cause]:
    """tf.data's autotuner can miss the signal to stop, and freeing the iterator then waits out
    its sleep. It comes and goes between identical fits."""
    detail, validation = report.time_detail, report.time_detail.validation
    fix = (
        "That is usually tf.data's autotuner: `options = tf.data.Options(); options.autotune."
        "enabled = False; dataset = dataset.prefetch(2).with_options(options)`."
    )
    stalls, lost_s = detail.iterator_stalls or 0, detail.iterator_stalls_s or 0.0
    if stalls >= thresholds.LEAST_STALLS and is_worth(report, lost_s):
        needs = " For that, `fit` needs a `tf.data.Dataset`, which you must `shuffle` yourself."
        yield Cause(
            "iterator_stall",
            f"After {stalls} of {detail.epochs} epochs, TensorFlow stalled while freeing the "
            f"input's iterator, for {of_whole(report, lost_s)}.",
            Change(fix if report.inputs.loader.kind == "tf.data" else fix + needs),
            lost_s,
            Cost.REMARK,
            evidence={"stalls": stalls, "seconds": lost_s},
        )
    if validation is None or validation.runs < thresholds.LEAST_STALLS:
        return
    if is_worth(report, lost_s := validation.stalls_s or 0.0):
        yield Cause(
            "iterator_stall",
            "TensorFlow stalled while freeing validation's iterator, for "
            f"{of_whole(report, lost_s)}.",
            Change(f"{fix} Pass such a `tf.data.Dataset` as `validation_data`."),
            lost_s,
            Cost.REMARK,
            evidence={"seconds": lost_s},
        )
