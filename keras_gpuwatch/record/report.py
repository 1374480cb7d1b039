"""The report of one fit: format 1."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from keras_gpuwatch.record.account import CallTotals
from keras_gpuwatch.record.codec import ReportError, decode, encode
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.record.inputs import Inputs
from keras_gpuwatch.record.look import Look
from keras_gpuwatch.record.model import FrozenPart, LayerTime, Memory, OutOfMemory
from keras_gpuwatch.record.places import CostlyOp, SlowLine, Standstill
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.record.timing import (
    Calls,
    FitSeconds,
    Forecast,
    PartId,
    Progress,
    StepMs,
    StepSpan,
    TimeDetail,
)
from keras_gpuwatch.record.trials import Trials

FORMAT_VERSION = 1

Verdict = Literal["input_bound", "overhead_bound", "compute_bound", "too_short"]
CallKind = Literal["fit", "evaluate", "predict"]
Severity = Literal["info", "warning", "critical"]
CostIs = Literal["about", "at least", "up to"]


@dataclass(frozen=True)
class Finding:
    """One cause of lost time. `summary` and `fix` are plain text; backticks mark code."""

    id: str
    severity: Severity
    summary: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    speedup: float | None = None  # for the fit without first compilation
    time_lost_s: float | None = None  # what ranks it; rough where `speedup` is None
    speedup_basis: Literal["bound", "measured"] | None = None
    trial: str | None = None  # the id under which `keras-gpuwatch try` measures the fix
    part: PartId | None = None  # the part of the call's time in which its cost lies
    cost_s: float | None = None  # in the time of `Report.forecast`, or else in the time so far
    cost_is: CostIs | None = None


@dataclass(frozen=True)
class Capture:
    first_step: int
    last_step: int
    path: str  # its folder, whose name is the session's name in the Profile tab
    profiler: str = "tensorflow"  # or "jax" or "torch"; the Profile tab cannot read torch's
    reason: str = "requested"  # or "input_bound", "slowdown" or "layers", when taken by "auto"
    note: str | None = None
    original_path: str | None = None  # where `path` holds a copy that was mended for that tab
    # As `keras-gpuwatch capture` gives them, if it was read.
    steps: int | None = None
    step_ms: float | None = None
    input_wait_share: float | None = None
    gpu_busy_share: float | None = None


@dataclass(frozen=True)
class EpochLoss:
    """As Keras gave them to `on_epoch_end`. None where it gave none, or where one diverged."""

    epoch: int  # from 1, and counting any `initial_epoch`
    loss: float | None = None
    val_loss: float | None = None
    diverged: bool = False  # whether one of them was NaN, infinite or too large to store


@dataclass(frozen=True)
class Settings:
    """How the fit was set up."""

    backend: str | None = None
    keras2: bool = False
    loop: Literal["fit", "custom"] = "fit"
    batch_size: int | None = None
    steps_per_execution: int = 1
    eager: bool | None = None
    jit_compile: bool | None = None
    auto_jit: bool | None = None  # whether TensorFlow was told to use XLA wherever it can
    dtype_policy: str | None = None
    weight_tensors: int | None = None
    validation_freq: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    seed: int | None = None  # as given to `keras.utils.set_random_seed`
    sync_forced_by: tuple[str, ...] = ()  # callbacks that end Keras's asynchronous dispatch
    workers: int = 1
    replicas: int = 1  # under a TensorFlow strategy
    epochs: int | None = None  # as planned
    steps_per_epoch: int | None = None
    batch_callbacks: tuple[str, ...] = ()  # those with a hook for each training batch
    validation_readers: tuple[str, ...] = ()  # callbacks that may act on validation's figures
    # The watcher's own options, as resolved.
    log_dir: str | None = None
    profile_steps: str | None = None
    update_freq: str | None = None

    @property
    def traces_all_lengths(self) -> bool:
        """Without XLA, Keras traces TensorFlow's step once. A GPU still tunes for each shape."""
        without_xla = self.jit_compile is False and not self.auto_jit
        return self.backend == "tensorflow" and without_xla and self.loop == "fit"


@dataclass(frozen=True)
class Environment:
    versions: dict[str, str] = field(default_factory=dict)
    settings: Settings = Settings()
    host_name: str | None = None
    in_notebook: bool = False  # whether the call was made in a notebook's kernel
    notebook_file: str | None = None  # its path, where the kernel was told that


class Worker(NamedTuple):
    """One process of a distributed fit."""

    rank: int = 0
    size: int = 1
    job: str = ""  # the same text on all workers of a job


@dataclass(frozen=True)
class WorkerSummary:
    worker: int
    complete: bool
    steps: int
    step_ms: StepMs
    samples_per_s: float | None = None
    host_name: str | None = None
    device: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """Everything known about one fit. `print` it, or call `to_dict()` for the JSON form."""

    fit_id: str
    started_at: str  # ISO 8601 in UTC, so that it sorts as text
    kind: CallKind = "fit"
    format_version: int = FORMAT_VERSION
    model_name: str = "model"
    run_dir: str | None = None
    worker: int = 0
    step_offset: int = 0  # the scalars' step is this plus the step within the fit
    complete: bool = False
    ended_early: bool = False  # known to have ended without completing
    ended_by: str | None = None  # the exception's class, where it was seen
    verdict: Verdict = "too_short"
    steps: int = 0
    samples_per_s: float | None = None
    step_ms: StepMs = field(default_factory=StepMs)
    input_wait_share: float | None = None
    input_wait_is_lower_bound: bool = False  # the input also slowed compute, by an unknown amount
    time_s: FitSeconds = field(default_factory=FitSeconds)
    time_detail: TimeDetail = field(default_factory=TimeDetail)
    timeline: tuple[StepSpan, ...] = ()
    findings: tuple[Finding, ...] = ()
    captures: tuple[Capture, ...] = ()
    inputs: Inputs = field(default_factory=Inputs)
    devices: Devices = field(default_factory=Devices)
    environment: Environment = field(default_factory=Environment)
    workers: tuple[WorkerSummary, ...] = ()  # filled when several workers' reports are merged
    layer_times: tuple[LayerTime, ...] = ()  # costliest first
    not_looked_inside: str | None = None  # why no automatic capture gave those, in a sentence
    frozen: FrozenPart | None = None
    memory: Memory = field(default_factory=Memory)
    out_of_memory: OutOfMemory | None = None
    calls: tuple[Calls, ...] = ()
    # The calls from the same line so far, where this one compiled again what an earlier one had.
    call_site: CallTotals | None = None
    inner_calls: tuple[CallTotals, ...] = ()  # made during this one; seen only under the flag
    losses: tuple[EpochLoss, ...] = ()  # of the first 50 epochs, and of the last
    # Both are in the form of `started_at`. A running fit keeps moving both, a fit that hangs only
    # the first, and one that was killed neither.
    updated_at: str | None = None  # when this report was made
    last_step_at: str | None = None  # when a step, of training or of validation, last finished
    trials: Trials | None = None
    source: Source = field(default_factory=Source)
    look: Look | None = None  # only under `try`
    progress: Progress | None = None  # None for a hand-written loop
    forecast: Forecast | None = None
    slow_lines: tuple[SlowLine, ...] = ()  # costliest first
    standstill: Standstill | None = None
    costly_ops: tuple[CostlyOp, ...] = ()  # costliest first

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values."""
        values: dict[str, Any] = encode(self)
        return values

    @classmethod
    def from_dict(cls, values: Any) -> "Report":
        """Rebuild a report from `to_dict()`'s result, or raise `ReportError`."""
        version = values.get("format_version") if isinstance(values, dict) else None
        if type(version) is not int or version < 1:
            raise ReportError("this is not a keras-gpuwatch report")
        if version > FORMAT_VERSION:
            raise ReportError(
                f"format_version {version} is newer than this release reads "
                f"({FORMAT_VERSION}); upgrade keras-gpuwatch"
            )
        report = decode(cls, values)
        steps = [report.step_ms]
        for window in report.timeline:
            steps += [window.mean_ms, window.max_ms]
        if not all(step.is_possible() for step in steps):
            raise ReportError("a step's parts are longer than the step")
        return report

    def __repr__(self) -> str:
        return f"<Report {self.fit_id}: {self.verdict}, {self.steps} steps>"

    def __str__(self) -> str:
        return str(_drawing().as_text(self))

    def _repr_html_(self) -> str:
        return str(_drawing().as_notebook_html(self))


def _drawing() -> Any:
    """The one import from a higher layer, by which a report prints itself."""
    from keras_gpuwatch.views import drawing

    return drawing
