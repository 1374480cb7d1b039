"""What `try` measured."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["faster", "no_gain", "slower", "failed", "skipped"]


@dataclass(frozen=True)
class Baseline:
    samples_per_s: float | None = None
    step_ms: float | None = None


@dataclass(frozen=True)
class Trial:
    id: str
    change: str  # the line to write
    outcome: Outcome
    speedup: float | None = None
    low: float | None = None  # with `high`, the 95% interval
    high: float | None = None
    changes_training: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class Trials:
    baseline: Baseline
    trials: tuple[Trial, ...] = ()
    best: Trial | None = None  # the winners that leave training as it was, measured together
