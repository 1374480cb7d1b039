"""What `try` and `verify` measured."""

from dataclasses import dataclass
from typing import Literal

from keras_gpuwatch.record.places import SlowLine as SlowLine

Outcome = Literal["faster", "no_gain", "slower", "failed", "skipped"]
Training = Literal["identical", "equivalent", "different", "unknown"]

LIKELY_GAIN = 1.1  # above this, a speed-up whose interval includes 1 speaks against no fix


@dataclass(frozen=True)
class Sameness:
    """Whether two versions of a fit train the same."""

    training: Training
    why: str  # the first evidence, or what stood in the way
    covered: str = "Nothing was compared."

    @property
    def is_same(self) -> bool:
        return self.training in ("identical", "equivalent")


@dataclass(frozen=True)
class FitVerification:
    """One line that fits. The seconds are those of all its calls."""

    place: str
    calls: int
    before_s: float | None
    after_s: float | None
    training: Training


@dataclass(frozen=True)
class Verification:
    """The seconds run from the command's start to the end of its last Keras call."""

    training: Training
    why: str
    covered: str
    before_s: float | None = None
    after_s: float | None = None
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    assumed: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    place: str | None = None  # of the first fit
    fits: tuple[FitVerification, ...] = ()
    not_covered: tuple[str, ...] = ()  # a sentence for each part of the edit that was not compared
    # Where a fit may stop early: the epoch from which the edit has made up for what it costs.
    pays_from_epoch: int | None = None

    @property
    def is_same(self) -> bool:
        return self.training in ("identical", "equivalent")

    @property
    def is_hidden_by_noise(self) -> bool:
        """Whether it trains the same and looks like a gain, though its interval includes 1."""
        return self.is_same and (self.low or 0.0) <= 1 and (self.speedup or 0.0) > LIKELY_GAIN


@dataclass(frozen=True)
class Baseline:
    samples_per_s: float | None = None
    step_ms: float | None = None


@dataclass(frozen=True)
class Trial:
    """Its speed-up is that of an epoch after the first, with its callbacks and validation."""

    id: str
    change: str  # what to write
    outcome: Outcome
    speedup: float | None = None
    low: float | None = None  # with `high`, the 95% interval
    high: float | None = None
    changes_training: str | None = None  # None only where it trains the same
    note: str | None = None
    training: Training | None = None  # None in reports from before 0.3.0
    why: str | None = None
    covered: str | None = None
    left_out: str | None = None  # why a trial that is faster is not part of `best`
    place: str | None = None  # of the fit, in a script with several that got trials

    @property
    def is_hidden_by_noise(self) -> bool:
        """Whether it looks like a gain, though its interval still includes 1."""
        return self.outcome == "no_gain" and (self.speedup or 0.0) > LIKELY_GAIN


@dataclass(frozen=True)
class Trials:
    baseline: Baseline
    trials: tuple[Trial, ...] = ()
    best: Trial | None = None  # the plan, each of its fixes measured on top of those before
    slow_lines: tuple[SlowLine, ...] = ()  # costliest first
    notes: tuple[str, ...] = ()  # such as what was stopped, and what was kept
    plan: tuple[str, ...] = ()  # the edits that make up `best`, the one that saves most first
    patch: str | None = None  # a unified diff
    verified: Verification | None = None  # of the patched script
    written: tuple[str, ...] = ()  # the files that `--fix` changed
    by_hand: tuple[str, ...] = ()  # edits that could not be made for the user, each with its reason
    needs_seconds: int | None = None  # about how many to allow, if no fix fitted in the time
