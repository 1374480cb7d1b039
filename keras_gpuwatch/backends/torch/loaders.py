"""Copies of a `DataLoader` with one change."""

import copy
from typing import Any

import torch


def with_workers(loader: Any, workers: int) -> Any:
    """The copy has a generator of its own, and none of the loader's persistent workers."""
    twin, generator = copy.copy(loader), loader.generator
    fields = vars(twin)
    fields.update(
        num_workers=workers, prefetch_factor=(loader.prefetch_factor or 2) if workers else None
    )
    fields.update(_iterator=None, persistent_workers=loader.persistent_workers and workers > 0)
    if generator is not None:
        fields["generator"] = torch.Generator().set_state(generator.get_state())
        fields["sampler"] = copy.copy(loader.sampler)
        vars(twin.sampler)["generator"] = twin.generator
        if loader.batch_sampler is not None:
            fields["batch_sampler"] = copy.copy(loader.batch_sampler)
            twin.batch_sampler.sampler = twin.sampler
    return twin


def with_batch_size(loader: Any, size: int) -> Any:
    twin = with_workers(loader, loader.num_workers)
    sampler = torch.utils.data.BatchSampler(twin.sampler, size, loader.drop_last)
    vars(twin).update(batch_size=size, batch_sampler=sampler)
    return twin
