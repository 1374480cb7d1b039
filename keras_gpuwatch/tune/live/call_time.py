"""Times one Keras call briefly, and works out what it would take in full."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live.callbacks import callback_for
from keras_gpuwatch.tune.live.clock import Epoch, EpochPart, Limits, Meter
from keras_gpuwatch.tune.live.fit_runner import FitRunner, Timed
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import NOMINAL_STEPS, Failed, Job
from keras_gpuwatch.tune.live.warm import with_full_caches
from keras_gpuwatch.tune.measurement import CallTime

_LEAST_EPOCHS = 4  # two that happen only once, and two that stand for the rest
_LEAST_WINDOW_S, _MOST_WINDOW_S = 0.5, 2.0
_SHORT_RUNS = 2  # that stand for the later epochs, where an epoch is too long to run whole


@dataclass(frozen=True)
class TimedFit:
    time: CallTime
    step_s: float
    logs: dict[str, Any]  # as its last epoch's end had them


def time_fit(job: Job, window_s: float, has_been_read: bool) -> TimedFit:
    """Time the user's fit as it is, on its own objects.

    Args:
        window_s: How long an epoch may last before it is cut short.
        has_been_read: Whether an earlier fit had this data, and so would have filled its caches.
    """
    assert isinstance(job.runner, FitRunner)
    planned = job.epochs or 1
    limits = Limits(
        seconds=window_s / 2,
        cut_s=window_s,
        validation_cut_s=window_s / 2,
        least_epochs=min(planned, _LEAST_EPOCHS),
        most_epochs=planned,
        enough_s=2 * window_s,
    )
    with job.runner.variants.with_models_functions():
        timed = job.runner.time(job.users, limits)
        if not timed.epochs:
            raise Failed("its data has no batches")
        taken = whole_time(job, job.users, timed)
        if cut := cut_parts(timed.epochs[0]):
            taken = _with_later_epochs(job, taken, timed, cut, window_s / 3)
    if has_been_read and taken.later_s:
        taken = replace(taken, first_s=())
    return TimedFit(taken, timed.epochs[-1].training.pace_s, timed.logs)


def whole_time(job: Job, setup: FitSetup, timed: Timed) -> CallTime:
    """Scale each epoch that was timed to its full length, and set the compiling apart."""
    first = timed.epochs[0]
    compile_s = first.training.starting_s + first.validation.starting_s
    epochs_s = [job.full_s(setup, epoch) for epoch in timed.epochs]
    epochs_s[0] = max(epochs_s[0] - compile_s, epochs_s[0] / 1000)
    # The second epoch waits for the first one's iterator, and that wait grows with its age.
    once = 2 if len(epochs_s) > 2 else 1
    cut, steps = cut_parts(first), job.steps_to_time(setup, "training")
    return CallTime(
        start_s=timed.outside_s + compile_s,
        first_s=tuple(epochs_s[:once]),
        later_s=tuple(epochs_s[once:]),
        steps=steps or NOMINAL_STEPS,
        is_known="training" not in cut or steps is not None,
        ran_all=len(epochs_s) == job.epochs and not cut,
    )


def cut_parts(epoch: Epoch) -> set[Data]:
    """Return which of an epoch's training and validation were cut short."""
    parts: dict[Data, EpochPart] = {"training": epoch.training, "validation": epoch.validation}
    return {which for which, part in parts.items() if part.step_s is not None}


def time_pass(
    method: Callable[..., Any],
    model: Any,
    arguments: dict[str, Any],
    cut_s: float,
    on_step: Callable[[], None],
) -> tuple[Any, CallTime]:
    """Run `evaluate` or `predict`, and return its result and what it would take in full.

    Args:
        cut_s: After which it is cut short.
    """
    meter = Meter(Limits(0.0, cut_s, cut_s, expects_cut=False), queued=0, settle=lambda: None)
    each = int(getattr(model, "steps_per_execution", None) or 1)

    def step_begins() -> None:
        on_step()
        if meter.step_begins(each):
            vars(model).update(stop_evaluating=True, stop_predicting=True)

    timer = callback_for(model, on_test_batch_begin=step_begins, on_predict_batch_begin=step_begins)
    callbacks = arguments.get("callbacks")
    if not isinstance(callbacks, keras_of(model).callbacks.CallbackList):
        callbacks = [*filter(None, leaves(callbacks or [])), timer]
    began = time.monotonic()
    with options.suspended():
        result = method(model, **{**arguments, "callbacks": callbacks})
    vars(model).update(stop_evaluating=False, stop_predicting=False)
    planned_steps = (getattr(timer, "params", None) or {}).get("steps") or 0
    rest_s = max(meter.end().rest_s(planned_steps), 0.0)
    return result, CallTime(first_s=(time.monotonic() - began + rest_s,), ran_all=not rest_s)


def window_of(seconds: float, fit_number: int = 1) -> float:
    """Return how long to time one epoch.

    Timings differ more between two runs than within one, so many short runs say more than a few
    long ones. Each further fit of a run gets less, or a script of many would outlast the limit.

    Args:
        seconds: All that the command may take.
        fit_number: Counts the fits that this run times, from 1.
    """
    return max(min(seconds / 12, _MOST_WINDOW_S) / fit_number, _LEAST_WINDOW_S)


def _with_later_epochs(
    job: Job, taken: CallTime, timed: Timed, cut: set[Data], window_s: float
) -> CallTime:
    """Time the epochs after one that was cut short, and so has filled no cache."""
    limits = Limits(0.0, window_s, window_s / 2)
    first_s, cold_s = taken.first_s, taken.later_s
    if len(timed.epochs) == 1:
        cold_s = _short_runs(job, job.users, limits, _SHORT_RUNS)
        # Queues fill while the step compiles, which flatters the steps just after that.
        first_s = (max(first_s[0], min(cold_s, default=0.0)),)
    warm = None
    if (job.epochs or 1) > 1:
        warm = with_full_caches(job, job.setup(), cut)
    if warm is None:
        return replace(taken, first_s=first_s, later_s=cold_s)
    # The first run of the stand-in is not counted, since it still warms up. Where its epoch is
    # short enough to run whole, a second one shows what lies between two, which then matters.
    warm_s = _short_runs(job, warm, replace(limits, least_epochs=2), 1 + _SHORT_RUNS)[1:]
    filling = _epochs_to_fill(job)
    first_s += (statistics.fmean(cold_s or first_s),) * (filling - len(first_s))
    return replace(taken, first_s=first_s[:filling], later_s=warm_s)


def _short_runs(job: Job, setup: FitSetup, limits: Limits, count: int) -> tuple[float, ...]:
    """Run the fit that many times, and return what each run's last epoch would take in full."""
    runs = [job.as_later_epochs(job.runner.time(setup, limits).epochs) for _ in range(count)]
    return tuple(job.full_s(setup, epochs[-1]) for epochs in runs if epochs)


def _epochs_to_fill(job: Job) -> int:
    """Return the epochs in one pass over the data. With `steps_per_epoch` there may be several."""
    steps, pass_steps = job.steps(job.users, "training"), job.pass_steps()
    if not steps or not pass_steps or pass_steps == math.inf:
        return 1
    return max(round(pass_steps / steps), 1)
