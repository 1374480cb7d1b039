"""Watches the user's fit as it is, for the report from which the trials are chosen."""

import math
import os
import statistics
from dataclasses import replace

from keras_gpuwatch.backends.keras.call import with_batch_hooks
from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record import timing
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.tune.live.call_time import whole_time
from keras_gpuwatch.tune.live.callbacks import BATCH_HOOKS
from keras_gpuwatch.tune.live.clock import Limits
from keras_gpuwatch.tune.live.fit_runner import Timed
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Failed, Job
from keras_gpuwatch.tune.live.look import looked_at
from keras_gpuwatch.tune.progress import SearchProgress

_MOST_S = 1.5  # after which the next end of an epoch ends it. One epoch may last twice as long.
_LEAST_STEPS = 24
_CAPTURED_STEPS = (3, 6)


def watch(job: Job, seconds: float) -> SearchProgress:
    """Watch a few seconds of the fit. No capture is taken, since one slows the steps beside it."""
    setup, cut_s = job.setup(), min(2 * _MOST_S, seconds / 10)
    limits = Limits(cut_s / 2, cut_s, cut_s / 2, least_steps=_LEAST_STEPS)
    report, timed = _watched(job, setup, limits, None)
    if not timed.epochs:
        raise Failed("its data has no batches")
    first = timed.epochs[0]
    return SearchProgress(
        report=_as_the_users(report, job),
        time=whole_time(job, setup, timed),
        parts_s=_parts_s(job, setup, timed),
        first_steps_s=first.training.first_s + first.validation.first_s,
        epochs=job.epochs,
        logs=timed.logs,
        sites=job.origin.sites,
        log_dir=job.log_dir,
    )


def looked_closer(job: Job, report: Report, is_asked: bool) -> Report:
    """Add what the fixes need to know. A capture is taken only if the input may be mended."""
    stages = report.inputs.loader.stages
    waits = is_asked or any(finding.id == "input_bound" for finding in report.findings)
    has_filter = any(stage.kind == "Filter" for stage in stages)
    if waits and (has_filter or sum(bool(stage.ops) for stage in stages) > 1):
        with ignoring(Exception):
            report = with_capture(report, job)
    return diagnose(looked_at(job, report))


def with_capture(report: Report, job: Job) -> Report:
    """Add what a short capture shows: the slow stage of a pipeline, and time by layer."""
    steps = _CAPTURED_STEPS[1] * report.environment.settings.steps_per_execution
    setup = job.setup()
    if not job.runner.is_loop:
        setup = replace(setup, callbacks=()).with_data("validation", None)
    limit = min(steps + 1, job.steps(setup, "training") or math.inf)
    setup = setup.with_step_limit("training", int(limit))
    limits = Limits(0.0, math.inf, math.inf, least_steps=steps + 1)
    captured = _watched(job, setup, limits, (_CAPTURED_STEPS[0], steps))[0]
    inputs = replace(report.inputs, slow_stage=captured.inputs.slow_stage)
    devices = replace(report.devices, host_ops=captured.devices.host_ops)
    inside = {"layer_times": captured.layer_times, "costly_ops": captured.costly_ops}
    return diagnose(replace(report, inputs=inputs, devices=devices, **inside))  # type: ignore[arg-type]


def _watched(
    job: Job, setup: FitSetup, limits: Limits, steps: tuple[int, int] | None
) -> tuple[Report, Timed]:
    log_dir = os.path.join(job.scratch, "logs")
    watcher = GPUWatch(log_dir, profile_steps=steps, verbose=0, epoch_logs=False)
    timed = job.runner.time(setup, limits, watcher)
    if watcher.report is None:
        raise Failed("it could not be watched")
    return watcher.report, timed


def _parts_s(job: Job, setup: FitSetup, timed: Timed) -> dict[Data, float]:
    """Return what the training and the validation of a full epoch take, once compiled."""
    first, later = timed.epochs[0], timed.epochs[1:]
    each = [job.parts_s(setup, epoch) for epoch in later or [first]]
    training_s, validation_s = map(statistics.fmean, zip(*each, strict=True))
    if not later:
        training_s -= first.training.starting_s
        validation_s -= first.validation.starting_s
    return {"training": max(training_s, 1e-6), "validation": max(validation_s, 0.0)}


def _as_planned(report: Report, job: Job) -> timing.Progress | None:
    """Return how far the baseline got in the user's own plan, from which a forecast is made."""
    progress, steps = report.progress, job.steps(job.users, "training")
    if progress is None or not job.epochs or not steps or progress.ended_epochs > job.epochs:
        return None
    if progress.ended_steps < steps:  # its one epoch was cut short
        return timing.Progress(job.epochs, steps, progress.validates)
    return replace(progress, planned_epochs=job.epochs)


def _as_the_users(report: Report, job: Job) -> Report:
    """Make the report one of the user's fit, and not of the way that we ran it."""
    in_steps = with_batch_hooks(job.all_callbacks, *BATCH_HOOKS)
    settings = replace(
        report.environment.settings,
        epochs=job.epochs,
        batch_callbacks=tuple(type(callback).__name__ for callback in in_steps),
    )
    if not job.runner.is_loop:
        frequency = job.validation_freq if isinstance(job.validation_freq, int) else None
        settings = replace(settings, validation_freq=frequency)
    own = job.loader(job.users, "training")
    loader = replace(report.inputs.loader, name=own.name, place=own.place)
    steps = report.time_detail.first_epoch_steps or job.steps(job.users, "training")
    return diagnose(
        replace(
            report,
            run_dir=None,
            progress=_as_planned(report, job),
            forecast=None,
            source=job.origin.source,
            environment=replace(report.environment, settings=settings),
            inputs=replace(report.inputs, loader=loader),
            time_detail=replace(report.time_detail, first_epoch_steps=steps),
        )
    )
