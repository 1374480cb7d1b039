"""Findings about tf.data pipelines, and about the turn from one epoch to the next."""

import math
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import working_s
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.remedies import PREFETCH, remedy_for
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.report import Finding, Report

_CALLS = {"Generator": "from_generator", "FlatMap": "flat_map", "PaddedBatch": "padded_batch"}


def no_prefetch(report: Report) -> Finding | None:
    supply = supply_of(report)
    saved_s = _prefetch_saves_s(supply) if supply and supply.is_starved else 0.0
    if supply is None or not supply.is_worth(saved_s):
        return None
    return costed(
        report,
        "no_prefetch",
        lost_s=saved_s,
        summary="The tf.data pipeline makes each batch only when asked, so the model waits for it.",
        fix=f"End the pipeline with {PREFETCH}.",
        batch_ms=supply.batch_ms,
    )


def _prefetch_saves_s(supply: Supply) -> float:
    if supply.loader.kind != "tf.data" or supply.loader.overlapped or supply.device_runs_behind:
        return 0.0
    supply = supply.without_slow_starts()
    return supply.saved_s(supply.batch_ms, first_batch_ms=supply.batch_ms)


def slow_stage(report: Report) -> Finding | None:
    supply, slow = supply_of(report), report.inputs.slow_stage
    if supply is None or slow is None or not supply.is_starved:
        return None
    remedy = remedy_for(supply, slow)
    if not supply.is_worth(remedy.saved_s) or _prefetch_saves_s(supply) >= 2 / 3 * supply.wait_s:
        return None
    why = f", mostly in {_op(slow.op)}" if slow.op else ""
    summary = f"The stage {_name(slow.stage)} takes {slow.share:.0%} of tf.data's time{why}."
    if remedy.limit_ms:
        summary += f" Other stages need {remedy.limit_ms:.3g} ms per batch, which limits the gain."
    return costed(
        report,
        "slow_stage",
        lost_s=remedy.saved_s,
        fills_cache=remedy.name == "cache",
        summary=summary,
        fix=remedy.fix,
        stage=slow.stage.name or slow.stage.function or slow.stage.kind,
        op=slow.op,
        remedy=remedy.name,
        num_parallel_calls=remedy.calls,
        private_threadpool_size=remedy.threads,
    )


def _name(stage: Stage) -> str:
    call = _CALLS.get(stage.kind, stage.kind.lower())
    parts = [stage.function, stage.name and f"name={stage.name!r}"]
    return f"`{call}({', '.join(filter(None, parts))})`"


def _op(op: str) -> str:
    return f"Python code ({op})" if "PyFunc" in op else f"the op {op}"


def shuffle_refill(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or not supply.is_worth(supply.refill_s):
        return _slow_turnover(report)
    epochs = report.time_detail.epochs
    start_s = (report.time_detail.epoch_start_wait_s or 0.0) / (epochs - 1)
    summary = f"Each epoch begins by waiting {start_s:.3g} s for its first batch"
    buffered = supply.buffered_batches
    saved_s, remedy = supply.refill_s, "start"
    if buffered is not None:
        summary += ", while the shuffle buffer refills"
        batch_ms = 1000 * start_s / buffered
        saved_s = min(supply.saved_s(batch_ms, batch_ms), supply.refill_s + supply.drain_s)
        remedy = "reorder"
        fix = (
            "Move `shuffle` before the stages that read and decode, so that it holds only file "
            "names or indices, or give it a much smaller buffer."
        )
        if saved_s < supply.cache_saves_s / 2:  # the stages before it could not keep up
            saved_s, remedy = supply.cache_saves_s, "cache"
            fix = "Add `.cache()` before `shuffle`, so that later epochs refill it from memory."
    else:
        first_batch_s = _longest_first_batch_s(supply)
        if supply.is_starved or start_s < first_batch_s + thresholds.SLOW_START_S:
            return _slow_turnover(report)
        saved_s, fix = max(saved_s - epochs * first_batch_s, 0.0), _start_faster(report)
    return costed(
        report,
        "shuffle_refill",
        lost_s=saved_s,
        fills_cache=remedy == "cache",
        summary=f"{summary}.",
        fix=fix,
        wait_per_epoch_s=start_s,
        buffered_batches=buffered,
        remedy=remedy,
    )


def _longest_first_batch_s(supply: Supply) -> float:
    """How long workers that keep up may need for a batch. No quicker start shortens that."""
    report, workers = supply.report, supply.loader.workers or 0
    if supply.loader.kind == "PyDataset" and report.steps <= workers * report.time_detail.epochs:
        return math.inf  # each makes one batch per epoch, so any pace keeps up
    return supply.batches_to_restart * workers * supply.busy_ms / 1000


def _slow_turnover(report: Report) -> Finding | None:
    """The input stops and starts slowly, outside any step: a slow `on_epoch_end`, say."""
    restart_s, epochs = report.time_detail.input_restart_s or 0.0, report.time_detail.epochs
    loader = report.inputs.loader
    finishes_batches = loader.persistent or (loader.kind == "PyDataset" and loader.workers)
    # Such workers finish their queue first, and tf.data the batch that it is making.
    if finishes_batches or loader.stages or report.environment.settings.backend == "tensorflow":
        restart_s = min(restart_s, report.time_detail.loader_hooks_s or 0.0)
    least_s = max(epochs * thresholds.SLOW_TURNOVER_S, thresholds.MENTION_SHARE * working_s(report))
    if epochs < 2 or restart_s < least_s:
        return None
    return costed(
        report,
        "shuffle_refill",
        lost_s=restart_s,
        summary=f"Between epochs, the input takes {restart_s / epochs:.3g} s to stop and restart.",
        fix=_start_faster(report),
        wait_per_epoch_s=restart_s / epochs,
        remedy="start",
    )


def _start_faster(report: Report) -> str:
    loader = report.inputs.loader
    if loader.kind == "DataLoader" and loader.processes and not loader.persistent:
        return "Create the DataLoader with `persistent_workers=True`."
    return (
        "Do the loader's per-epoch work, such as listing files or `on_epoch_end`, only once, and "
        "shuffle indices instead of data."
    )


def iterator_stall(report: Report) -> Finding | None:
    """tf.data's autotuner can miss the signal to stop, and freeing the iterator then waits out
    its sleep. That doubles from 20 ms to a minute as the iterator ages."""
    detail = report.time_detail
    stalls, lost_s = detail.iterator_stalls or 0, detail.iterator_stalls_s or 0.0
    if stalls < thresholds.LEAST_STALLS or lost_s < thresholds.MENTION_SHARE * working_s(report):
        return None
    finding = costed(
        report,
        "iterator_stall",
        lost_s=lost_s,
        predicts=False,
        summary=(
            f"After {stalls} of {detail.epochs} epochs, TensorFlow stalled while freeing the "
            f"input's iterator, for {lost_s / working_s(report):.0%} of the fit."
        ),
        fix=(
            "That is usually tf.data's autotuner. Give `fit` a `tf.data.Dataset` that ends with "
            "`.prefetch(2)`, and set `autotune.enabled = False` in its `tf.data.Options`."
        ),
        stalls=stalls,
        seconds=lost_s,
    )
    return replace(finding, severity="info")  # it comes and goes between identical fits
