"""Measures two versions of a job in alternating pairs, until the answer is clear."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from keras_gpuwatch.tune.interval import Speedup, speedup_of
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.measurement import Measurement

Pair = tuple[Measurement, Measurement]  # before and after

_MOST_PAIRS = 12
_PRECISE = 0.05  # half an interval's width, as a share
_LOSING = 0.9  # a speed-up that is surely below this needs no exact figure
_SMALLEST_GAIN = 1.03  # that is worth an edit


class Version(Protocol):
    """A fit with some changes made to its live objects, or a script with some files swapped."""

    def measure(self) -> Measurement:
        """Run it briefly, or raise `OutOfTime`."""


@dataclass(frozen=True)
class Result:
    """Pairs of measurements, and the speed-up that they show.

    Attributes:
        of_epochs: Whether to compare the pace of a later epoch, and not the whole job.
        after_led: Whether the changed version went first in the last pair.
    """

    pairs: tuple[Pair, ...]
    of_epochs: bool = False
    after_led: bool = True

    @property
    def is_of_whole_job(self) -> bool:
        is_known = all(measurement.is_known for pair in self.pairs for measurement in pair)
        return is_known and not self.of_epochs

    @property
    def speedup(self) -> Speedup:
        figure = Measurement.seconds if self.is_of_whole_job else Measurement.step_s
        ratios = [figure(before) / figure(after) for before, after in self.pairs]
        noises = [math.hypot(before.noise(), after.noise()) for before, after in self.pairs]
        return speedup_of(ratios, max(statistics.fmean(noises), _start_up_noise(self.pairs)))

    def means(self, figure: Callable[[Measurement], float]) -> tuple[float, float]:
        """Return a figure before and after. The means are geometric, as the speed-up is."""
        before, after = zip(*self.pairs, strict=True)
        return _mean(list(map(figure, before))), _mean(list(map(figure, after)))

    def with_pair(
        self, before: Measurement, after: Measurement, after_led: bool = False
    ) -> "Result":
        after = after.expecting_as(before)
        return Result((*self.pairs, (before.expecting_as(after), after)), self.of_epochs, after_led)


def is_clear(speedup: Speedup, pairs: int) -> bool:
    """Say whether more pairs would tell the user nothing more.

    Looking after every pair must not favour "faster". So a gain ends the measuring only when it is
    twice as far from 1.0 as it need be, and the rules that are more lenient end it with no gain.
    """
    if speedup.high < _LOSING or pairs >= _MOST_PAIRS:
        return True
    if pairs >= 3 and speedup.value < _SMALLEST_GAIN and speedup.half_width <= 2 * _PRECISE:
        return True
    distance = abs(math.log(speedup.value))
    return pairs >= 2 and speedup.half_width <= max(_PRECISE, distance / 2)


def is_decided(speedup: Speedup, pairs: int) -> bool:
    """Say whether a trial is clear, or unlikely to be worth an edit whatever its exact figure."""
    if pairs >= 2 and speedup.high < _SMALLEST_GAIN:
        return True
    if pairs >= 3 and speedup.value < _SMALLEST_GAIN:
        return True
    return is_clear(speedup, pairs)


def compare(
    before: Version,
    after: Version,
    deadline: float,
    so_far: Result = Result(()),
    least_pairs: int = 1,
    is_enough: Callable[[Speedup, int], bool] = is_clear,
    clock: Callable[[], float] = time.monotonic,
) -> Result:
    """Add pairs until the answer is clear, or until one more would end after the deadline.

    The versions take turns at going first, so that a machine whose speed drifts favours neither.
    `OutOfTime` is passed on only if there is no pair at all.
    """

    def needs_more(result: Result) -> bool:
        if len(result.pairs) < least_pairs:
            return True
        pair_s = sum(measurement.again_s for measurement in result.pairs[-1])
        return clock() + pair_s < deadline and not is_enough(result.speedup, len(result.pairs))

    result = so_far
    while needs_more(result):
        try:
            result = _with_next_pair(result, before, after)
        except OutOfTime:
            if not result.pairs:
                raise
            break
    return result


def _with_next_pair(result: Result, before: Version, after: Version) -> Result:
    """Measure both once more. The version that went last now goes first."""
    if result.after_led:
        return result.with_pair(before.measure(), after.measure())
    changed = after.measure()
    return result.with_pair(before.measure(), changed, after_led=True)


def _start_up_noise(pairs: Sequence[Pair]) -> float:
    """Return the noise of a pair's ratio that the start-ups show.

    A version starts in the same way each time, so they show how much the machine's speed changes.
    With one pair, the two versions' are taken to be alike, since few edits touch start-up.
    """
    starts_s = [(before.calls[0].before_s, after.calls[0].before_s) for before, after in pairs]
    if min(map(min, starts_s)) <= 0:  # a live fit has no start-up
        return 0.0
    gaps = [math.log(before_s / after_s) for before_s, after_s in starts_s]
    if len(gaps) == 1:
        return abs(gaps[0])
    return statistics.stdev(gaps)


def _mean(values: list[float]) -> float:
    if min(values) <= 0:
        return 0.0
    return statistics.geometric_mean(values)
