"""One side of `verify`, in the script's process: it times the fit, and then observes it."""

import math
import pickle
import time
from dataclasses import replace
from pathlib import Path

from keras_gpuwatch.backends.devices import look
from keras_gpuwatch.backends.registry import devices_for
from keras_gpuwatch.record.observation import Observation
from keras_gpuwatch.tune.live.clock import Epoch, Limits, OutOfTime
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.job import Failed, Job, clause_of
from keras_gpuwatch.tune.observe.observer import Observer
from keras_gpuwatch.tune.observe.streams import pass_steps, with_remade_batch
from keras_gpuwatch.tune.orders import Order
from keras_gpuwatch.tune.side_result import JobTime, SideResult

_REFERENCE = "reference.pickle"
_LEAST_EPOCHS = 4  # two that happen only once, and two that stand for the rest


def run_side(job: Job, order: Order) -> SideResult:
    """Timing comes first, while every cache is as cold as the real run finds it."""
    assert isinstance(job.runner, FitRunner)
    job.runner.variants.keep_functions()
    timed, step_s = _time(job, order.seconds / 10)
    observation = _observe(job, order, step_s) if order.observes else None
    return SideResult(timed, observation, job.origin.source.place, job.notes())


def _time(job: Job, seconds: float) -> tuple[JobTime, float]:
    setup, planned = job.users, job.epochs or 1
    least = min(planned, _LEAST_EPOCHS)
    limits = Limits(seconds, seconds / 2, seconds / 4, least_epochs=least, most_epochs=planned)
    timed = job.runner.time(setup, limits)
    if not timed.epochs:
        raise Failed("its data has no batches")
    first, *later = timed.epochs
    is_long = {
        "training": first.training.step_s is not None,
        "validation": first.validation.step_s is not None,
    }
    short = Limits(0.0, limits.cut_s / 3, limits.cut_s / 6)
    if any(is_long.values()):
        later = later or [epoch for _ in range(2) for epoch in job.runner.time(setup, short).epochs]
        first = _at_slower_pace(first, later[0]) if later else first
    cold = [job.full_s(setup, one) for one in later]
    warm, full, filling = cold, job.with_full_caches(job.setup(), is_long), 1.0  # type: ignore[arg-type]
    if planned > 1 and job.stands_in_for_cache:
        # The slowest has warmed up, or has waited for the iterator of the one before it.
        timings = (job.runner.time(full, short).epochs[-1] for _ in range(4))
        warm = sorted(job.full_s(full, one) for one in timings)[:-1]
        passes = (pass_steps(job.loader(setup, "training")) or 0) / (
            job.steps(setup, "training") or math.inf
        )
        filling = min(max(passes, 1.0), planned) if passes < math.inf else 1.0
    once_s = job.origin.start_s + timed.outside_s + job.full_s(setup, first)
    once_s += (filling - 1) * (sum(cold) / len(cold) if cold else 0.0)
    if warm is cold and len(timed.epochs) > 2:
        # The second epoch waits for the first one's iterator, and that wait grows with its age.
        once_s, warm, filling = once_s + cold[0], cold[1:], 2.0
    is_known = not is_long["training"] or job.steps(setup, "training") is not None
    steady = later[-1].training if later else first.training
    step_s = steady.step_s or (steady.seconds - steady.first_s) / max(steady.steps - 1, 1)
    ran_all = len(timed.epochs) == planned and not any(is_long.values())
    return JobTime(once_s, tuple(warm), planned - filling, is_known, ran_all), step_s


def _at_slower_pace(first: Epoch, later: Epoch) -> Epoch:
    """Queues fill while the step compiles, which flatters the steps just after that."""
    if first.training.step_s is None or later.training.step_s is None:
        return first
    return replace(
        first,
        training=replace(first.training, step_s=max(first.training.step_s, later.training.step_s)),
    )


def _observe(job: Job, order: Order, step_s: float) -> Observation:
    file, deadline = (
        Path(order.scratch, _REFERENCE),
        time.monotonic() + order.seconds + 100 * step_s,
    )
    if order.observes == "before":
        devices = devices_for(job.adapter.name)
        placement = devices and look(devices, job.model, stepped=True)
        reference = Observer.reference_for(step_s, bool(placement and placement.on_gpu))
    else:
        reference = pickle.loads(file.read_bytes())
    observer = Observer(job, reference, order.seconds / 30)
    try:
        if order.observes == "before":
            found = observer.original(deadline)
        else:
            found = observer.changed((), deadline) if reference.seen else observer.settings()
        return replace(
            found, training=found.training and with_remade_batch(job, found.training, deadline)
        )
    except OutOfTime:
        return replace(observer.settings(), obstacle="the time ran out. Allow more seconds")
    except Exception as error:  # noqa: BLE001
        why = f"the batches could not be compared: {clause_of(error)}"
        return replace(observer.settings(), obstacle=why)
    finally:
        if order.observes == "before":
            file.write_bytes(pickle.dumps(reference))
