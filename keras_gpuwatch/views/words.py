"""The wording and number formats that the page and the terminal share."""

from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.report import Finding, Report

UNAVAILABLE = "unavailable"
STALLS = "TensorFlow stalls"

_DISPATCH = {
    "eager_step": "Training is slowed by running each step eagerly, without compiling it.",
    "small_steps": "The steps are so small that the cost of starting each one sets the pace.",
}


def verdict_sentence(report: Report) -> str:
    """Say in one plain sentence what limits the fit. It holds no users' text."""
    if report.step_ms.total is None and report.steps > 0 and not _could_be_warming_up(report):
        return "Steps were not timed: use GPUWatch or StepTimer to get a verdict."
    straggler = _straggler_sentence(report)
    if straggler is not None:
        return straggler
    if report.verdict == "too_short":
        return "Too few steps for a verdict: it takes 10 after the first."
    if report.verdict == "overhead_bound":
        return _overhead_sentence(report)
    share = report.input_wait_share
    if report.verdict == "input_bound":
        placement = report.devices.placement
        who = "the GPU" if placement is not None and placement.on_gpu else "the model"
        if share is None:
            return f"Training is starved for input: {who} waits for data."
        return f"Training is starved for input: {who} waits for data {percent(share)} of each step."
    if share is None:
        return "The time goes to the steps themselves; how much of it is input wait is unavailable."
    return f"The model's own work sets the pace: input wait is {percent(share)} of each step."


def _could_be_warming_up(report: Report) -> bool:
    """A timed fit has no steady-state step yet while it has only compiled or been profiled."""
    return report.time_s.compile is not None


def _straggler_sentence(report: Report) -> str | None:
    """A merged report has the slow worker's verdict but the first worker's figures."""
    for finding in report.findings:
        worker = finding.evidence.get("worker")
        if finding.id == "straggler" and type(worker) is int:
            waits = finding.evidence.get("cause") == "input_wait"
            why = "it waits for its input" if waits else "its callbacks are slow"
            return f"Worker {worker} holds up the others: {why}."
    return None


def _overhead_sentence(report: Report) -> str:
    known = {*_DISPATCH, "slow_callback", "validation_heavy", "recompiling"}
    top = next((finding.id for finding in report.findings if finding.id in known), None)
    if top in _DISPATCH:
        return _DISPATCH[top]
    time = report.time_s
    overheads = {
        "callbacks take": time.callbacks or 0.0,
        "validation takes": time.validation or 0.0,
        "recompiling for new input shapes takes": time.recompile or 0.0,
        "the gaps between epochs take": report.time_detail.between_epochs_s or 0.0,
    }
    what, seconds = max(overheads.items(), key=lambda item: item[1])
    working_s = time.total - (time.compile or 0.0)
    if working_s <= 0 or seconds < 0.1 * working_s:
        return "Training is slowed by overhead around the model's work."
    return f"Training is slowed by overhead: {what} {percent(seconds / time.total)} of the fit."


def duration(seconds: float | None) -> str:
    """Such as "340 ms", "12.3 s", "4 min 05 s" or "2 h 03 min"."""
    if seconds is None:
        return UNAVAILABLE
    if seconds == 0:
        return "0 s"
    if seconds < 59.95:
        return milliseconds(seconds * 1000)
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest:02} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min"


def milliseconds(ms: float | None) -> str:
    """Such as "0.0042 ms", "0.42 ms", "12.3 ms" or "1.50 s"."""
    if ms is None:
        return UNAVAILABLE
    if ms >= 59_950:
        return duration(ms / 1000)
    return f"{number(ms / 1000)} s" if ms >= 999.5 else f"{number(ms)} ms"


def number(value: float | None) -> str:
    """Three significant digits (two below 1), and never an exponent."""
    if value is None:
        return UNAVAILABLE
    if value == 0:
        return "0"
    if 0 < value < 0.0001:
        return "<0.0001"
    steps = ((99.95, 0), (9.995, 1), (0.0995, 2), (0.00995, 3))
    decimals = next((decimals for least, decimals in steps if abs(value) >= least), 4)
    return f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    """A share of 0 to 1, never rounded to nothing or to everything."""
    if share is None:
        return UNAVAILABLE
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def memory(mib: float) -> str:
    return f"{mib:,.0f} MiB"


def gain(speedup: float | None) -> str:
    """Such as "12% faster" or "3.4x faster". The caller adds "about" or "up to"."""
    if speedup is None:
        return UNAVAILABLE
    if speedup < 1:
        return "no faster"
    if speedup < 1.495:
        return f"{percent(speedup - 1)} faster"
    return f"{speedup:.1f}x faster" if speedup < 9.95 else f"{speedup:,.0f}x faster"


def finding_gain(finding: Finding) -> str | None:
    """Such as "about 2.0x faster". The gain of `input_bound` is a ceiling, not a prediction."""
    if finding.speedup is None:
        return None
    if finding.speedup < 1.025:
        return "next to no gain by itself"
    return f"{'up to' if finding.id == 'input_bound' else 'about'} {gain(finding.speedup)}"


def all_parts(report: Report) -> dict[str, float | None]:
    """Every part of the fit by label, in seconds. An unmeasured part is None, inside "other"."""
    time, gaps_s = report.time_s, report.time_detail.between_epochs_s
    stalls_s = min(report.time_detail.iterator_stalls_s or 0.0, gaps_s or 0.0)
    return {
        "input wait": time.input_wait,
        "compute": time.compute,
        "callbacks": time.callbacks,
        "validation": time.validation,
        "first compile": time.compile,
        "recompiling": time.recompile,
        "between epochs": gaps_s and gaps_s - stalls_s,
        STALLS: gaps_s and stalls_s,
        "watcher": time.watcher,
        "other": None if time.other is None else max(time.other - (gaps_s or 0.0), 0.0),
    }


def fit_parts(report: Report) -> list[tuple[str, float]]:
    """The parts that took any time, as (label, seconds). They add up to the fit's total."""
    unsplit = report.time_s.compute is None and report.steps > 0
    return [
        ("steps and other" if label == "other" and unsplit else label, seconds)
        for label, seconds in all_parts(report).items()
        if seconds
    ]


def settings(report: Report) -> dict[str, str]:
    """How the fit was set up, by name. What is unknown is absent."""
    loader = report.inputs.loader
    values = {
        "model": report.model_name,
        "device": report.devices.summary,
        "host": report.environment.host_name,
        **vars(report.environment.settings),
        "sync_forced_by": ", ".join(report.environment.settings.sync_forced_by) or "nothing",
        "loader": loader.kind,
        "loader workers": loader.workers,
        "loader processes": loader.processes if loader.workers else None,
        "loader stages": ", ".join(map(_stage, loader.stages)) or None,
    }
    del values["log_dir"]  # differs between any two runs, and says nothing about speed
    return {name: str(value) for name, value in values.items() if value is not None}


def _stage(stage: Stage) -> str:
    calls = "AUTOTUNE" if stage.parallel_calls == -1 else stage.parallel_calls
    details = [stage.name or stage.function, stage.fixed_size, calls and f"parallel={calls}"]
    listed = ", ".join(str(detail) for detail in details if detail)
    return f"{stage.kind}({listed})" if listed else stage.kind
