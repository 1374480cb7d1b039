"""Sizes the training thread's stalls on the GIL, and moves them into input wait."""

import statistics
from typing import NamedTuple

from keras_gpuwatch.measure.step import Split, Step

Steps = list[tuple[Step, Split]]

RUN = 5  # steps in a row, from which a typical one is taken
_UNEVEN = 2  # a factor between steps of one shape that noise does not explain
_MOST = 3  # times the usual stall; the rest of a slower step has another cause
_MOST_AMONG_RIVALS = 12  # several threads can hold one step up until their queue is full


class Limit(NamedTuple):
    """For one part of a step, per batch."""

    free_s: float = 0.0  # without stalls
    most_s: float = 0.0  # to move

    def cut(self, seconds: float, batches: int) -> float:
        return seconds - min(max(seconds - self.free_s * batches, 0.0), self.most_s * batches)


class Stalls(NamedTuple):
    compute: Limit = Limit()
    other: Limit = Limit()

    def moved(self, step: Step, split: Split) -> Split:
        if split.wait is None or split.compute is None or split.other is None:
            return split
        compute = self.compute.cut(split.compute, step.batches)
        other = self.other.cut(split.other, step.batches)
        wait = split.total - compute - other
        callbacks, copy = min(split.callbacks, other), min(split.copy, compute)
        return Split(split.end, split.total, wait, compute, other, callbacks, copy)

    def after_rest(self, run: Steps, stalled: Steps) -> "Stalls":
        """Lower the estimate if `run` is far quicker, as it is while the loader rests.

        Among several threads that want the GIL, stalls go on in the trial, which then reads high.
        """
        free_s, most_s = self.compute
        rested_s = _compute_s(run)
        if _UNEVEN * rested_s >= free_s or not _are_alike([*run, *stalled]):
            return self
        if run[0][0].done is not None:  # a step that is seen to end late shortens the next ones
            return self
        most_s += _MOST_AMONG_RIVALS * (free_s - rested_s)
        return Stalls(Limit(rested_s, most_s), self.other)


def sized(before: Steps, trial: Steps) -> Stalls:
    """Compare the steps before a trial with those under its short switch interval."""
    latest = before[-RUN:]
    runs = [before[i : i + RUN] for i in range(max(len(before) - RUN, 0) + 1)]
    quickest = min(runs, key=_compute_s)
    stalled_s, most = _compute_s(latest), _MOST
    mean_s = max(statistics.fmean(_per_batch(steps, "compute")) for steps in (latest, trial))
    if _UNEVEN * _compute_s(quickest) < mean_s and _are_alike([*before, *trial]):
        stalled_s, most = mean_s, _MOST_AMONG_RIVALS  # they stall some steps far more than others
    compute = _limit(_compute_s(trial), stalled_s, most)
    stalls = Stalls(compute, _limit(_other_s(trial), _other_s(latest)))
    return stalls.after_rest(quickest, trial)


def _limit(free_s: float, stalled_s: float, most: int = _MOST) -> Limit:
    return Limit(free_s, most * max(stalled_s - free_s, 0.0))


def _are_alike(steps: Steps) -> bool:
    return len({step.shapes for step, _ in steps}) == 1


def _compute_s(steps: Steps) -> float:
    return statistics.median(_per_batch(steps, "compute"))


def _other_s(steps: Steps) -> float:
    """Stalls here are few and large, so this takes a mean."""
    return statistics.fmean(_per_batch(steps, "other"))


def _per_batch(steps: Steps, part: str) -> list[float]:
    return [(getattr(split, part) or 0.0) / step.batches for step, split in steps]
