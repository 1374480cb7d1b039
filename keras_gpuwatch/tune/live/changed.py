"""Applies changes to a live pipeline, loader or model. The user's own objects are only read."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.tune.live.fit_setup import FitSetup, is_indexed, is_pipeline
from keras_gpuwatch.tune.live.variants import CannotApply


def changed(setup: FitSetup, changes: Sequence[Change], scratch: str) -> FitSetup:
    """A setup with those changes, and with data of its own: no cache or shuffle is shared."""
    for which in setup.parts:
        own = [one for one in changes if getattr(one, "data", "training") == which]
        setup = _with_own_data(setup, which, own, scratch)
    return functools.reduce(_with_arguments, changes, setup)


def _with_own_data(setup: FitSetup, which: Data, changes: list[Change], scratch: str) -> FitSetup:
    data = setup.data(which)
    workers = next((one for one in changes if isinstance(one, kinds.Workers)), None)
    size = next((one.size for one in changes if isinstance(one, kinds.BatchSize)), None)
    if is_pipeline(data):
        from keras_gpuwatch.tune.live.rebuild import with_changes

        return setup.with_data(which, with_changes(data, changes, scratch))
    if is_a(data, "torch", "DataLoader"):
        from keras_gpuwatch.backends.torch import loaders

        data = loaders.with_workers(data, workers.count if workers else data.num_workers)
        if size and data.batch_size is None:
            raise CannotApply("this loader makes its own batches")
        return setup.with_data(which, loaders.with_batch_size(data, size) if size else data)
    if is_indexed(data) and workers:
        values = {"workers": workers.count, "use_multiprocessing": workers.processes}
        values |= {"max_queue_size": workers.queue} if workers.queue else {}
        if not is_a(data, "keras", "PyDataset"):  # Keras 2
            return setup.with_arguments(**values)
        data = copy.copy(data)
        for name, value in values.items():
            setattr(data, name, value)
        return setup.with_data(which, data)
    return setup.with_arguments(batch_size=size) if size else setup


def _with_arguments(setup: FitSetup, change: Change) -> FitSetup:
    def varied(**values: Any) -> FitSetup:
        return replace(setup, variant=setup.variant._replace(**values))

    match change:
        case kinds.Workers(torch_threads=threads, builds_first=builds_first):
            builds_first |= setup.builds_first
            return replace(
                setup, torch_threads=threads or setup.torch_threads, builds_first=builds_first
            )
        case kinds.ValidationBatch(size):
            return setup.with_arguments(validation_batch_size=size)
        case kinds.BatchSize(factor=factor):
            steps = setup.step_limit("training")
            setup = setup.with_step_limit("training", steps and max(steps // factor, 1))
            return replace(setup, batch_factor=factor)
        case kinds.Compile(jit):
            return varied(compiled=True, jit_compile=jit)
        case kinds.StepsPerExecution(count):
            return varied(steps_per_execution=count)
        case kinds.Policy(name):
            return varied(policy=name)
        case kinds.WithoutCallback(name):
            kept = (one for one in setup.callbacks if type(one).__name__ != name)
            return replace(setup, callbacks=tuple(kept))
    return setup
