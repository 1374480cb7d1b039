"""Mistakes in the data that change what is trained, whatever time they cost."""

import math
from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.changes.stages import stage_name
from keras_gpuwatch.diagnosis.facts import at
from keras_gpuwatch.record.inputs import Loader, Stage
from keras_gpuwatch.record.report import Report


def validation_leak(report: Report) -> Iterator[Cause]:
    """Find validation data that overlaps the training data.

    Both pipelines begin alike, and are split only after a shuffle that draws anew.
    """
    training, validation = report.inputs.loader, report.inputs.validation_loader
    split = _split_after_shuffle(training)
    other = _split_after_shuffle(validation) if validation else None
    if split is None or other is None or split[:-1] != other[:-1]:
        return
    if {split[-1].kind, other[-1].kind} != {"Take", "Skip"}:
        return
    yield Cause(
        "validation_leak",
        "The data is split with `take` and `skip` after a `shuffle` that has a new order for each "
        "pass. So samples cross the split, and validation scores some that were trained on.",
        Advice(
            "Split the files or rows before you shuffle, or give that `shuffle` "
            "`reshuffle_each_iteration=False` and shuffle the training part again after the split. "
            "If a Keras helper shuffles, use its `validation_split` and `subset`. Validation's "
            "figures may then get worse, as they become true."
        ),
        cost=Cost.FAULT,
    )


def _split_after_shuffle(loader: Loader) -> tuple[Stage, ...] | None:
    """Return the stages up to the first `take` or `skip`, if a new order is drawn before it."""
    reshuffled = False
    for position, stage in enumerate(loader.stages):
        if stage.kind in ("Take", "Skip"):
            return loader.stages[: position + 1] if reshuffled else None
        reshuffled = bool(reshuffled or stage.reshuffles) and stage.kind != "Cache"
    return None


def cached_randomness(report: Report) -> Iterator[Cause]:
    """Find a `cache` behind a stage that draws random numbers."""
    stages = report.inputs.loader.stages
    samples = report.inputs.samples
    if report.kind != "fit" or (report.environment.settings.epochs or 1) < 2:
        return
    for position, stage in enumerate(stages):
        is_cached = any(later.kind == "Cache" for later in stages[position + 1 :])
        if stage.draws and is_cached:
            summary = f"A `cache` follows {stage_name(stage)}, which draws random numbers, "
            summary += "so later epochs get the first one's draws again."
            if samples and samples.each_epoch == "same":
                summary += " The second epoch's samples were indeed the first's."
            advice = Advice(
                "If that stage augments, move it behind the `cache`. Each epoch then gets new "
                "variations, which changes what is learned and takes more time."
            )
            yield Cause("cached_randomness", summary, advice, cost=Cost.FAULT)
            return


def data_ran_out(report: Report) -> Iterator[Cause]:
    """Find an epoch that got far fewer steps than `steps_per_epoch` asks for.

    Keras 3 goes on where the last epoch stopped, and ends an epoch when the data does.
    """
    asked = report.environment.settings.steps_per_epoch
    progress = report.progress
    if not asked or progress is None:
        return
    # The last epoch that ended may have been stopped by a callback.
    lengths = progress.epoch_steps[: report.time_detail.epochs - 1]
    if progress.epoch_steps[1:] and not any(progress.epoch_steps[1:]):
        lengths = progress.epoch_steps
    short = next((n for n, steps in enumerate(lengths) if n and steps < asked / 2), None)
    if short is None or lengths[0] < asked:
        return
    fix = "Remove `steps_per_epoch`, so that each epoch is one pass over the data."
    if report.inputs.loader.kind == "generator":
        fix = "Have the generator start over when it ends, with `while True:` around its body."
    yield Cause(
        "data_ran_out",
        f"Epoch {short + 1} ran only {lengths[short]:,} of the {asked:,} steps that "
        f"`steps_per_epoch`{at(report.source.place)} asks for: it got what the epoch before had "
        "left of the data.",
        Advice(f"{fix} The same `epochs` then train more, and take longer."),
        cost=Cost.FAULT,
        evidence={"epoch_steps": list(progress.epoch_steps)},
    )


def repeated_samples(report: Report) -> Iterator[Cause]:
    """Find a loader that gives the same samples several times in one epoch.

    The steps of a pipeline with a `repeat` are judged by `extra_passes`, from its counts.
    """
    samples, loader = report.inputs.samples, report.inputs.loader
    if samples is None or samples.batches < thresholds.LEAST_STEPS or loader.stages:
        return
    if samples.distinct < 2 or samples.distinct > (1 - thresholds.REPEATED_SHARE) * samples.read:
        return
    summary = (
        f"Of the {samples.read:,} samples that were read in the first epoch, only "
        f"{samples.distinct:,} differ."
    )
    steps = report.environment.settings.steps_per_epoch
    workers = loader.workers or 0
    batches_repeat = samples.distinct_batches <= (1 - thresholds.REPEATED_SHARE) * samples.batches
    is_one_batch = samples.distinct_batches < 3
    cost = Cost.FAULT
    if loader.processes and workers > 1 and batches_repeat and not is_one_batch:
        summary += f" Whole batches come again, and {workers} worker processes make them."
        fix = (
            "Forked workers all start from the same `np.random` seed: draw from an "
            "`np.random.default_rng()` that is made for each batch."
        )
        if loader.is_stream:
            fix = "Each worker runs all of `__iter__`: split the stream by `get_worker_info()`."
    elif steps == samples.distinct and not is_one_batch:
        summary += " `steps_per_epoch` is that number of samples, but it counts batches."
        whole = math.ceil(samples.distinct * samples.batches / samples.read)
        fix = (
            f"Pass `steps_per_epoch={whole}`. An epoch is then one pass, so the same `epochs` "
            "train less: raise them if the loss is still falling."
        )
    elif is_one_batch and loader.kind not in ("PyDataset", "DataLoader"):
        return  # one batch over and over is a test of the model
    else:
        cost = Cost.REMARK
        fix = (
            f"Unless that is meant, check how `{loader.name}`{at(loader.place)} picks its samples."
        )
    evidence = {"read": samples.read, "distinct": samples.distinct}
    yield Cause("repeated_samples", summary, Advice(fix), cost=cost, evidence=evidence)
