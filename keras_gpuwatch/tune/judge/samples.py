"""Compares the samples that two versions consume: which, with what labels, and how varied."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from keras_gpuwatch.diagnosis.sameness.evidence import (
    Evidence,
    are_close,
    identities,
    in_same_order,
    is_beyond_chance,
    means_differ,
)
from keras_gpuwatch.record.observation import Pass, Stream
from keras_gpuwatch.tune.judge.draws import compare_draws

_LEAST_SAMPLES = 16  # for a statement about order
EIGHT_BITS = 0.01  # of a norm: the most that storing a sample in 8 bits moves it
_MOST_MATCHED = 2000  # samples, by their likeness
_MOST_CLASSES = 100
_LEAST_IN_CLASS = 30

_SamplePart = Literal["inputs", "labels"]


@dataclass(frozen=True)
class _Side:
    """For each pass, a number for each sample's input, for its label, and for the two together."""

    stream: Stream
    inputs: list[Any]
    labels: list[Any]
    samples: list[Any]

    @property
    def has_two(self) -> bool:
        return len(self.samples) > 1

    @property
    def fresh(self) -> float:
        """The share of epoch 2's samples that epoch 1 did not have."""
        return _unseen(self.samples[-1], self.samples[0])

    @property
    def repeats_order(self) -> bool:
        """Whether epoch 2 has epoch 1's order, by its samples or by labels that are well mixed."""
        length = min(map(len, self.labels))
        if (self.samples[0][:length] == self.samples[-1][:length]).all():
            return True
        first, second = self.labels[0][:length], self.labels[-1][:length]
        is_mixed = (first[1:] != first[:-1]).sum() >= _LEAST_SAMPLES
        return bool(is_mixed and (first == second).all())

    @property
    def repeated_batches(self) -> float:
        """The share of epoch 2's batches that epoch 1 had too, by their samples or labels."""

        def batches(numbers: list[Any], epoch: int) -> list[bytes]:
            parts = _by_batch(numbers[epoch], self.stream.passes[epoch])
            return [part.tobytes() for part in parts]

        def share(numbers: list[Any]) -> float:
            known, later = set(batches(numbers, 0)), batches(numbers, -1)
            return sum(batch in known for batch in later) / len(later)

        return max(share(self.samples), share(self.labels))

    @property
    def stayed_near(self) -> Any:
        """For each batch of epoch 2, the share of its samples whose likeness was near that place
        in epoch 1. Going by likeness finds a sample again after mild augmentation too."""
        passes = self.stream.passes
        first, second = (
            np.hstack([epoch.inputs, epoch.labels])[:_MOST_MATCHED] for epoch in passes[:2]
        )
        mean, deviation = first.mean(0), first.std(0) + 1e-9
        first, second = (first - mean) / deviation, (second - mean) / deviation
        nearest = ((first**2).sum(1) - 2 * second @ first.T).argmin(1)
        is_near = np.abs(nearest - np.arange(len(second))) < len(first) / 20
        return np.array([part.mean() for part in _by_batch(is_near, passes[1]) if len(part)])


def compare_samples(
    before: Stream, after: Stream, is_training: bool, same_form: bool
) -> Iterator[Evidence]:
    """Yield what differs, plainest first. Without `same_form`, the inputs cannot be matched."""
    old, new = _numbered(before, after)
    yield from _batch_sizes(before, after, is_training)
    yield from _epoch_lengths(before, after)
    if old.has_two and new.has_two:
        if is_training:
            yield from _order(old, new)
        yield from _variety(old, new)
    yield from _randomness(old, new)
    yield from _labels(old, new)
    if same_form:
        for found in _values(old, new):
            yield found._replace(topic=topic_of_values(before, after))
        yield from compare_draws(before, after)
    if same_form and not all(map(_is_same_pass, before.passes, after.passes)):
        yield Evidence("equivalent", "only the order or the random draws differ")
    elif not all(map(has_same_order, before.passes, after.passes)):
        yield Evidence("equivalent", "only the order differs")


def _numbered(before: Stream, after: Stream) -> tuple[_Side, _Side]:
    inputs, labels, samples = number_samples([*before.passes, *after.passes])
    count = len(before.passes)
    old = _Side(before, inputs[:count], labels[:count], samples[:count])
    new = _Side(after, inputs[count:], labels[count:], samples[count:])
    return old, new


def number_samples(passes: Sequence[Pass]) -> tuple[list[Any], list[Any], list[Any]]:
    """Give equal inputs one number in all the passes, and so too labels, and the two together."""
    inputs = identities(*(epoch.inputs for epoch in passes))
    labels = identities(*(epoch.labels for epoch in passes))
    base = sum(map(len, labels)) + 1
    return inputs, labels, [x * base + y for x, y in zip(inputs, labels, strict=True)]


def topic_of_values(before: Stream, after: Stream) -> str | None:
    """Name a difference in the values that is no more than storing them in 8 bits makes."""
    if before.replay and after.replay:  # these pair each sample with the same draws
        old, new = before.replay.inputs, after.replay.inputs
    else:
        old, new = (np.sort(stream.passes[0].inputs[:, :1], axis=0) for stream in (before, after))
    return "eight_bits" if relative_change(old, new) <= EIGHT_BITS else None


def relative_change(old: Any, new: Any) -> float:
    """Return about how far paired samples have moved, as a share of their norm."""
    if len(old) != len(new) or not old[:, 0].any():
        return math.inf
    return float(np.abs(old - new)[:, -1].sum() / old[:, 0].sum())


def has_same_order(first: Pass, second: Pass) -> bool:
    return in_same_order(first.labels, second.labels)


def _is_same_pass(first: Pass, second: Pass) -> bool:
    return has_same_order(first, second) and in_same_order(first.inputs, second.inputs)


def _batch_sizes(before: Stream, after: Stream, is_training: bool) -> Iterator[Evidence]:
    """Yield how the size or the number of the batches differs. Validation's may be regrouped."""
    old, new = _batch_size(before), _batch_size(after)
    if is_training and old != new and len(set(before.passes[0].batch_sizes)) <= 2:
        yield Evidence("different", f"a batch has {new:,} samples, where it had {old:,}", "batch")
    if before.steps and after.steps and before.steps != after.steps and _is_steady(before):
        gap = abs(before.steps * old - after.steps * new)
        if is_training or gap >= max(old, new):
            steps = f"an epoch has {after.steps:,} steps, where it had {before.steps:,}"
            yield Evidence("different", steps, _topic_of_gap(gap, before, after))


def _epoch_lengths(before: Stream, after: Stream) -> Iterator[Evidence]:
    """Yield how the number of an epoch's samples differs."""
    if len(before.passes) > len(after.passes):
        yield Evidence("unknown" if after.is_cut else "different", "epoch 2 gave no samples")
        return
    old, new = len(before.passes[0].labels), len(after.passes[0].labels)
    if old == new or before.is_cut or after.is_cut or not _is_steady(before):
        return
    samples = f"{new:,} samples, where it had {old:,}"
    if before.is_shortened:  # the two may have been shortened differently
        yield Evidence("unknown", f"the start of the data gives {samples}")
    else:
        topic = _topic_of_gap(abs(old - new), before, after)
        yield Evidence("different", f"an epoch has {samples}", topic)


def _batch_size(stream: Stream) -> int:
    return max(stream.passes[0].batch_sizes)


def _is_steady(stream: Stream) -> bool:
    """Whether its epochs have one length. A random `filter` gives each its own."""
    return len({len(epoch.labels) for epoch in stream.passes}) == 1


def _topic_of_gap(samples: int, before: Stream, after: Stream) -> str | None:
    """Name a gap in an epoch's samples that another batch size alone can make."""
    old, new = _batch_size(before), _batch_size(after)
    return "batch" if old != new and samples < max(old, new) else None


def _order(old: _Side, new: _Side) -> Iterator[Evidence]:
    """Yield how the epochs are shuffled otherwise."""
    if min(map(len, (*old.samples, *new.samples))) < _LEAST_SAMPLES:
        return
    has_few_batches = len(old.stream.passes[0].batch_sizes) < 6  # which chance can leave in place
    if old.repeats_order != new.repeats_order and has_few_batches and old.repeated_batches > 0.9:
        if new.repeated_batches > 0.9 and len(old.stream.passes[0].batch_sizes) > 1:
            yield Evidence("unknown", "there are too few batches to tell whether they are shuffled")
    elif new.repeats_order and not old.repeats_order:
        yield Evidence("different", "epoch 2 repeats the order of epoch 1")
    elif old.repeats_order and not new.repeats_order and not old.stream.shuffle_reach:
        yield Evidence("different", "the samples are shuffled, where every epoch had one order")
    reach, new_reach = old.stream.shuffle_reach, new.stream.shuffle_reach
    if reach and new_reach is not None and new_reach < reach:
        yield Evidence(
            "different", f"the shuffle mixes {new_reach:,} elements, where it mixed {reach:,}"
        )
    if new.repeated_batches > max(old.repeated_batches + 0.5, 0.9):
        yield Evidence("different", "the same samples share a batch in every epoch")
    was, now = old.stayed_near, new.stayed_near
    if now.mean() > 2 * was.mean() and means_differ(was, now):
        yield Evidence("different", "the order changes far less from one epoch to the next")


def _variety(old: _Side, new: _Side) -> Iterator[Evidence]:
    """Yield whether epoch 2 has more or fewer new samples than it had."""
    count = len(old.samples[-1])
    mean = (old.fresh + new.fresh) / 2
    batches = len(old.stream.passes[-1].batch_sizes)  # a whole batch may share one random draw
    margin = 0.1 + 4 * np.sqrt(2 * mean * (1 - mean) / (count if mean < 0.1 else batches))
    is_frozen = new.fresh == 0 and old.fresh * count >= max(old.stream.passes[0].batch_sizes) / 2
    shares = f"{new.fresh:.0%} of epoch 2's samples are new, where {old.fresh:.0%} were"
    varies_more = new.fresh - old.fresh > margin or old.fresh == 0 < new.fresh
    if is_frozen and old.fresh > 0.5:
        yield Evidence("different", f"epoch 2 repeats the samples of epoch 1: {shares}")
    elif old.fresh - new.fresh > margin:
        yield Evidence("different", f"the epochs vary less: {shares}")
    elif varies_more and not old.stream.is_cut and _unseen(new.inputs[-1], old.inputs[0]) > 0:
        yield Evidence("different", f"the epochs vary more: {shares}")


def _randomness(old: _Side, new: _Side) -> Iterator[Evidence]:
    """Yield what freezes or repeats random draws. Rare ones would escape any sample."""
    before, after = old.stream, new.stream
    cached = after.cached - before.cached
    stopped_drawing = before.passes[-1].drew_random and not after.passes[-1].drew_random
    if "random" in cached:
        yield Evidence("different", "a cache freezes a stage that draws random numbers")
    if cached and stopped_drawing and old.has_two:
        may_only_shuffle = cached == {"generator"} and not old.repeats_order
        why = "Python in the pipeline drew random numbers in every epoch, which a cache freezes"
        yield Evidence("unknown" if may_only_shuffle else "different", why)
    if after.workers_copy_randomness and not before.workers_copy_randomness:
        why = "each worker process starts from a copy of one random state, and repeats its draws"
        yield Evidence("different", why)
    if after.workers_share_file and not before.workers_share_file:
        yield Evidence("unknown", "the workers seek in one shared file, with no lock around that")


def _labels(old: _Side, new: _Side) -> Iterator[Evidence]:
    """Yield whether an input has another label, or else whether the labels differ on the whole."""
    wrong = _mislabelled(new.inputs, new.samples, old.inputs, old.samples)
    by_itself = _mislabelled(old.inputs[-1:], old.samples[-1:], old.inputs[:1], old.samples[:1])
    own_share = by_itself.sum() / max(len(by_itself), 1)
    if wrong.any() and (_is_stable(old, old.samples) or wrong.mean() > 0.2 + own_share):
        yield Evidence("different", f"{wrong.sum():,} samples have another label or weight")
    elif _is_stable(old, old.labels) and not new.stream.is_cut:
        changed = max(_surplus(labels, old.labels[0]) for labels in new.labels)
        if changed:
            why = f"{changed:,} of an epoch's {len(old.labels[0]):,} labels or weights differ"
            yield Evidence("unknown" if old.stream.is_shortened else "different", why)
    elif _statistics_differ(old.stream, new.stream, "labels"):
        yield Evidence("different", "the labels or weights have another mean")


def _mislabelled(
    inputs: list[Any], samples: list[Any], known_inputs: list[Any], known_samples: list[Any]
) -> Any:
    """Return, for each sample whose input is known, whether it was never seen with that label."""
    has_known_input = np.isin(np.concatenate(inputs), np.concatenate(known_inputs))
    is_known = np.isin(np.concatenate(samples), np.concatenate(known_samples))
    return ~is_known[has_known_input]


def _values(old: _Side, new: _Side) -> Iterator[Evidence]:
    """Yield whether the inputs differ, by the strictest test that the original's variety allows."""
    before, after = old.stream.passes[0], new.stream.passes[0]
    length = min(len(before.inputs), len(after.inputs))
    is_paired = has_same_order(before, after) and len(set(old.labels[0][:length])) > 1
    differs = ~are_close(before.inputs[:length], after.inputs[:length])
    unseen = _unseen(new.samples[0], np.concatenate(old.samples))
    has_whole_epochs = not (old.stream.is_cut or _has_random_ops(old.stream))
    # Under a global seed, a pipeline's random ops draw the same numbers in every epoch.
    if _is_stable(old, old.samples) and not (new.stream.is_cut or _has_random_ops(old.stream)):
        yield from _fixed_values(old, new, is_paired)
    elif is_paired and differs.any() and not (before.drew_random or old.stream.has_random_stage):
        yield Evidence("different", f"{differs.sum():,} of {length:,} samples have other values")
    elif is_paired and _is_biased(before, after, length):
        yield Evidence("different", "the same samples have other values on the whole")
    elif _statistics_differ(old.stream, new.stream, "inputs"):
        yield Evidence("different", "the samples' values have another mean or size")
    elif _classes_differ(old, new):
        yield Evidence("different", "the samples that go with a label have other values")
    elif has_whole_epochs and old.has_two and unseen > old.fresh + 0.25:
        yield Evidence("different", f"{unseen:.0%} of an epoch's samples have other values")


def _fixed_values(old: _Side, new: _Side, is_paired: bool) -> Iterator[Evidence]:
    """Yield what differs from an original that has the same samples in every epoch."""
    changed = max(_surplus(samples, old.samples[0]) for samples in new.samples)
    if not changed:
        return
    some = f"{changed:,} of an epoch's {len(old.samples[0]):,} samples"
    if not _unseen(np.concatenate(new.samples), old.samples[0]):
        yield Evidence("different", f"{some} come twice, while others are left out")
        return
    may_be_other_part = (
        old.stream.is_shortened
        and not is_paired
        and not _statistics_differ(old.stream, new.stream, "inputs")
    )
    yield Evidence("unknown" if may_be_other_part else "different", f"{some} have other values")


def _has_random_ops(stream: Stream) -> bool:
    """Whether it is a pipeline that draws, and not a loader with worker processes."""
    return stream.has_random_stage and stream.shuffle_reach is not None


def _is_stable(side: _Side, numbers: list[Any]) -> bool:
    """Whether the original has the same ones in both epochs."""
    same_length = len(numbers[0]) == len(numbers[-1])
    is_whole = side.has_two and not side.stream.is_cut
    return is_whole and same_length and not _surplus(numbers[-1], numbers[0])


def _surplus(numbers: Any, others: Any) -> int:
    """Return how many of the numbers are left once each of the others has been taken away."""
    return (collections.Counter(numbers.tolist()) - collections.Counter(others.tolist())).total()


def _unseen(numbers: Any, known: Any) -> float:
    """Return the share of the numbers that are not among the known ones."""
    return float(1 - np.isin(numbers, known).mean())


def _by_batch(values: Any, epoch: Pass) -> list[Any]:
    return list(np.split(values, np.cumsum(epoch.batch_sizes)[:-1]))


def _batches_of(stream: Stream, part: _SamplePart) -> Iterator[Any]:
    for epoch in stream.passes:
        yield from _by_batch(getattr(epoch, part), epoch)


def _statistics_differ(before: Stream, after: Stream, part: _SamplePart) -> bool:
    """Compare the means of batches, since the samples of a batch may share a random draw."""

    def means(stream: Stream) -> Any:
        return np.array([rows[:, :2].mean(axis=0) for rows in _batches_of(stream, part)])

    return any(map(means_differ, means(before).T, means(after).T))


def _is_biased(before: Pass, after: Pass, length: int) -> bool:
    """Whether the norms of paired samples have moved one way, beyond chance."""
    gaps = (after.inputs[:length] - before.inputs[:length])[:, 0]
    means = np.array([part.mean() for part in _by_batch(gaps, before) if len(part)])
    error = max(means.std(), 1e-4 * before.inputs[:, 0].mean()) / np.sqrt(max(len(means) - 1, 1))
    return len(means) > 3 and is_beyond_chance(means.mean(), error, len(means) - 1)


def _classes_differ(old: _Side, new: _Side) -> bool:
    """Compare the samples of each class, which works where random samples cannot be matched."""

    def centred(side: _Side) -> Any:
        batches = _batches_of(side.stream, "inputs")
        return np.concatenate([rows - rows.mean(axis=0) for rows in batches])

    if any(len(set(side.labels[0][:8])) == 1 for side in (old, new)):  # sorted by class
        return False
    old_values, new_values = centred(old), centred(new)
    old_labels, new_labels = np.concatenate(old.labels), np.concatenate(new.labels)
    classes, counts = np.unique(old_labels, return_counts=True)
    for label in classes[counts >= _LEAST_IN_CLASS][:_MOST_CLASSES]:
        was, now = old_values[old_labels == label], new_values[new_labels == label]
        if any(map(means_differ, was.T, now.T)):
            return True
    return False
