"""The user's training, and the ways in which a trial sets it up differently."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from keras_gpuwatch.backends.keras.variants import Variant
from keras_gpuwatch.record.report import Report


class Skip(Exception):
    """A trial cannot apply. The message says why."""


class Failed(Exception):
    """A trial ran, and its result cannot be used. The message says why."""


@dataclass(frozen=True)
class Setup:
    data: Any
    arguments: dict[str, Any] = field(default_factory=dict)  # `fit`'s others
    callbacks: tuple[Any, ...] = ()
    variant: Variant = field(default_factory=Variant)
    batch_factor: int = 1  # its batches are this many times as large
    queued: int = 0  # batches that may be ready at once, and so are not timed
    torch_threads: int | None = None


@dataclass(frozen=True)
class Candidate:
    """One way to make a trial's change."""

    line: str
    apply: Callable[[Setup], Setup]
    changes_training: str | None = None
    note: str | None = None


class Runner(Protocol):
    """Trains for a while: through `fit`, or by feeding a hand-written loop."""

    is_loop: bool

    def watch(self, setup: Setup, watch: Any, seconds: float) -> None:
        """Train under a `GPUWatch`, for long enough to diagnose, and about `seconds` at most."""

    def step_s(self, setup: Setup, window_s: float, epoch_steps: int | None) -> float:
        """Return the time per batch of the baseline's size, over `window_s` or a little more.

        With `epoch_steps`, whole epochs of that many such batches are timed.
        """

    def forget_variants(self) -> None: ...


@dataclass(frozen=True)
class Job:
    runner: Runner
    base: Setup
    scratch: str  # a folder for what would be written
    unrun_callbacks: tuple[Any, ...] = ()  # those that might write
    log_dir: str | None = None


@dataclass(frozen=True)
class Known:
    """What the trials go by."""

    job: Job
    report: Report  # the baseline's
    epoch_steps: int | None  # None where an epoch is too long to be timed whole
