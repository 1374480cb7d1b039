"""How far the trials have got. It outlives the process that a trial brings down."""

from dataclasses import dataclass, field
from typing import Any

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Sites
from keras_gpuwatch.record.trials import SlowLine, Trial

BEST, SECONDS = "best", 120.0
NO_TIME = "It did not fit in the time. Allow more seconds."


@dataclass(frozen=True)
class JobSeconds:
    """The parts of the user's whole job, as it is."""

    start_s: float = 0.0  # up to the fit, and its compilation
    first_step_s: float = 0.0  # of training and of validation, once compiled
    training_s: float = 0.0  # of one epoch
    validation_s: float = 0.0
    epochs: int | None = None
    compile_s: float = 0.0

    @property
    def epoch_s(self) -> float:
        return self.training_s + self.validation_s


@dataclass(frozen=True)
class Measured:
    advice: Advice
    more_compile_s: float = 0.0
    on_top_of: tuple[str, ...] = ()  # the trials whose changes both sides had


@dataclass(frozen=True)
class Progress:
    report: Report | None = None  # the baseline's
    job: JobSeconds = field(default_factory=JobSeconds)
    sites: Sites = field(default_factory=Sites)
    log_dir: str | None = None  # that of the user's own `GPUWatch`
    planned: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    measured: dict[str, Measured] = field(default_factory=dict)
    together: tuple[tuple[str, ...], Trial] | None = None  # the winners, and how they did
    slow_lines: tuple[SlowLine, ...] = ()
    notes: tuple[str, ...] = ()
    running: str | None = None
    finished: bool = False

    @property
    def pending(self) -> list[str]:
        return [one for one in self.planned if all(trial.id != one for trial in self.trials)]

    def describe(self) -> str:
        if self.running in self.planned:
            number = self.planned.index(self.running) + 1
            return f"trial {number} of {len(self.planned)}: {self.running}"
        return "the winners together" if self.running == BEST else "watching the fit as it is"


def parse_only(only: Any) -> tuple[str, ...] | None:
    """Takes ids in a list, or as text with commas or spaces between them."""
    if only is None:
        return None
    ids = only.replace(",", " ").split() if isinstance(only, str) else list(only)
    ids = [str(one).lower().replace("-", "_") for one in ids]
    if not ids or (unknown := [one for one in ids if one not in TRIALS]):
        raise ValueError(
            f"there is no trial {unknown[0] if ids else ''!r}. Use {', '.join(TRIALS)}."
        )
    return tuple(dict.fromkeys(ids))
