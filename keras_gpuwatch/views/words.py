"""The wording and number formats that the page and the terminal share."""

from collections.abc import Sequence

from keras_gpuwatch.diagnosis.facts import batch_shape, listed, used_gpus
from keras_gpuwatch.diagnosis.time_parts import time_parts
from keras_gpuwatch.record.inputs import Stage
from keras_gpuwatch.record.model import NO_LAYER, LayerTime, scaled_to
from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.record.report import Capture, Finding, Report
from keras_gpuwatch.record.timing import PartId
from keras_gpuwatch.record.trials import Trial

UNAVAILABLE = "unavailable"
PART_NAMES: dict[PartId, str] = {
    "input_wait": "input wait",
    "compute": "compute",
    "callbacks": "callbacks",
    "validation": "validation",
    "compile": "first compile",
    "recompile": "recompiling",
    "between_epochs": "between epochs",
    "stalls": "TensorFlow stalls",
    "unfinished_step": "an unfinished step",
    "setup": "set-up",
    "watcher": "watcher",
    "other": "other",
}

_LONG_COMPILE = 0.25  # of the fit
_MUCH_FUSED = 0.05  # of a step


def at_least(report: Report) -> str:
    """Return the words that go before the input wait where it is a lower bound, or else ""."""
    return "at least " if report.input_wait_is_lower_bound else ""


def call(report: Report) -> str:
    """Return the noun for this kind of call."""
    return "fit" if report.kind == "fit" else "call"


def share_of(part: float, whole: float) -> float:
    """Return a part's share, within 0 and 1, or 0 where the whole is nothing."""
    return min(max(part / whole, 0.0), 1.0) if whole > 1e-9 else 0.0


def clock_notes(report: Report) -> list[str]:
    """Return what a reader must know of the whole fit's time."""
    notes = []
    compile_s = report.time_s.compile or 0.0
    if share_of(compile_s, report.time_s.total) >= _LONG_COMPILE:
        notes.append(
            "First compilation is paid once. The shares count it, and a finding's gain does not."
        )
    if report.trials:
        notes.append("`try` ran only the start of the fit, and every share is of that part.")
    if report.time_detail.setup_s is None and report.environment.settings.loop == "fit":
        notes.append(f"The clock starts at the first callback, after `{report.kind}`'s own set-up.")
    return notes


def look_inside(report: Report) -> str | None:
    """Say how to see inside the step, where nothing has.

    A fit whose time is all compute is not known to be fine.
    """
    if report.verdict != "compute_bound" or report.layer_times or report.ended_early:
        return None
    if note := next((capture.note for capture in reversed(report.captures) if capture.note), None):
        return note
    how = f"For time by layer, {how_to_profile(report)}."
    return " ".join(
        filter(None, ["We have not looked inside the step.", report.not_looked_inside, how])
    )


def how_to_profile(report: Report) -> str:
    """Return the clause that says how to capture chosen steps."""
    if report.environment.in_notebook:
        return 'run `import keras_gpuwatch; keras_gpuwatch.enable(profile_steps="10-14")` first'
    return "set `KERAS_GPUWATCH_PROFILE_STEPS=10-14`"


def line_place(line: SlowLine) -> str:
    """Return where a slow line is. Reports from before 0.4.0 have no `place`."""
    return line.place or f"{line.file}:{line.line}"


def layer_name(row: LayerTime) -> str:
    return "outside any layer" if row.name == NO_LAYER else row.name


def layer_shares(report: Report) -> list[tuple[LayerTime, float]]:
    """Return each layer with its share of a step.

    The rows add up to the fit's own compute per step, and not to the capture's.
    """
    rows = scaled_to(report.layer_times, report.step_ms.compute or report.step_ms.total)
    total_ms = sum(row.total_ms for row in rows)
    return [(row, share_of(row.total_ms, total_ms)) for row in rows]


def fused_notes(rows: Sequence[LayerTime]) -> list[str]:
    """Return a remark on each of the first layers that share much time with others."""
    total_ms = sum(row.total_ms for row in rows)
    return [
        f"The compiler fused {milliseconds(row.fused_ms)} of `{row.name}` with work of "
        f"{listed(row.fused_with)}. That time cannot be split, and counts for `{row.name}`."
        for row in rows
        if share_of(row.fused_ms, total_ms) >= _MUCH_FUSED
    ][:3]


def memory_parts(report: Report) -> list[tuple[str, float]]:
    """Return what the GPU's memory holds, in MiB. With a peak, the parts add up to that."""
    held = report.memory
    sizes = {
        "weights": held.weights_mib,
        "gradients": held.gradients_mib,
        "optimizer state": held.optimizer_mib,
        "the batch": held.batch_mib,
    }
    parts = [(name, mib) for name, mib in sizes.items() if mib]
    rest_mib = (held.peak_mib or 0.0) - sum(mib for _, mib in parts)
    if parts and rest_mib > 0:
        parts.append(("activations and the rest", rest_mib))
    return parts


def memory_sentence(report: Report) -> str | None:
    """Say how much of the GPU's memory the fit's tensors took, and for what."""
    held = report.memory
    parts = ", ".join(f"{name} {memory(mib)}" for name, mib in memory_parts(report))
    peak_mib = held.peak_mib or max(
        (gpu.own_peak_mib or 0.0 for gpu in used_gpus(report)), default=0
    )
    if not peak_mib:
        sentences = [_process_peak(report)]
        if parts and (sentences[0] or report.out_of_memory):
            sentences.append(f"Known parts: {parts}.")
        return " ".join(filter(None, sentences)) or None
    sentence = f"Tensors peaked at {memory(peak_mib)}"
    if parts and held.limit_mib:
        sentence += f", leaving {memory(held.limit_mib - peak_mib)}"
    return f"{sentence}: {parts}." if parts else f"{sentence}."


def _process_peak(report: Report) -> str | None:
    """Say what is known where the allocator's peak is not known to be this call's."""
    for gpu in used_gpus(report):
        peak, used = map(gpu.readings.get, ("allocator_peak_mib", "allocator_used_mib"))
        if peak and used:
            return (
                f"This {call(report)}'s tensors were seen to take {memory(used.max)}. The whole "
                f"process's peak is {memory(peak.max)}, which may be from earlier work."
            )
    return None


def trial_result(trial: Trial) -> str:
    """Return a trial's speed-up and its interval, such as "2.1x (1.9 to 2.3)"."""
    if trial.speedup is None or trial.low is None or trial.high is None:
        return trial.outcome
    return f"{trial.speedup:.2f}x ({trial.low:.2f} to {trial.high:.2f})"


def captured_steps(capture: Capture, between: str) -> str:
    first, last = capture.first_step, capture.last_step
    return f"{first:,}" if first == last else f"{first:,}{between}{last:,}"


def captured(capture: Capture) -> str:
    """Return what a capture tells, such as " (104 ms per step, input wait 94 ms)", or ""."""
    step_ms, wait = capture.step_ms, capture.input_wait_share
    figures = []
    if step_ms:
        figures.append(f"{milliseconds(step_ms)} per step")
        if wait is not None:
            figures.append(f"input wait {milliseconds(wait * step_ms)}")
    if capture.gpu_busy_share is not None:
        figures.append(f"GPU busy {percent(capture.gpu_busy_share)}")
    return f" ({', '.join(figures)})" if figures else ""


def started(report: Report) -> str:
    return moment(report.started_at)


def moment(in_utc: str) -> str:
    """Return a stored time with its zone, such as "2026-03-01 13:49:02 UTC"."""
    return f"{date_and_time(in_utc)} UTC"


def date_and_time(in_utc: str) -> str:
    return in_utc[:19].replace("T", " ")


def duration(seconds: float | None) -> str:
    """Format seconds, such as "340 ms", "12.3 s", "4 min 05 s" or "2 h 03 min"."""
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
    """Format milliseconds, such as "0.0042 ms", "0.42 ms", "12.3 ms" or "1.50 s"."""
    if ms is None:
        return UNAVAILABLE
    if ms >= 59_950:
        return duration(ms / 1000)
    return f"{number(ms / 1000)} s" if ms >= 999.5 else f"{number(ms)} ms"


def number(value: float | None) -> str:
    """Format a number to three significant digits (two below 1), and never with an exponent."""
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
    """Format a share of 0 to 1, never rounded to nothing or to everything."""
    if share is None:
        return UNAVAILABLE
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def memory(mib: float) -> str:
    return f"{mib:,.0f} MiB" if not 0 < mib < 10 else f"{number(mib)} MiB"


def gain(speedup: float | None) -> str:
    """Return a gain, such as "12% faster" or "3.4x faster". The caller adds "about" or "up to"."""
    if speedup is None:
        return UNAVAILABLE
    if speedup < 1:
        return "no faster"
    if speedup < 1.495:
        return f"{percent(speedup - 1)} faster"
    return f"{times(speedup)} faster"


def times(factor: float) -> str:
    """Return a factor, such as "1.12x", "3.4x" or "29x"."""
    if factor < 1.495:
        return f"{factor:,.2f}x"
    if factor < 9.95:
        return f"{factor:,.1f}x"
    return f"{factor:,.0f}x"


def finding_summary(finding: Finding) -> str:
    """Return a finding's summary, with the names of any layers that it only counts."""
    layers = finding.evidence.get("layers")
    names = list(map(str, layers)) if isinstance(layers, list | dict) else []
    if all(name in finding.summary for name in names[:2]):
        return finding.summary
    return f"{finding.summary} The layers are {listed(names)}."


def finding_gain(finding: Finding) -> str | None:
    """Return a finding's gain, such as "up to 2.0x faster".

    Reports without a basis hold predictions.
    """
    if finding.speedup is None:
        return None
    if finding.speedup_basis == "measured":
        return f"{finding.speedup:.2f}x per epoch, measured"
    if finding.speedup < 1.025:
        return "next to no gain by itself"
    is_bound = finding.speedup_basis == "bound" or finding.id == "input_bound"
    return f"{'up to' if is_bound else 'about'} {gain(finding.speedup)}"


def fit_parts(report: Report) -> list[tuple[PartId, str, float]]:
    """Return the id, name and seconds of each part that took any time. They add up to the fit."""
    names = dict(PART_NAMES)
    if report.time_s.compute is None and report.steps > 0:
        names["other"] = "steps and other"
    return [(part, names[part], seconds) for part, seconds in time_parts(report).items() if seconds]


def settings(report: Report) -> dict[str, str]:
    """Return how the fit was set up, by name. What is unknown is absent."""
    loader = report.inputs.loader
    values = {
        "model": report.model_name,
        "device": report.devices.summary,
        "host": report.environment.host_name,
        **vars(report.environment.settings),
        "batch shapes": batch_shape(report),
        "loader": loader.kind,
        "loader workers": loader.workers,
        "loader processes": loader.processes if loader.workers else None,
        "loader stages": ", ".join(map(_stage, loader.stages)) or None,
    }
    del values["log_dir"]  # differs between any two runs, and says nothing about speed
    return {name: _setting(value) for name, value in values.items() if value is not None}


def _setting(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return str(value)


def _stage(stage: Stage) -> str:
    """Return a stage with its arguments, such as "Map(decode, parallel=AUTOTUNE)"."""
    details = [stage.name or stage.function]
    if stage.fixed_size:
        details.append(str(stage.fixed_size))
    if stage.parallel_calls == -1:
        details.append("parallel=AUTOTUNE")
    elif stage.parallel_calls:
        details.append(f"parallel={stage.parallel_calls}")
    arguments = ", ".join(filter(None, details))
    return f"{stage.kind}({arguments})" if arguments else stage.kind
