"""Copies of a `DataLoader` with one change."""

import copy
import random
from typing import Any

import torch


def with_workers(loader: Any, workers: int) -> Any:
    """Return a copy with that many workers, and none of the loader's persistent ones."""
    twin = copy.copy(loader)
    prefetch_factor = None
    if workers:
        prefetch_factor = loader.prefetch_factor or 2
    vars(twin).update(
        num_workers=workers,
        prefetch_factor=prefetch_factor,
        persistent_workers=loader.persistent_workers and workers > 0,
        _iterator=None,
    )
    return twin


def with_batch_size(loader: Any, size: int) -> Any:
    twin = with_workers(loader, loader.num_workers)
    sampler = torch.utils.data.BatchSampler(twin.sampler, size, loader.drop_last)
    vars(twin).update(batch_size=size, batch_sampler=sampler)
    return twin


def with_one_batch(loader: Any, times: int) -> Any:
    """Return a copy that makes one batch that many times. Its items depend only on the length."""
    twin = with_workers(loader, 0)
    count = len(loader.dataset)
    items = random.Random(0).sample(range(count), min(loader.batch_size, count))
    vars(twin).update(batch_sampler=[items] * times, timeout=0)
    return twin


def with_first_items(loader: Any, count: int) -> Any:
    """Return a copy with only the first items, or None if the user's own sampler chooses them."""
    plain = torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler
    if type(loader.sampler) not in plain or loader.batch_size is None:
        return None
    twin = with_workers(loader, loader.num_workers)
    sampler = copy.copy(twin.sampler)
    sampler.data_source = range(min(count, len(loader.dataset)))
    vars(twin)["sampler"] = sampler
    return with_batch_size(twin, loader.batch_size)
