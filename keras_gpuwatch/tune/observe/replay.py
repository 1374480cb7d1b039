"""Makes a few batches one by one from fixed seeds, so that two versions get the same random draws.

A loader with an index is asked for batches from all over its data, in epochs from all over the fit.
"""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.randomness import seed_globally
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.observation import Pass
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.remembered import Remembered
from keras_gpuwatch.tune.observe.sketch import on_host, pass_of, sketch

_LEAST_BATCHES = 3
_MOST_BATCHES = 64
_MOST_EPOCHS = 200


def sources_of(setup: FitSetup, which: Data) -> list[Any]:
    """Return the arguments of `fit` that decide the samples of one part of the data."""
    data = setup.data(which)
    if isinstance(data, Remembered):
        data = data.source
    names = ["validation_split"]
    if which == "training" or data is None:
        names += ["y", "sample_weight", "class_weight"]
    if data is None:
        data = setup.data("training")
    return [data, *(setup.arguments.get(name) for name in names)]


def batches_for(seconds: float, batch_s: float) -> int:
    """Return how many batches to replay in about that time."""
    return int(np.clip(seconds / max(batch_s, 1e-6), _LEAST_BATCHES, _MOST_BATCHES))


def replayed(data: Any, count: int, epochs: int, deadline: float) -> Pass | None:
    """Return `count` batches, or None for data that has only its own order, as a generator."""
    rows = []
    with ignoring(Exception):  # the judge then does without it
        seed_globally()
        for batch in _batches(data, count, min(epochs, _MOST_EPOCHS)):
            if time.monotonic() > deadline:
                return None
            rows.append(sketch(on_host(batch)))
        if rows:
            return pass_of(rows)
    return None


def _batches(data: Any, count: int, epochs: int) -> Iterator[Any]:
    if fit_setup.is_pipeline(data):
        from keras_gpuwatch.tune.observe.pipelines import one_by_one

        yield from one_by_one(data).take(count)
    elif fit_setup.is_indexed(data):
        yield from _over_the_fit(data, count, epochs)
    elif is_a(data, "torch", "DataLoader") and data.batch_size and fit_setup.length_of(data):
        items = np.linspace(0, len(data.dataset) - 1, count * data.batch_size).astype(int)
        for part in items.reshape(count, -1).tolist():
            yield data.collate_fn([data.dataset[item] for item in part])


def _over_the_fit(data: Any, count: int, epochs: int) -> Iterator[Any]:
    """Yield half of the batches from the first epoch, and the rest from all the later ones."""
    last = (fit_setup.length_of(data) or count) - 1
    early = np.linspace(0, last, (count + 1) // 2).astype(int).tolist()
    late = np.linspace(epochs - 1, 0, count // 2, endpoint=False).astype(int).tolist()
    indices = itertools.cycle(early)
    for epoch in range(epochs):
        seed_globally(epoch)
        if hasattr(data, "on_epoch_begin"):
            data.on_epoch_begin()
        wanted = late.count(epoch)
        if epoch == 0:
            wanted += len(early)
        for _ in range(wanted):
            yield data[min(next(indices), (fit_setup.length_of(data) or count) - 1)]
        seed_globally(epoch)
        data.on_epoch_end()
