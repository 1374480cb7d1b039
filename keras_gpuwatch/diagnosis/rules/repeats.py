"""Data that comes round again: too often in one epoch, or made anew each time."""

import math
from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.changes.cache import cache
from keras_gpuwatch.diagnosis.changes.keeping import keep_decoded
from keras_gpuwatch.diagnosis.changes.stages import (
    BATCHING,
    ONE_FOR_ONE,
    costly_stage,
    stage_name,
)
from keras_gpuwatch.diagnosis.facts import (
    at,
    epoch_steps,
    fits_in_memory,
    in_mib,
    is_worth,
    working_s,
)
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats, validating_s
from keras_gpuwatch.diagnosis.rules.inputs import is_serial_by_lock
from keras_gpuwatch.diagnosis.where import trial_tells
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.report import Report

_KEEP_COUNT = (*ONE_FOR_ONE, "Shuffle")


def extra_passes(report: Report) -> Iterator[Cause]:
    """Find epochs or validations that pass over their data many times.

    Long epochs can be meant. A count of samples where Keras wants batches is not.
    """
    settings = report.environment.settings
    inputs = report.inputs
    if report.kind != "fit":
        return
    checking_s = validating_s(report)
    if settings.steps_per_epoch:
        training_s = working_s(report) - checking_s
        yield from _extra_passes(
            report, "steps_per_epoch", settings.steps_per_epoch, inputs.loader, training_s
        )
    if settings.validation_steps and inputs.validation_loader:
        yield from _extra_passes(
            report,
            "validation_steps",
            settings.validation_steps,
            inputs.validation_loader,
            checking_s,
        )


def _extra_passes(
    report: Report, argument: str, steps: int, loader: Loader, spent_s: float
) -> Iterator[Cause]:
    """Judge one argument of `fit`, which asks `loader` for `steps` batches."""
    size = _one_pass(loader)
    if size is None:
        return
    samples, batches = size
    trains = argument == "steps_per_epoch"
    passes = steps / batches
    lost_s = spent_s * (1 - 1 / passes)
    is_count = math.isclose(steps, samples, rel_tol=0.02)
    least = thresholds.MANY_PASSES if trains and not is_count else 2
    if batches < 2 or passes < least or not is_worth(report, lost_s):
        return
    whole = math.ceil(batches)
    summary = f"`{argument}` is {steps:,}"
    if is_count:
        summary += ", the number of samples, but it counts batches"
    each = "epoch" if trains else "validation"
    summary += (
        f". The data has {whole:,} batches, so each {each} passes over it {passes:,.0f} times."
    )
    fix = f"Pass `{argument}={whole}` to `fit`{at(report.source.place)}."
    if trains:
        fix += (
            f" An epoch is then one pass, so the same `epochs` train 1/{passes:,.0f} as much. "
            "Raise `epochs` if the loss is still falling."
        )
    is_fault = is_count or not (trains or any(stage.is_random for stage in loader.stages))
    yield Cause(
        "repeated_data",
        summary,
        Advice(fix, settings={argument: whole}),
        lost_s,
        Cost.BOUND if is_fault else Cost.REMARK,
        evidence={"passes": passes},
    )


def _one_pass(loader: Loader) -> tuple[float, float] | None:
    """Return the samples and the batches before a pipeline's `repeat` brings them round again."""
    samples = elements = None
    repeats = False
    for stage in loader.stages:
        if stage.kind == "Repeat":
            repeats = True
        elif stage.kind in BATCHING and stage.size and elements:
            elements /= stage.size
        elif not repeats and (stage.kind not in _KEEP_COUNT or elements is None):
            samples = elements = float(max(stage.count or 0, 0)) or None
        elif stage.kind not in _KEEP_COUNT:
            return None
    return (samples, elements) if repeats and samples and elements else None


def remade_items(report: Report) -> Iterator[Cause]:
    """Find a starved model whose input makes the same items again and again."""
    stats = input_stats(report)
    if stats is None or not stats.is_starved or not is_worth(report, stats.lost_s):
        return
    found = _before_repeat(stats) if stats.loader.stages else files_again(stats)
    if found is not None:
        lost_s = stats.lost_s - (report.time_detail.loader_hooks_s or 0.0)
        yield Cause("repeated_data", *found, lost_s, part=Part.INPUT)


def _before_repeat(stats: InputStats) -> tuple[str, Advice] | None:
    """Return a summary and the fix, if a costly stage makes the same items after each `repeat`."""
    stage = costly_stage(stats)
    if stage is None or stats.comes_out(stage) != "same":
        return None
    repeats = any(later.kind == "Repeat" for later in stats.stages_after(stage))
    if not repeats or (advice := unless_refused(cache, stats)) is None:
        return None
    return f"After each `repeat`, {stage_name(stage)} makes the same items anew.", advice


def files_again(stats: InputStats) -> tuple[str, Advice] | None:
    """Return a summary and the fix, if a Python loader reads its files again in each epoch.

    Where the cores are too few for workers to keep up, only less work helps much.
    """
    report = stats.report
    loader = stats.loader
    load = stats.load
    epochs = report.environment.settings.epochs or 0
    batch_mib = report.inputs.batch_mib
    if loader.kind not in ("PyDataset", "DataLoader") or loader.is_stream or loader.processes:
        return None
    if load is None or not batch_mib or epochs < thresholds.MANY_PASSES or stats.loader_sleeps:
        return None
    reads = (load.file_read_mib_per_s or 0.0) >= thresholds.HEAVY_READ_MIB_PER_S
    cores_needed = stats.batch_ms * max(loader.workers or 0, 1) / stats.busy_ms
    mib = batch_mib * (loader.batches or epoch_steps(report))
    if not reads or cores_needed < load.cores or is_serial_by_lock(stats):
        return None
    if not fits_in_memory(report, mib):
        return None
    summary = (
        f"The {loader.kind} `{loader.name}`{at(loader.place)} reads files in "
        f"each of {epochs} epochs, and {load.cores:g} cores are too few for workers to hide that."
    )
    fix = (
        "If a file gives the same sample each time, read it in a function under "
        "`@keras_gpuwatch.keep_decoded`, and leave whatever is "
        f"random after that. An epoch's batches come to {in_mib(mib)}. "
        f"{trial_tells(report, 'that, and checks that training stays the same')}"
    )
    by_hand = Advice(fix, "keep_decoded", {"remedy": "keep_decoded"})
    return summary, unless_refused(keep_decoded, stats) or by_hand
