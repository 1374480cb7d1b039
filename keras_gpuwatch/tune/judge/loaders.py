"""Decides whether the samples that were seen of an edited loader stand for all the rest.

Statistics can refute sameness, and cannot show it. So an edited loader must give the very same
samples, or else the same ones once its random draws are replayed.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_gpuwatch.diagnosis.sameness.evidence import (
    Evidence,
    are_close,
    in_same_order,
)
from keras_gpuwatch.record.observation import Pass, Stream
from keras_gpuwatch.tune.judge.samples import EIGHT_BITS, number_samples, relative_change
from keras_gpuwatch.tune.judge.settings import replaced_fraction


def compare_loaders(before: Stream, after: Stream) -> Iterator[Evidence]:
    """Yield what leaves it open whether an edited loader makes the samples that it made."""
    if before.code.digest == after.code.digest:
        return
    is_partial = before.is_shortened or before.is_cut
    if is_partial and _differ_further_on(before, after):
        why = "an array or a list behind the samples differs beyond the part that was read"
        yield Evidence("unknown", why)
    seen_alike = all(map(are_same, before.passes, after.passes))
    if before.replay and after.replay:
        if not are_same(before.replay, after.replay):
            yield from _other_replay(before, after, seen_alike)
    elif not (seen_alike or _are_among(after.passes, before.passes)):
        why = "the loader was edited and gives other samples, and its draws cannot be replayed"
        yield Evidence("unknown", f"{why}. Compare full runs from several seeds")
    if (is_partial or _is_augmented(before)) and replaced_fraction(before.code, after.code):
        why = "a number that the loader uses was replaced, and may affect samples not seen here"
        yield Evidence("unknown", why)


def _other_replay(before: Stream, after: Stream, seen_alike: bool) -> Iterator[Evidence]:
    """Yield what it means that the same draws gave other samples."""
    old, new = before.replay, after.replay
    assert old and new
    if seen_alike and before.shuffle_reach is None and not _is_augmented(before):
        yield Evidence("different", "the samples differ later in the data, or in a later epoch")
        return
    if _are_among([*after.passes, new], [*before.passes, old]):
        return
    change = relative_change(old.inputs, new.inputs)
    if change <= EIGHT_BITS and _have_same_labels(old, new):
        why = f"from the same random draws, the samples' values move by about {100 * change:.1g}%"
        yield Evidence("different", why)
    else:
        yield Evidence(
            "unknown",
            "from the same random draws, the edited loader makes other samples. It may have "
            "another augmentation, or only draw in another order. Keep the order of its draws, or "
            "compare full runs from several seeds",
        )


def _have_same_labels(first: Pass, second: Pass) -> bool:
    return first.batch_sizes == second.batch_sizes and in_same_order(first.labels, second.labels)


def _is_augmented(stream: Stream) -> bool:
    return stream.has_random_stage or not _are_among(stream.passes[-1:], stream.passes[:1])


def _differ_further_on(before: Stream, after: Stream) -> bool:
    """Whether a long array or list has changed, though its first items have not."""
    gone = before.code.tables - after.code.tables
    fresh = after.code.tables - before.code.tables
    return not {head for head, _ in gone}.isdisjoint(head for head, _ in fresh)


def are_same(first: Pass, second: Pass) -> bool:
    """Whether they agree sample by sample, as far as both go."""
    length = min(len(first.inputs), len(second.inputs))
    pairs = (first.inputs, second.inputs), (first.labels, second.labels)
    return all(are_close(old[:length], new[:length]).all() for old, new in pairs)


def _are_among(passes: Sequence[Pass], known: Sequence[Pass]) -> bool:
    """Whether each sample, with its label, is one of the known ones."""
    _, _, samples = number_samples([*passes, *known])
    count = len(passes)
    return bool(np.isin(np.concatenate(samples[:count]), np.concatenate(samples[count:])).all())
