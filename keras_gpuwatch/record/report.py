"""The report of one fit: format 1."""

from dataclasses import dataclass, field
from typing import Any, Literal

from keras_gpuwatch.record.codec import ReportError, decode, encode
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.record.inputs import Inputs
from keras_gpuwatch.record.timing import FitSeconds, StepMs, TimeDetail, Window

FORMAT_VERSION = 1

Verdict = Literal["input_bound", "overhead_bound", "compute_bound", "too_short"]
Severity = Literal["info", "warning", "critical"]


@dataclass(frozen=True)
class Finding:
    """One cause of lost time. `summary` and `fix` are plain text; backticks mark code."""

    id: str
    severity: Severity
    summary: str
    fix: str
    evidence: dict[str, Any] = field(default_factory=dict)
    speedup: float | None = None  # predicted, for the fit without first compilation
    time_lost_s: float | None = None  # what ranks it; rough where `speedup` is None


@dataclass(frozen=True)
class Capture:
    first_step: int
    last_step: int
    path: str  # its folder, whose name is the session's name in the Profile tab
    profiler: str = "tensorflow"  # or "jax" or "torch"; the Profile tab cannot read torch's
    reason: str = "requested"  # or "input_bound" or "slowdown", when taken by "auto"
    note: str | None = None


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
    dtype_policy: str | None = None
    weight_tensors: int | None = None
    validation_freq: int | None = None
    sync_forced_by: tuple[str, ...] = ()  # callbacks that end Keras's asynchronous dispatch
    workers: int = 1
    # The watcher's own options, as resolved.
    log_dir: str | None = None
    profile_steps: str | None = None
    update_freq: str | None = None


@dataclass(frozen=True)
class Environment:
    versions: dict[str, str] = field(default_factory=dict)
    settings: Settings = Settings()
    host_name: str | None = None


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
    format_version: int = FORMAT_VERSION
    model_name: str = "model"
    run_dir: str | None = None
    worker: int = 0
    step_offset: int = 0  # the scalars' step is this plus the step within the fit
    complete: bool = False
    verdict: Verdict = "too_short"
    steps: int = 0
    samples_per_s: float | None = None
    step_ms: StepMs = field(default_factory=StepMs)
    input_wait_share: float | None = None
    time_s: FitSeconds = field(default_factory=FitSeconds)
    time_detail: TimeDetail = field(default_factory=TimeDetail)
    timeline: tuple[Window, ...] = ()
    findings: tuple[Finding, ...] = ()
    captures: tuple[Capture, ...] = ()
    inputs: Inputs = field(default_factory=Inputs)
    devices: Devices = field(default_factory=Devices)
    environment: Environment = field(default_factory=Environment)
    workers: tuple[WorkerSummary, ...] = ()  # filled when several workers' reports are merged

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
        return decode(cls, values)

    def __repr__(self) -> str:
        return f"<Report {self.fit_id}: {self.verdict}, {self.steps} steps>"

    def __str__(self) -> str:
        from keras_gpuwatch.views.terminal import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from keras_gpuwatch.views.html import notebook_html

        return notebook_html(self)
