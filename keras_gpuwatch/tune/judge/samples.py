"""Compares the samples that two versions consume: which, with what labels, and how varied."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
_MOST_MATCHED = 2000
_MOST_CLASSES, _LEAST_IN_CLASS = 100, 30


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
        length = min(map(len, self.labels))
        first, second = (labels[:length] for labels in (self.labels[0], self.labels[-1]))
        by_labels = (first == second).all() and (first[1:] != first[:-1]).sum() >= _LEAST_SAMPLES
        return bool(by_labels or (self.samples[0][:length] == self.samples[-1][:length]).all())

    @property
    def repeated_batches(self) -> float:
        """The share of epoch 2's batches that epoch 1 had too, by their samples or labels."""

        def share(numbers: list[Any]) -> float:
            first, second = (
                [part.tobytes() for part in _by_batch(numbers[n], self.stream.passes[n])]
                for n in (0, -1)
            )
            return sum(map(set(first).__contains__, second)) / len(second)

        return max(share(self.samples), share(self.labels))

    @property
    def stayed_near(self) -> Any:
        """For each batch of epoch 2, the share of its samples whose likeness was near that place
        in epoch 1. Going by likeness finds a sample again after mild augmentation too."""
        passes = self.stream.passes
        first, second = (np.hstack([p.inputs, p.labels])[:_MOST_MATCHED] for p in passes[:2])
        first, second = ((rows - first.mean(0)) / (first.std(0) + 1e-9) for rows in (first, second))
        places = ((first**2).sum(1) - 2 * second @ first.T).argmin(1)
        is_near = np.abs(places - np.arange(len(second))) < len(first) / 20
        return np.array([part.mean() for part in _by_batch(is_near, passes[1]) if len(part)])


def compare_samples(
    before: Stream, after: Stream, is_training: bool, same_form: bool
) -> Iterator[Evidence]:
    """Yield what differs, plainest first. Without `same_form`, the inputs cannot be matched."""
    passes, count = (*before.passes, *after.passes), len(before.passes)
    inputs = identities(*(one.inputs for one in passes))
    labels = identities(*(one.labels for one in passes))
    pairs = [x * (sum(map(len, labels)) + 1) + y for x, y in zip(inputs, labels, strict=True)]
    old = _Side(before, inputs[:count], labels[:count], pairs[:count])
    new = _Side(after, inputs[count:], labels[count:], pairs[count:])
    yield from _sizes(before, after, is_training)
    if old.has_two and new.has_two:
        yield from _order(old, new) if is_training else ()
        yield from _variety(old, new)
    yield from _randomness(old, new)
    yield from _labels(old, new)
    if same_form:
        yield from (
            found._replace(topic=topic_of_values(before, after)) for found in _values(old, new)
        )
        yield from compare_draws(before, after)
    if not all(map(_is_same_pass, before.passes, after.passes)) and same_form:
        yield Evidence("equivalent", "only the order or the random draws differ")
    elif not all(map(has_same_order, before.passes, after.passes)):
        yield Evidence("equivalent", "only the order differs")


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


def _sizes(before: Stream, after: Stream, is_training: bool) -> Iterator[Evidence]:
    old, new = (max(stream.passes[0].batch_sizes) for stream in (before, after))
    counts = [[len(one.labels) for one in stream.passes] for stream in (before, after)]
    is_steady = len(set(counts[0])) == 1  # a random `filter` gives each epoch its own length
    if is_training and old != new and len(set(before.passes[0].batch_sizes)) <= 2:
        yield Evidence("different", f"a batch has {new:,} samples, where it had {old:,}", "batch")
    if before.steps and after.steps and before.steps != after.steps and is_steady:
        gap = abs(before.steps * old - after.steps * new)
        if is_training or gap >= max(old, new):
            steps = f"an epoch has {after.steps:,} steps, where it had {before.steps:,}"
            is_regrouped = old != new and gap < max(old, new)
            yield Evidence("different", steps, "batch" if is_regrouped else None)
    if len(counts[0]) > len(counts[1]):
        yield Evidence("unknown" if after.is_cut else "different", "epoch 2 gave no samples")
    elif not (before.is_cut or after.is_cut) and is_steady and counts[0][0] != counts[1][0]:
        were = f"{counts[1][0]:,} samples, where it had {counts[0][0]:,}"
        if not before.is_shortened:
            is_remainder = old != new and abs(counts[0][0] - counts[1][0]) < max(old, new)
            yield Evidence("different", f"an epoch has {were}", "batch" if is_remainder else None)
        else:  # the two may have been shortened differently
            yield Evidence("unknown", f"the start of the data gives {were}")


def _order(old: _Side, new: _Side) -> Iterator[Evidence]:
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
    count, mean = len(old.samples[-1]), (old.fresh + new.fresh) / 2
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
    """Rare randomness escapes any sample, but whether a generator moved does not."""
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
    def mislabelled(inputs: Any, samples: Any, passes: slice) -> Any:
        known_inputs, known = (np.concatenate(one[passes]) for one in (old.inputs, old.samples))
        return ~np.isin(samples, known)[np.isin(inputs, known_inputs)]

    wrong = mislabelled(np.concatenate(new.inputs), np.concatenate(new.samples), slice(None))
    own = mislabelled(old.inputs[-1], old.samples[-1], slice(1))
    if wrong.any() and (
        _is_stable(old, old.samples) or wrong.mean() > 0.2 + own.sum() / max(len(own), 1)
    ):
        yield Evidence("different", f"{wrong.sum():,} samples have another label or weight")
    elif _is_stable(old, old.labels) and not new.stream.is_cut:
        changed = max(_surplus(labels, old.labels[0]) for labels in new.labels)
        if changed:
            why = f"{changed:,} of an epoch's {len(old.labels[0]):,} labels or weights differ"
            yield Evidence("unknown" if old.stream.is_shortened else "different", why)
    elif _statistics_differ(old.stream, new.stream, "labels"):
        yield Evidence("different", "the labels or weights have another mean")


def _values(old: _Side, new: _Side) -> Iterator[Evidence]:
    before, after = old.stream.passes[0], new.stream.passes[0]
    length = min(len(before.inputs), len(after.inputs))
    is_paired = has_same_order(before, after) and len(set(old.labels[0][:length])) > 1
    differs = ~are_close(before.inputs[:length], after.inputs[:length])
    unseen = _unseen(new.samples[0], np.concatenate(old.samples))
    has_whole_epochs = not (old.stream.is_cut or _has_random_ops(old.stream))
    # Under a global seed, a pipeline's random ops draw the same numbers in every epoch.
    if _is_stable(old, old.samples) and not (new.stream.is_cut or _has_random_ops(old.stream)):
        if changed := max(_surplus(samples, old.samples[0]) for samples in new.samples):
            is_new = _unseen(np.concatenate(new.samples), old.samples[0]) > 0
            what = "have other values" if is_new else "come twice, while others are left out"
            may_be_other_part = old.stream.is_shortened and is_new and not is_paired
            may_be_other_part &= not _statistics_differ(old.stream, new.stream, "inputs")
            why = f"{changed:,} of an epoch's {len(before.inputs):,} samples {what}"
            yield Evidence("unknown" if may_be_other_part else "different", why)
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


def _has_random_ops(stream: Stream) -> bool:
    return stream.has_random_stage and stream.shuffle_reach is not None


def _is_stable(side: _Side, numbers: list[Any]) -> bool:
    """Whether the original has the same ones in both epochs."""
    same_length = len(numbers[0]) == len(numbers[-1])
    is_whole = side.has_two and not side.stream.is_cut
    return is_whole and same_length and not _surplus(numbers[-1], numbers[0])


def _surplus(numbers: Any, others: Any) -> int:
    return (collections.Counter(numbers.tolist()) - collections.Counter(others.tolist())).total()


def _unseen(numbers: Any, known: Any) -> float:
    return float(1 - np.isin(numbers, known).mean())


def _by_batch(values: Any, one: Pass) -> list[Any]:
    return list(np.split(values, np.cumsum(one.batch_sizes)[:-1]))


def _statistics_differ(before: Stream, after: Stream, part: str) -> bool:
    """By the means of batches, since the samples of a batch may share a random draw."""

    def means(stream: Stream) -> Any:
        batches = (rows for one in stream.passes for rows in _by_batch(getattr(one, part), one))
        return np.array([rows[:, :2].mean(axis=0) for rows in batches])

    return any(map(means_differ, means(before).T, means(after).T))


def _is_biased(before: Pass, after: Pass, length: int) -> bool:
    gaps = (after.inputs[:length] - before.inputs[:length])[:, 0]
    means = np.array([part.mean() for part in _by_batch(gaps, before) if len(part)])
    error = max(means.std(), 1e-4 * before.inputs[:, 0].mean()) / np.sqrt(max(len(means) - 1, 1))
    return len(means) > 3 and is_beyond_chance(means.mean(), error, len(means) - 1)


def _classes_differ(old: _Side, new: _Side) -> bool:
    """Where random samples cannot be matched, their classes still can."""

    def centred(side: _Side) -> tuple[Any, Any]:
        batches = (rows for one in side.stream.passes for rows in _by_batch(one.inputs, one))
        values = np.concatenate([rows - rows.mean(axis=0) for rows in batches])
        return values, np.concatenate(side.labels)

    (first, first_labels), (second, second_labels) = centred(old), centred(new)
    classes, counts = np.unique(first_labels, return_counts=True)
    common = classes[counts >= _LEAST_IN_CLASS][:_MOST_CLASSES]
    is_mixed = all(len(set(side.labels[0][:8])) > 1 for side in (old, new))
    return is_mixed and any(
        any(map(means_differ, first[first_labels == one].T, second[second_labels == one].T))
        for one in common
    )
