"""Applies changes to a live pipeline, loader or model. The user's own objects are only read."""

import copy
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.keeping import keep_decoded
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.tune.live.callbacks import is_stock
from keras_gpuwatch.tune.live.fit_setup import FitSetup, is_indexed, is_pipeline
from keras_gpuwatch.tune.live.kept_readers import KeptReaders, defined
from keras_gpuwatch.tune.live.variants import CannotApply

C = TypeVar("C", bound=Change)


def changed(setup: FitSetup, changes: Sequence[Change], scratch: str) -> FitSetup:
    """Return a setup with those changes, whose data shares no cache or shuffle with others."""
    for which in setup.parts:
        own = [change for change in changes if _is_for(change, which)]
        setup = _with_own_data(setup, which, own, scratch)
    kept = [change for change in changes if isinstance(change, kinds.KeepDecoded)]
    if readers := [reader for change in kept for reader in change.readers]:
        folder = _new_folder(scratch) if any(change.folder for change in kept) else None
        setup = replace(setup, variant=setup.variant._replace(readers=KeptReaders(readers, folder)))
    return functools.reduce(_with_arguments, changes, setup)


def _new_folder(scratch: str) -> str:
    return os.path.join(scratch, os.urandom(4).hex())


def _is_for(change: Change, which: Data) -> bool:
    return getattr(change, "data", "training") == which


def _with_own_data(setup: FitSetup, which: Data, changes: list[Change], scratch: str) -> FitSetup:
    data = setup.data(which)
    if is_pipeline(data):
        from keras_gpuwatch.tune.live.rebuild import with_changes

        data = functools.reduce(_with_less_padding, changes, with_changes(data, changes, scratch))
        return setup.with_data(which, data)
    workers = _first(kinds.Workers, changes)
    batch = _first(kinds.BatchSize, changes)
    if is_a(data, "torch", "DataLoader"):
        return setup.with_data(which, _data_loader(data, workers, batch))
    kept = _first(kinds.KeepDecoded, changes)
    if kept and not kept.readers:
        data = keep_decoded(copy.copy(data), folder=_new_folder(scratch) if kept.folder else None)
        setup = setup.with_data(which, data)
    if is_indexed(data) and workers:
        return _with_workers(setup, which, workers)
    return setup.with_arguments(batch_size=batch.size) if batch else setup


def _first(kind: type[C], changes: list[Change]) -> C | None:
    return next((change for change in changes if isinstance(change, kind)), None)


def _data_loader(loader: Any, workers: kinds.Workers | None, batch: kinds.BatchSize | None) -> Any:
    from keras_gpuwatch.backends.torch import loaders

    loader = loaders.with_workers(loader, workers.count if workers else loader.num_workers)
    if batch is None:
        return loader
    if loader.batch_size is None:
        raise CannotApply("this loader makes its own batches")
    return loaders.with_batch_size(loader, batch.size)


def _with_workers(setup: FitSetup, which: Data, workers: kinds.Workers) -> FitSetup:
    values = {"workers": workers.count, "use_multiprocessing": workers.processes}
    if workers.queue:
        values["max_queue_size"] = workers.queue
    if not is_a(setup.data(which), "keras", "PyDataset"):  # Keras 2
        return setup.with_arguments(**values)
    data = copy.copy(setup.data(which))
    for name, value in values.items():
        setattr(data, name, value)
    return setup.with_data(which, data)


def _with_less_padding(dataset: Any, change: Change) -> Any:
    import tensorflow as tf

    from keras_gpuwatch.tune.live.rebuild import with_sequence_length

    if isinstance(change, kinds.TrimPadding):
        trim = defined(change.function("trim_padding", "tf"), __file__, {"tf": tf})
        return dataset.map(tf.autograph.experimental.do_not_convert(trim))
    if isinstance(change, kinds.SequenceLength):
        return with_sequence_length(dataset, change.length)
    return dataset


def _with_arguments(setup: FitSetup, change: Change) -> FitSetup:
    """Return the setup with what a change does to the model, or to the arguments of `fit`."""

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
        case kinds.AsyncCheckpoint():
            return replace(setup, callbacks=_with_background_checkpoints(setup.callbacks))
        case kinds.WithoutCallback(name):
            kept = (each for each in setup.callbacks if type(each).__name__ != name)
            return replace(setup, callbacks=tuple(kept))
    return setup


def _with_background_checkpoints(callbacks: tuple[Any, ...]) -> tuple[Any, ...]:
    from keras_gpuwatch.callbacks.background_checkpoint import SUFFIXES, BackgroundCheckpoint

    if own := [type(callback).__name__ for callback in callbacks if not is_stock(callback)]:
        raise CannotApply(f"the callback `{own[0]}` might read a checkpoint before it is complete")
    twins = []
    for callback in callbacks:
        if type(callback).__name__ == "ModelCheckpoint":
            if not str(callback.filepath).endswith(SUFFIXES):
                raise CannotApply(
                    "the legacy `.h5` format cannot be written in the background. Save as "
                    "`.keras` or `.weights.h5`, and try again"
                )
            callback = copy.copy(callback)
            callback.__class__ = BackgroundCheckpoint
        twins.append(callback)
    return tuple(twins)
