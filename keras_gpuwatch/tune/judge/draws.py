"""Compares two augmentations by one batch that each makes several times from the same samples.

An epoch's statistics hide most changes to an augmentation, since samples differ from each other far
more than from their own variants.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence, are_close
from keras_gpuwatch.record.observation import Stream

REMAKES = 12
_LEAST_SAMPLES = 8
_MOST_SAMPLES = 256
_VARIES = 1e-4  # of a sample's norm
# Squared correlations. Chance gives 1 / (REMAKES - 1), and one draw for all gives 1.
_APART = 0.15
_TOGETHER = 0.6
_REGROUPINGS = 50_000
_VERSIONS = np.repeat([1.0, -1.0], REMAKES)  # the true split


def compare_draws(before: Stream, after: Stream) -> Iterator[Evidence]:
    """Yield whether the draws are shared otherwise within a batch, or make other variants."""
    old, new = _variants(before), _variants(after)
    if old is None or new is None:
        return
    was, now = _togetherness(old), _togetherness(new)
    if ((was < _APART) & (now > _TOGETHER)).any():
        why = "the samples of a batch share one random draw, where each had its own"
        yield Evidence("different", why)
    elif ((now < _APART) & (was > _TOGETHER)).any():
        why = "each sample has its own random draw, where those of a batch shared one"
        yield Evidence("different", why)
    elif old.shape == new.shape and _has_same_origin(before, after):
        both = np.concatenate([old, new])
        for column, varies in enumerate(_varies(both).T):
            if varies.any() and _halves_differ(both[:, varies, column]):
                why = "the augmentation makes other variants of the same samples"
                yield Evidence("different", why)
                return


def _variants(stream: Stream) -> Any:
    """Return the inputs' numbers by batch and sample, or None if they show nothing."""
    remade = stream.remade
    if remade is None or remade.batch_sizes != remade.batch_sizes[:1] * REMAKES:
        return None
    inputs, labels = (
        rows.reshape(REMAKES, -1, rows.shape[1])[:, :_MOST_SAMPLES]
        for rows in (remade.inputs, remade.labels)
    )
    are_same_samples = are_close(labels[:1], labels).all()
    return inputs if are_same_samples and _varies(inputs).any() else None


def _varies(variants: Any) -> Any:
    return variants.std(axis=0) > _VARIES * variants[..., :1].mean(axis=0)


def _togetherness(variants: Any) -> Any:
    """Return, for each of a sample's numbers, how much two samples change together, or NaN."""
    found = np.full(variants.shape[2], np.nan)
    for column, varies in enumerate(_varies(variants).T):
        if varies.sum() >= _LEAST_SAMPLES:
            correlations = np.corrcoef(variants[:, varies, column].T)
            found[column] = np.mean(correlations[np.triu_indices_from(correlations, 1)] ** 2)
    return found


def _has_same_origin(before: Stream, after: Stream) -> bool:
    old, new = before.remade_from, after.remade_from
    return old is not None and np.shape(old) == np.shape(new) and are_close(old, new).all()


def _halves_differ(values: Any) -> bool:
    """Whether the batches are closer within each version than in any chance split into two groups.

    This is a permutation test of the energy distance. It holds for draws of any distribution.
    """
    values = values / values.std(axis=0)
    distances = np.abs(values[:, None] - values).mean(axis=2)
    # From one seed, the nth batches of the two may share their draws, which would hide the rest.
    twins = np.roll(np.eye(len(values), dtype=bool), REMAKES, axis=1)
    distances[twins] = distances.sum() / (distances.size - len(values))
    splits = _chance_splits()
    return bool(_VERSIONS @ distances @ _VERSIONS < ((splits @ distances) * splits).sum(1).min())


@functools.cache
def _chance_splits() -> Any:
    splits = np.random.default_rng(0).permuted(np.tile(_VERSIONS, (_REGROUPINGS, 1)), axis=1)
    return splits[np.abs(splits @ _VERSIONS) < len(_VERSIONS)]
