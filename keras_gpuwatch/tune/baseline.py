"""Watches the user's fit as it is, for the report from which the trials are chosen."""

import math
import os
import statistics
import time
from dataclasses import replace

from keras_gpuwatch.backends.keras.call import with_batch_hooks
from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.trials import SlowLine
from keras_gpuwatch.tune.live.callbacks import BATCH_HOOKS
from keras_gpuwatch.tune.live.clock import Limits
from keras_gpuwatch.tune.live.fit_runner import Timed
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Failed, Job
from keras_gpuwatch.tune.progress import JobSeconds
from keras_gpuwatch.tune.slow_lines import Tracer, costliest

_MOST_S, _STEPS = 3.0, 24
_CAPTURED_STEPS = (3, 6)


def watch_baseline(job: Job, setup: FitSetup, seconds: float) -> tuple[Report, JobSeconds]:
    """No capture is taken here, since one slows the steps beside it."""
    cut_s = min(2 * _MOST_S, seconds / 10)
    limits = Limits(min(_MOST_S, seconds / 15), cut_s, cut_s / 2, least_steps=_STEPS)
    report, timed = _watched(job, setup, limits, None)
    if not timed.epochs:
        raise Failed("its data has no batches")
    first, later = timed.epochs[0], timed.epochs[1:]
    parts = [job.parts_s(setup, one) for one in later or [first]]
    training_s, validation_s = map(statistics.fmean, zip(*parts, strict=True))
    compiling = [
        max(part.first_s - (part.seconds - part.first_s) / max(part.steps - 1, 1), 0.0)
        for part in (first.training, first.validation)
    ]
    if not later:
        training_s, validation_s = training_s - compiling[0], max(validation_s - compiling[1], 0.0)
    first_step_s = first.training.first_s + first.validation.first_s
    start_s = job.origin.start_s + sum(compiling)
    seconds_of_job = JobSeconds(
        start_s, first_step_s, training_s, validation_s, job.epochs, sum(compiling)
    )
    return _as_the_users(report, job), seconds_of_job


def with_capture(report: Report, job: Job, setup: FitSetup) -> Report:
    """Add what a short capture shows: the slow stage of a pipeline, and time by layer."""
    steps = _CAPTURED_STEPS[1] * report.environment.settings.steps_per_execution
    if not job.runner.is_loop:
        setup = replace(setup, callbacks=()).with_data("validation", None)
    setup = setup.with_step_limit(
        "training", min(steps + 1, job.steps(setup, "training") or steps + 1)
    )
    limits = Limits(0.0, math.inf, math.inf, least_steps=steps + 1)
    captured = _watched(job, setup, limits, (_CAPTURED_STEPS[0], steps))[0]
    inputs = replace(report.inputs, slow_stage=captured.inputs.slow_stage)
    devices = replace(report.devices, host_ops=captured.devices.host_ops)
    return diagnose(
        replace(report, inputs=inputs, devices=devices, layer_times=captured.layer_times)
    )


def slow_lines(report: Report, job: Job, seconds: float) -> tuple[SlowLine, ...]:
    """Workers that are processes are turned off, since only this one can be traced."""
    lost_s = sum(
        filter(None, (report.time_s.input_wait, report.time_s.callbacks, report.time_s.validation))
    )
    is_cheap = lost_s < thresholds.MENTION_SHARE * (
        report.time_s.total - (report.time_s.compile or 0.0)
    )
    loaders = filter(None, (report.inputs.loader, report.inputs.validation_loader))
    in_python = [
        one.kind not in ("tf.data", "arrays") or any(s.calls_python for s in one.stages)
        for one in loaders
    ]
    if (is_cheap and not report.input_wait_is_lower_bound) or not (
        any(in_python) or job.has_own_callbacks
    ):
        return ()
    setup, limits = job.without_workers(), Limits(0.0, seconds / 2, seconds / 4)
    tracer, began = Tracer(), time.monotonic()
    with tracer.on_new_threads(), tracer.on_this_thread():
        traced = job.runner.time(setup, limits).epochs
    traced_s = time.monotonic() - began
    untraced = job.runner.time(setup, limits).epochs
    if not traced or not untraced:
        return ()
    return costliest(
        tracer, traced_s, traced_s * job.full_s(setup, untraced[0]) / job.full_s(setup, traced[0])
    )


def _watched(
    job: Job, setup: FitSetup, limits: Limits, steps: tuple[int, int] | None
) -> tuple[Report, Timed]:
    watch = GPUWatch(
        os.path.join(job.scratch, "logs"), profile_steps=steps, verbose=0, epoch_logs=False
    )
    timed = job.runner.time(setup, limits, watch)
    if watch.report is None:
        raise Failed("it could not be watched")
    return watch.report, timed


def _as_the_users(report: Report, job: Job) -> Report:
    """The advice must be about the user's fit, and not about the way that we ran it."""
    names = tuple(type(one).__name__ for one in with_batch_hooks(job.all_callbacks, *BATCH_HOOKS))
    frequency = job.validation_freq if isinstance(job.validation_freq, int) else None
    settings = replace(report.environment.settings, epochs=job.epochs, batch_callbacks=names)
    settings = settings if job.runner.is_loop else replace(settings, validation_freq=frequency)
    own = job.loader(job.users, "training")
    loader = replace(report.inputs.loader, name=own.name, place=own.place)
    detail = report.time_detail
    steps = job.steps(job.users, "training")
    return diagnose(
        replace(
            report,
            run_dir=None,
            source=job.origin.source,
            environment=replace(report.environment, settings=settings),
            inputs=replace(report.inputs, loader=loader),
            time_detail=replace(detail, first_epoch_steps=detail.first_epoch_steps or steps),
        )
    )
