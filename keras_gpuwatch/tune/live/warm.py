"""Stands in for files that `keep_decoded` has kept, where an epoch is too long to fill it in."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.keeping.store import Store
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.fit_setup import FitSetup

_BATCHES = 4  # that stand for all


def with_kept_files(setup: FitSetup, which: Data, model: Any, steps: int) -> FitSetup | None:
    """The same epoch, in which a few batches whose files are kept come round again and again.

    None if that loader keeps nothing, or has no slice to take.
    """
    data, readers = setup.data(which), setup.variant.readers
    with readers.in_use() if readers else contextlib.nullcontext():
        if fit_setup.is_indexed(data):
            period = min(_BATCHES, fit_setup.length_of(data) or _BATCHES)
            if _fill(data, range(period)):
                return setup.with_data(which, fit_setup.view_of(model, data, steps, period))
        elif is_a(data, "torch", "DataLoader") and data.batch_size and fit_setup.length_of(data):
            from keras_gpuwatch.backends.torch.loaders import with_workers

            batches = list(itertools.islice(data.batch_sampler, _BATCHES))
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
