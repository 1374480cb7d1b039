"""A loader in the background sets a pace that no fix to the rest of the step can beat."""

import math
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import working_s
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.report import Finding, Report


def behind_loader(
    report: Report, finding: Finding, between_steps_s: float = 0.0, early_s: float = 0.0
) -> Finding:
    """Cut a finding's gain by the part that would only turn into input wait.

    `between_steps_s` is how much of its lost time lies outside the steady steps. `early_s` is
    as in `costed`.
    """
    supply = supply_of(report)
    if supply is None or not supply.loader.overlapped or supply.loader.kind == "arrays":
        return finding
    needed_s, lost_s = _loader_needs_s(supply), finding.time_lost_s or 0.0
    # The fit's own wait counts, since the steps after a pause find their batches ready.
    steps_s = supply.wait_cost_s + supply.drain_s + supply.busy_ms * report.steps / 1000
    saved_s = max(steps_s + between_steps_s - needed_s, 0.0)
    if not needed_s or not supply.is_worth(lost_s - saved_s):
        return finding
    # Where the two compete for the cores or the GIL, the loader speeds up by an unknown amount.
    competes = supply.is_saturated or supply.is_gil_bound
    batch_ms, gains = 1000 * needed_s / report.steps, supply.is_worth(saved_s)
    cut = costed(
        report,
        finding.id,
        lost_s=saved_s,
        predicts=finding.speedup is not None and not competes,
        early_s=early_s,
        summary=(
            f"{finding.summary} But the input works meanwhile and needs {batch_ms:.3g} ms per "
            f"batch, so {'part' if gains else 'nearly all'} of the time saved would become waiting."
        ),
        fix=(
            f"{finding.fix} A faster input would gain the rest."
            if gains
            else f"Speed up the input first. Then: {finding.fix}"
        ),
        **finding.evidence,
        loader_batch_ms=batch_ms,
    )
    if cut.severity == "info" and not supply.is_starved:  # no other finding would warn
        serious = lost_s >= thresholds.WARNING_SHARE * working_s(report)
        return replace(cut, severity="warning" if serious else "info")
    return cut


def _loader_needs_s(supply: Supply) -> float:
    """The least time in which the loader can make the fit's batches. Zero where it is unknown."""
    work_s = supply.report.time_detail.loader_work_s
    steps_s = supply.step_ms * supply.report.steps / 1000 + supply.drain_s
    seen_s = (work_s or 0.0) / _batches_at_once(supply)
    # Probes see all the work of a Python loader's threads, but only part of a pipeline's.
    seen_resting = work_s is not None and supply.loader.workers is not None
    seen_resting &= seen_s < thresholds.LOADER_NEVER_RESTS * steps_s
    if supply.is_starved and not supply.workers_keep_up and not seen_resting:
        return max(seen_s, steps_s)
    return seen_s


def _batches_at_once(supply: Supply) -> float:
    if supply.loader.workers is not None:
        return max(supply.loader.workers, 1)
    calls = [stage.parallel_calls or 1 for stage in supply.loader.stages if stage.calls_python]
    return sum(count if count > 0 else supply.cores for count in calls) or math.inf
