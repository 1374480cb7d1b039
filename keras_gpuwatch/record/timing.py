"""Where the time of a step and of a whole fit went. None means "not measured"."""

from dataclasses import dataclass, field
from typing import Literal

# The owners of a call's seconds. `diagnosis/time_parts.py` gives each its time.
PartId = Literal[
    "input_wait",
    "compute",
    "callbacks",
    "validation",
    "compile",
    "recompile",
    "between_epochs",
    "stalls",
    "unfinished_step",
    "setup",
    "watcher",
    "other",
]
NotYetKnown = Literal["validation", "epoch_end", "cache"]


@dataclass(frozen=True)
class StepMs:
    """Milliseconds per batch. Where input wait is unavailable, so is compute."""

    total: float | None = None
    input_wait: float | None = None
    compute: float | None = None
    other: float | None = None

    def is_possible(self) -> bool:
        """Whether each part lies between zero and the whole step."""
        parts = [ms for ms in (self.input_wait, self.compute, self.other) if ms is not None]
        return all(-1e-6 < ms < (self.total or 0.0) + 1e-6 for ms in parts)


@dataclass(frozen=True)
class FitSeconds:
    """The whole fit. The parts add up to `total`; an unmeasured part is inside `other`."""

    total: float = 0.0
    compile: float | None = None
    recompile: float | None = None
    input_wait: float | None = None
    compute: float | None = None
    callbacks: float | None = None
    validation: float | None = None
    watcher: float | None = None
    other: float | None = None


@dataclass(frozen=True)
class CallbackTime:
    """Seconds for which one callback held up training, by hook."""

    name: str
    total_s: float
    hooks_s: dict[str, float] = field(default_factory=dict)

    @property
    def once_s(self) -> float:
        """In the hooks that run once for a whole fit."""
        return self.hooks_s.get("on_train_begin", 0.0) + self.hooks_s.get("on_train_end", 0.0)

    def in_hooks_s(self, prefix: str) -> float:
        return sum(seconds for hook, seconds in self.hooks_s.items() if hook.startswith(prefix))


@dataclass(frozen=True)
class Recompiles:
    """Compilations after the first."""

    count: int
    varying: tuple[str, ...] = ()  # such as "axis 1 of input 0 (12 to 96)"
    for_new_shapes: int | None = None  # of `count`
    padding_ms: float | None = None  # filled up to 0.1.11

    @property
    def batch_axis_varies(self) -> bool:
        """Whether what varies first is the number of samples. Format 1 stores that as text."""
        return bool(self.varying) and self.varying[0].startswith("axis 0 ")


@dataclass(frozen=True)
class Validation:
    """The seconds are the parts of `FitSeconds.validation`, and add up to it."""

    runs: int
    steps: int
    input_wait_s: float | None = None
    recompile_s: float | None = None
    recompiles: Recompiles | None = None
    stalls_s: float | None = None  # TensorFlow freeing its iterator, in Keras 3
    # What each run costs however few batches it has: setting it up and ending it, starting and
    # stopping its workers, and waiting for its first batch longer than for the others.
    # Up to 0.2.0, that wait was part of `input_wait_s`.
    starting_s: float | None = None
    compute_s: float | None = None  # the steps, less their wait and their compiling
    later_run_s: float | None = None  # the mean of the finished runs after the first


@dataclass(frozen=True)
class TimeDetail:
    """A closer look at the parts of `FitSeconds`."""

    epochs: int = 0
    first_epoch_steps: int | None = None  # once a second has begun
    between_epochs_s: float | None = None  # part of `other`
    callbacks: tuple[CallbackTime, ...] = ()  # slowest first
    validation: Validation | None = None
    recompiles: Recompiles | None = None
    steady_steps: int = 0
    fetch_ms: float | None = None  # per batch; above input wait where it overlaps compute
    handover_ms: float | None = None  # of that, receiving it from a worker that has made it
    device_sync_s: float | None = None  # part of `compute`: Keras waiting for a step's logs
    # Per batch, and part of `compute`: Keras slicing and copying it while the device stands idle.
    copy_ms: float | None = None
    capture_drag_s: float | None = None  # part of `watcher`: what captures added to their steps
    setup_s: float | None = None  # part of `other`: the call up to its first epoch, if seen
    unfinished_step_s: float | None = None  # part of `other`: a step that is open, or that failed
    # Parts of `input_wait`:
    input_restart_s: float | None = None  # starting and stopping each epoch's loader
    loader_hooks_s: float | None = None  # of that, in the loader's own epoch hooks
    epoch_start_wait_s: float | None = None  # in the first step of each epoch but the first
    first_epoch_wait_s: float | None = None  # in the steps of the first epoch
    first_step_wait_s: float | None = None  # of that, in the first step
    # Part of `between_epochs_s`: TensorFlow stalling as it frees an epoch's iterator.
    iterator_stalls: int | None = None
    iterator_stalls_s: float | None = None
    # Filled up to 0.1.11.
    epoch_end_compute_ms: float | None = None
    loader_work_s: float | None = None
    passing_ms: float | None = None
    paused_steps: int | None = None
    loader_cpu_ms: float | None = None
    latest_fetches_ms: tuple[float, ...] = ()
    fetch_with_profiled_ms: float | None = None
    first_step_stall_s: float | None = None


@dataclass(frozen=True)
class Progress:
    """How far a call of Keras's has got, of what it plans."""

    planned_epochs: int  # without those that `initial_epoch` skips
    planned_epoch_steps: int | None = None  # None where Keras does not know
    validates: bool = False
    ended_epochs: int = 0
    ended_steps: int = 0  # in those epochs
    ended_validations: int = 0
    epoch_steps: tuple[int, ...] = ()  # of the first few epochs that ended


@dataclass(frozen=True)
class Forecast:
    """The whole call if it runs its planned epochs: its time so far, and the rest at its pace."""

    total_s: float
    avoidable_s: float  # in which the model stands still for input, callbacks or overhead
    epochs: int = 1
    parts_s: dict[str, float] = field(default_factory=dict)  # by `PartId`; they add up to `total_s`
    left_out: tuple[NotYetKnown, ...] = ()


@dataclass(frozen=True)
class Calls:
    """Short calls of `fit`, `evaluate` or `predict` from one line. The first is only counted."""

    kind: str
    place: str  # "train.py:41"
    count: int
    steps: int
    total_s: float
    steps_s: float  # of that, inside steps; the rest is each call's set-up


@dataclass(frozen=True)
class StepSpan:
    """Consecutive steady-state steps. Steps count from 1 within the fit."""

    first_step: int
    last_step: int
    steps: int
    start_s: float
    mean_ms: StepMs
    max_ms: StepMs  # the slowest step, and its own split
    slowest_step: int
    samples_per_s: float | None = None
    # Means by scalar tag, such as "gpu0/utilization_pct". Empty where no sample fell here.
    readings: dict[str, float] = field(default_factory=dict)
