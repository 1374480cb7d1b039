"""Stands in for a full cache of any kind, where an epoch is too long to fill it in."""

import contextlib
import itertools
import time
from collections.abc import Collection, Sequence
from typing import Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.keeping.store import Store
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import FEW_BATCHES, NOMINAL_STEPS, Job


def with_full_caches(job: Job, setup: FitSetup, long_parts: Collection[Data]) -> FitSetup | None:
    """Have a few batches that are already kept stand for all, in an epoch of the same length.

    Return None if that applies to neither the training nor the validation data.
    """
    warm = None
    for which in setup.parts:
        if fit_setup.is_pipeline(setup.data(which)):
            if which in long_parts or setup.step_limit(which):
                warm = _with_short_cache(job, warm or setup, which) or warm
        elif which in long_parts and (steps := job.steps(setup, which)):
            kept = with_kept_files(warm or setup, which, job.model, steps)
            warm = kept or _with_remembered_batches(job, warm or setup, which, steps) or warm
    return warm


def _with_short_cache(job: Job, setup: FitSetup, which: Data) -> FitSetup | None:
    """Fill a pipeline's cache from the start of its source alone, and repeat that."""
    if not any(stage.kind == "Cache" for stage in job.loader(setup, which).stages):
        return None
    size = job.batch_size(which) * setup.batch_factor
    short = fit_setup.shortened(setup, which, job.model, 2 * FEW_BATCHES * size, size)
    if short is None:
        return None
    data = short.data(which)
    for _ in data.take(4 * FEW_BATCHES):
        pass
    steps = job.steps_to_time(setup, which) or NOMINAL_STEPS
    return setup.with_data(which, data.repeat()).with_step_limit(which, steps)


def _with_remembered_batches(job: Job, setup: FitSetup, which: Data, steps: int) -> FitSetup | None:
    """Repeat the first batches of a loader that is much quicker to make a batch a second time."""
    data = setup.data(which)
    # What a worker process keeps ends with its epoch.
    if not fit_setup.is_indexed(data) or setup.workers(which)[1]:
        return None

    def making_s(index: int) -> float:
        began = time.perf_counter()
        data[index]
        return time.perf_counter() - began

    last = (fit_setup.length_of(data) or 1) - 1
    first_s, again_s = (max(making_s(last // 3), making_s(last // 2)) for _ in range(2))
    if again_s >= 0.75 * first_s:
        return None
    for index in range(min(FEW_BATCHES, last)):
        data[index]
    return setup.with_data(which, fit_setup.view_of(job.model, data, steps, FEW_BATCHES))


def with_kept_files(setup: FitSetup, which: Data, model: Any, steps: int) -> FitSetup | None:
    """Return the same epoch, in which a few batches whose files are kept come round again.

    Return None if that loader keeps nothing, or has no slice to take.
    """
    data, readers = setup.data(which), setup.variant.readers
    with readers.in_use() if readers else contextlib.nullcontext():
        if fit_setup.is_indexed(data):
            period = min(FEW_BATCHES, fit_setup.length_of(data) or FEW_BATCHES)
            if _fill(data, range(period)):
                return setup.with_data(which, fit_setup.view_of(model, data, steps, period))
        elif is_a(data, "torch", "DataLoader") and data.batch_size and fit_setup.length_of(data):
            from keras_gpuwatch.backends.torch.loaders import with_workers

            batches = list(itertools.islice(data.batch_sampler, FEW_BATCHES))
            if _fill(data.dataset, list(itertools.chain(*batches))):
                twin = with_workers(data, data.num_workers)
                vars(twin)["batch_sampler"] = list(
                    itertools.islice(itertools.cycle(batches), steps)
                )
                return setup.with_data(which, twin)
    return None


def _fill(items: Any, indices: Sequence[int]) -> bool:
    """Make those items, if the first one shows that they come from a store."""
    lookups = Store.lookups
    for index in indices:
        if index is None:  # a stream has no indices
            return False
        items[index]
        if Store.lookups == lookups:
            return False
    return True
