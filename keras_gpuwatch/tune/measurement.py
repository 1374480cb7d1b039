"""The one model of a job's time: the Keras calls of a script, and what lies between them."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.record.source import Sites


@dataclass(frozen=True)
class CallTime:
    """What one call takes if it is not cut short. `evaluate` and `predict` have one epoch.

    Attributes:
        start_s: Setting up and compiling.
        first_s: The epochs that are unlike the later ones, such as one that fills a cache.
        later_s: Some of the later epochs, which stand for all of them.
        steps: Those to which each epoch was scaled.
        is_known: False where that is only nominal, so that only paces can be compared.
        ran_all: Whether no step had to be extrapolated.
    """

    start_s: float = 0.0
    first_s: tuple[float, ...] = ()
    later_s: tuple[float, ...] = ()
    steps: int = 1
    is_known: bool = True
    ran_all: bool = False

    @property
    def epoch_s(self) -> float:
        """The time of a later epoch."""
        return statistics.fmean(self.later_s or self.first_s[-1:])

    def seconds(self, epochs: int) -> float:
        """Return the time of the whole call, if it runs that many epochs."""
        return self.start_s + sum(self.first_s[:epochs]) + self._later(epochs) * self.epoch_s

    def error_s(self, epochs: int) -> float:
        """Return the standard error of `seconds`, as far as the later epochs' spread shows it."""
        if len(self.later_s) < 2:
            return 0.0
        return self._later(epochs) * statistics.stdev(self.later_s) / math.sqrt(len(self.later_s))

    def _later(self, epochs: int) -> int:
        return max(epochs - len(self.first_s), 0)


@dataclass(frozen=True)
class Call:
    """One `fit`, `evaluate` or `predict` that the script made.

    Attributes:
        place: The user's line that made it, such as "train.py:41".
        line: Numbers the lines from 0, as they are first reached. A line in a helper has a number
            for each place that calls the helper.
        number: Counts all of the script's calls from 0.
        before_s: The time since the call before it, or since the command's start.
        time: None for a call that was only counted, since its line had been sampled.
        logs: The figures that its callbacks and its history were given.
        samples: About how many an epoch has, of each data whose length is known.
        watched_epochs: How many of its epochs an earlier watched run got through.
        watched_calls: How often that run called from this line.
        observing_s: How long it was then observed for the judge, which is no part of the job.
    """

    kind: CallKind = "fit"
    place: str = ""
    line: int = 0
    number: int = 0
    before_s: float = 0.0
    epochs: int = 1
    time: CallTime | None = None
    may_stop_early: bool = False
    on_gpu: bool | None = None
    sites: Sites = field(default_factory=Sites)
    logs: dict[str, Any] = field(default_factory=dict)
    samples: dict[Data, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    watched_epochs: int | None = None
    watched_calls: int | None = None
    observing_s: float = 0.0

    def expected_epochs(self, stopped_at: int | None = None) -> int:
        """Return how many it will run. With `stopped_at`, one that may stop early does so there."""
        if stopped_at is not None and self.may_stop_early:
            return min(self.epochs, stopped_at)
        return self.watched_epochs or self.epochs


class Made(NamedTuple):
    """What the script reports as a call returns."""

    call: Call
    later_places: tuple[str, ...]  # the lines that may call Keras after it
    trace: Any  # the witness's, so far


@dataclass(frozen=True)
class LineCalls:
    """The calls from one line. The first few were timed, and stand for the others."""

    calls: tuple[Call, ...]
    missing: int = 0  # further calls that an earlier watched run made, and this one did not reach

    @property
    def first(self) -> Call:
        return self.calls[0]

    @property
    def count(self) -> int:
        return len(self.calls) + self.missing

    def in_calls_s(self, stopped_at: int | None = None) -> float:
        """Return the time inside all of its calls."""
        each_s = [self._call_s(call, stopped_at) for call in self.calls]
        return sum(each_s) + self.missing * statistics.fmean(_after_first(each_s))

    def before_calls_s(self) -> float:
        """Return the time of the script's own code that led up to each of its calls."""
        gaps_s = [call.before_s for call in self.calls]
        return sum(gaps_s) + self.missing * statistics.fmean(gaps_s[1:] or [0.0])

    def error_s(self) -> float:
        """Return the standard error of `in_calls_s`."""
        timed = [call.time.error_s(call.expected_epochs()) for call in self.calls if call.time]
        return self.count * math.hypot(*timed) / max(len(timed), 1)

    def _call_s(self, call: Call, stopped_at: int | None) -> float:
        epochs = call.expected_epochs(stopped_at)
        if call.time is not None:
            return call.time.seconds(epochs)
        samples = [sample.time.seconds(epochs) for sample in self.calls if sample.time]
        return statistics.fmean(_after_first(samples) or [0.0])


@dataclass(frozen=True)
class Measurement:
    """One version of a job, measured once, from the command's start to its last Keras call.

    Attributes:
        took_s: How long the measuring itself took.
        not_reached: The lines that may call Keras after the last call that was made.
        stopped_by: A clause that says why the script got no further, if any line is left.
        trace: What the judge needs to know of the whole run.
    """

    calls: tuple[Call, ...]
    took_s: float = 0.0
    not_reached: tuple[str, ...] = ()
    stopped_by: str | None = None
    trace: Any = None

    @property
    def fits(self) -> list[Call]:
        return [call for call in self.calls if call.kind == "fit"]

    @property
    def again_s(self) -> float:
        """About how long it would take to measure again, with nothing left to observe."""
        return self.took_s - sum(call.observing_s for call in self.calls)

    @property
    def is_known(self) -> bool:
        """Whether the length of each epoch is."""
        return all(call.time.is_known for call in self.calls if call.time)

    def lines(self) -> list[LineCalls]:
        """Group the calls by the line that made them."""
        by_line: dict[int, list[Call]] = {}
        for call in self.calls:
            by_line.setdefault(call.line, []).append(call)
        lines = []
        for calls in by_line.values():
            missing = 0
            if calls[0].place in self.not_reached:
                missing = max((calls[0].watched_calls or 0) - len(calls), 0)
            lines.append(LineCalls(tuple(calls), missing))
        return lines

    def seconds(self, stopped_at: int | None = None) -> float:
        """Return the whole job's time. With `stopped_at`, fits that may stop early do so there."""
        return sum(line.before_calls_s() + line.in_calls_s(stopped_at) for line in self.lines())

    def step_s(self) -> float:
        """Add up one step of each timed fit, with its share of the rest of a later epoch."""
        return sum(call.time.epoch_s / call.time.steps for call in self.fits if call.time)

    def noise(self) -> float:
        """Return the standard error of `seconds` that the epochs' spread shows, as a share."""
        return math.hypot(*(line.error_s() for line in self.lines())) / self.seconds()

    def expecting_as(self, other: "Measurement") -> "Measurement":
        """Take over what an earlier watched run showed of the other version's calls.

        An edit moves lines, so such a run is recognised in only one of two versions.
        """
        watched = {(call.line, call.kind, call.epochs): call for call in other.calls}
        calls = []
        for call in self.calls:
            twin = watched.get((call.line, call.kind, call.epochs), call)
            epochs = twin.watched_epochs or call.watched_epochs
            count = twin.watched_calls or call.watched_calls
            calls.append(replace(call, watched_epochs=epochs, watched_calls=count))
        return replace(self, calls=tuple(calls))


def _after_first(values: list[float]) -> list[float]:
    """Leave out a line's first call if there are others, since it also warms the framework up."""
    return values[1:] or values
