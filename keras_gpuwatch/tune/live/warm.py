"""Stands in for data that is kept already, where an epoch is too long to fill it in."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.keeping import images
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.fit_setup import FitSetup

if TYPE_CHECKING:
    from keras_gpuwatch.tune.live.job import Job

_BATCHES = 4  # that stand for all
_NOMINAL_STEPS = 1000  # for an epoch whose length cannot be known


def warmed(job: "Job", setup: FitSetup, which: Data) -> FitSetup | None:
    """The same epoch, in which a few batches that are kept already come round again and again.

    None if that data keeps nothing, or has no slice to take.
    """
    data, steps = setup.data(which), job.steps(setup, which) or _NOMINAL_STEPS
    if fit_setup.is_pipeline(data):
        return _pipeline(job, setup, which, steps)
    readers = setup.variant.readers
    if readers is None and not (images.keras_of_iterator(data) and images.is_kept(data)):
        return None
    with readers.in_use() if readers else contextlib.nullcontext():
        if fit_setup.is_indexed(data):
            period = min(_BATCHES, fit_setup.length_of(data) or _BATCHES)
            for index in range(period):
                data[index]
            return setup.with_data(which, fit_setup.view_of(job.model, data, steps, period))
        if is_a(data, "torch", "DataLoader") and data.batch_size:
            return setup.with_data(which, _data_loader(data, steps))
    return None


def _pipeline(job: "Job", setup: FitSetup, which: Data, steps: int) -> FitSetup | None:
    if not any(stage.kind == "Cache" for stage in job.loader(setup, which).stages):
        return None
    size = job.batch_size(which) * setup.batch_factor
    short = fit_setup.shortened(setup, which, job.model, 2 * _BATCHES * size, size)
    data = (short or setup).data(which)
    for _ in data.take(4 * _BATCHES):
        pass
    return setup.with_data(which, data.repeat()).with_step_limit(which, steps)


def _data_loader(loader: Any, steps: int) -> Any:
    from keras_gpuwatch.backends.torch.loaders import with_workers

    batches = list(itertools.islice(loader.batch_sampler, _BATCHES))
    for index in itertools.chain(*batches):
        loader.dataset[index]
    twin = with_workers(loader, loader.num_workers)
    vars(twin)["batch_sampler"] = list(itertools.islice(itertools.cycle(batches), steps))
    return twin
