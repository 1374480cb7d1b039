"""Which parts of a run are switched on."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_gpuwatch import options
from keras_gpuwatch.options import ProfileSteps, StepRanges, UpdateFreq, parse_profile_steps
from keras_gpuwatch.store import files
from keras_gpuwatch.system.monitor_options import MonitorOptions


@dataclass(frozen=True)
class Plan:
    """What one callback asks for. Steps are always measured, since every part needs their axis."""

    log_dirs: tuple[str, ...]  # each gets the scalars and the report
    update_freq: UpdateFreq | None = None  # None writes no step-time scalars
    monitor: MonitorOptions | None = None
    placement: bool = False
    profile_steps: ProfileSteps = ()
    capture_dir: str | None = None
    summary: bool = False
    verbose: bool = True
    epoch_logs: bool = False
    implicit: bool = False  # only the flag or `enable()` asks for this fit

    @property
    def ranges(self) -> StepRanges:
        return () if self.profile_steps == "auto" else self.profile_steps


def full_plan(given: options.Options) -> Plan:
    """Return the plan of `GPUWatch` and of the flag, which has every part."""
    chosen = options.resolve(given)
    return Plan(
        log_dirs=(files.resolve(chosen.log_dir or ""),),
        update_freq=chosen.update_freq,
        monitor=MonitorOptions(),
        placement=True,
        profile_steps=chosen.profile_steps or (),
        summary=True,
        verbose=bool(chosen.verbose),
        epoch_logs=bool(chosen.epoch_logs),
    )


def combine(plans: Sequence[Plan]) -> Plan:
    """Merge the plans of one fit. A single-purpose callback's choices beat `GPUWatch`'s."""
    specific_first = sorted(plans, key=lambda plan: plan.summary)
    ranges = parse_profile_steps([pair for plan in plans for pair in plan.ranges])
    profile_steps: ProfileSteps = ranges
    profiling = [plan for plan in specific_first if plan.ranges]
    if not ranges:
        profiling = [plan for plan in specific_first if plan.profile_steps]
        profile_steps = "auto" if profiling else ()
    log_dirs = [log_dir for plan in reversed(specific_first) for log_dir in plan.log_dirs]
    return Plan(
        log_dirs=tuple(dict.fromkeys(log_dirs)),
        update_freq=next((plan.update_freq for plan in specific_first if plan.update_freq), None),
        monitor=next((plan.monitor for plan in specific_first if plan.monitor), None),
        placement=any(plan.placement for plan in plans),
        profile_steps=profile_steps,
        capture_dir=profiling[0].log_dirs[0] if profiling else None,
        summary=any(plan.summary for plan in plans),
        verbose=all(plan.verbose for plan in plans),
        epoch_logs=any(plan.epoch_logs for plan in plans),
        implicit=all(plan.implicit for plan in plans),
    )
