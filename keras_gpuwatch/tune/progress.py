"""How far the trials of one fit have got. It outlives the process that a trial brings down."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Sites
from keras_gpuwatch.record.trials import Outcome, Trial
from keras_gpuwatch.tune.interval import Speedup
from keras_gpuwatch.tune.measurement import CallTime

SECONDS = 120.0
BASELINE = "baseline"  # in place of a trial's id, while the fit is watched as it is


@dataclass(frozen=True)
class Kept:
    """A fix that pays on top of those that were kept before it.

    Attributes:
        gain: Of an epoch after the first.
        time: The fit's, with this fix and those before it.
    """

    trial: Trial
    advice: Advice
    gain: Speedup
    time: CallTime


@dataclass(frozen=True)
class SearchProgress:
    """The baseline of one fit, and what its trials have shown so far.

    Attributes:
        report: The baseline's, and `time` and `parts_s` what it shows of the whole fit.
        first_steps_s: Its first step of training and of validation, if they had been compiled.
        log_dir: That of the user's own `GPUWatch`.
        plan: The fixes that train the same, and `unsafe` those that pay but do not.
        lacked_time: The trials that did not fit in the time.
        left_s: Of the time for trials, as this was told.
        needs_s: About how many seconds the baseline and one trial take, if these were too few.
    """

    report: Report | None = None
    time: CallTime | None = None
    parts_s: dict[Data, float] = field(default_factory=dict)
    first_steps_s: float = 0.0
    epochs: int | None = None
    logs: dict[str, Any] = field(default_factory=dict)
    sites: Sites = field(default_factory=Sites)
    log_dir: str | None = None

    planned: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    plan: tuple[Kept, ...] = ()
    unsafe: tuple[Kept, ...] = ()
    lacked_time: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    running: str | None = None
    left_s: float | None = None
    needs_s: float | None = None
    finished: bool = False

    @property
    def validation_share(self) -> float:
        """Of a full epoch."""
        return self.parts_s["validation"] / sum(self.parts_s.values())

    @property
    def pending(self) -> list[str]:
        """The planned trials that are still to run."""
        done = {*(trial.id for trial in self.trials), *self.lacked_time}
        return [trial_id for trial_id in self.planned if trial_id not in done]

    @property
    def changes(self) -> tuple[Change, ...]:
        """All those of the plan."""
        every = (change for kept in self.plan for change in kept.advice.changes)
        return tuple(dict.fromkeys(every))

    @property
    def gain(self) -> Speedup:
        """The plan's, for an epoch after the first."""
        return functools.reduce(Speedup.then, (kept.gain for kept in self.plan), Speedup(1, 1, 1))

    def with_trial(self, trial: Trial) -> "SearchProgress":
        return replace(self, trials=(*self.trials, trial))

    def describe(self) -> str:
        """Say what is running, for a line of status."""
        if self.running in self.planned:
            number = self.planned.index(self.running) + 1
            return f"trial {number} of {len(self.planned)}: {self.running}"
        return "watching the fit as it is"


def not_measured(trial_id: str, note: str, outcome: Outcome = "skipped", change: str = "") -> Trial:
    """Return a trial that has no figure, with a note that says why."""
    why = "It was not measured, and so not compared."
    change = change or TRIALS[trial_id].title
    return Trial(
        trial_id, change, outcome, changes_training=why, note=note, training="unknown", why=why
    )


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."


def parse_only(only: Any) -> tuple[str, ...] | None:
    """Check the trials' ids, given in a list, or as text with commas or spaces between them."""
    if only is None:
        return None
    words = only.replace(",", " ").split() if isinstance(only, str) else list(only)
    ids = [str(word).lower().replace("-", "_") for word in words]
    for trial_id in ids or [""]:
        if trial_id not in TRIALS:
            raise ValueError(f"there is no trial {trial_id!r}. Use {', '.join(TRIALS)}.")
    return tuple(dict.fromkeys(ids))
