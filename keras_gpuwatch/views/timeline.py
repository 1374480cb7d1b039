"""The charts over the run: step time, then GPU and host readings on the same axis."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.timing import StepMs, StepSpan
from keras_gpuwatch.views import words
from keras_gpuwatch.views.blocks import Band, Block, Chart, Row, Section, Series, note

_GAPS_NAMED = 6
_RESERVED = (
    "Reserved memory is the driver's figure. TensorFlow and JAX reserve most of a card whatever "
    "they need, so go by what is in tensors."
)


class _Reading(NamedTuple):
    """One line of a chart."""

    colour: str
    name: str
    tag: str  # of its scalar


def step_time(report: Report) -> list[Block]:
    """Return the charts of the steady steps, split into their parts."""
    windows = [window for window in report.timeline if window.mean_ms.total is not None]
    if report.step_ms.total is None or not windows:
        return []
    left_out = _left_out(report, windows)
    bands = [Band(window.first_step, window.last_step, _describe(window)) for window in windows]
    bands += left_out

    legend = [("input_wait", "input wait"), ("compute", "compute"), ("other", "other")]
    if report.step_ms.input_wait is None:
        legend = [("other", "whole step (its split is unavailable)")]
    if left_out:
        legend.append(("profiled", "left out"))
    averaged = max(window.steps for window in windows)
    steps = _last_step(report)
    title = "Step time"
    if averaged > 1:
        title += f", mean of up to {averaged:,} steps"
    means = _stack(windows, [window.mean_ms for window in windows])
    blocks: list[Block] = [Chart(title, means, bands, steps, _ms_tick, legend, height=190)]
    if averaged > 1:
        # On an axis of its own, one slow step neither vanishes in a mean nor flattens the rest.
        peaks = _stack(windows, [window.max_ms for window in windows])
        blocks.append(Chart("Slowest single steps", peaks, bands, steps, _ms_tick))

    slowest = max(windows, key=lambda window: window.max_ms.total or 0.0)
    blocks.append(
        Row("", f"The slowest was step {slowest.slowest_step:,}: {_split(slowest.max_ms)}.")
    )
    if left_out:
        named = "; ".join(band.text for band in left_out[:_GAPS_NAMED])
        blocks.append(note(f"Shaded and left out: {named}."))
    if report.step_offset:
        blocks.append(note(f"Add {report.step_offset:,} to a step to find it in the Scalars tab."))
    return [Section("Step time over the run", blocks)]


def _left_out(report: Report, windows: Sequence[StepSpan]) -> list[Band]:
    """Return the steps that are no part of the steady state, each range with its reason."""
    firsts = [1, *(window.last_step + 1 for window in windows)]
    lasts = [*(window.first_step - 1 for window in windows), report.steps]
    gaps = [(first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last]
    bands = []
    for first, last in gaps:
        why = "first compilation"
        # A capture is saved and read during the next few steps.
        if any(capture.first_step <= last for capture in report.captures):
            why = "profiled, or slowed by saving the capture"
        bands.append(Band(first, last, f"{_steps(first, last)}: {why}", shaded=True))
    for capture in report.captures:  # inside a window of many steps, a capture leaves no gap
        if not any(first <= capture.first_step <= last for first, last in gaps):
            text = f"{_steps(capture.first_step, capture.last_step)}: profiled"
            bands.append(Band(capture.first_step, capture.last_step, text, shaded=True))
    return bands


def gpu_readings(report: Report) -> list[Block]:
    """Return a chart for each of the cards' main readings, and say which have none."""
    gpus = report.devices.gpus

    def of_each_card(metric: str, remark: str = "", style: str = "") -> list[_Reading]:
        return [
            _Reading(
                f"card{position % 8}{style}", f"GPU {gpu.index}{remark}", f"gpu{gpu.index}/{metric}"
            )
            for position, gpu in enumerate(gpus)
        ]

    capacity_mib = max(gpu.memory_total_mib or 0.0 for gpu in gpus)
    memory_title = "Memory, MiB"
    if capacity_mib:
        memory_title += f" (the card has {capacity_mib:,.0f})"
    memory = of_each_card("memory_used_mib", ", reserved")
    memory += of_each_card("allocator_used_mib", ", in tensors", " dashed")
    charts = {
        "utilization": _chart(report, "Utilization, %", of_each_card("utilization_pct"), _pct, 100),
        "memory": _chart(report, memory_title, memory, "{:,.0f}".format, capacity_mib),
        "power": _chart(report, "Power, W", of_each_card("power_w"), "{:.0f} W".format, None),
        "throttled": _chart(
            report, "Throttled, % of the time", of_each_card("throttled"), words.percent, 1
        ),
    }
    if charts["memory"]:
        charts["memory"].append(note(_RESERVED))
    blocks = [block for found in charts.values() for block in found]
    if missing := [name for name, found in charts.items() if not found]:
        blocks.append(note(f"No chart for: {', '.join(missing)}."))
    return blocks


def host_readings(report: Report) -> list[Block]:
    """Return the chart of the host's CPU, if it was sampled."""
    return _chart(report, "Host CPU use, %", [_Reading("card0", "CPU", "host/cpu_pct")], _pct, 100)


def _chart(
    report: Report,
    title: str,
    readings: Sequence[_Reading],
    label: Callable[[float], str],
    top: float | None,
) -> list[Block]:
    """Return one chart, or none if nothing was sampled. A window with no sample gives no point."""
    series, legend = [], []
    for reading in readings:
        points = [
            ((window.first_step + window.last_step) / 2, window.readings[reading.tag])
            for window in report.timeline
            if reading.tag in window.readings
        ]
        if points:
            series.append(Series(reading.colour, points))
            legend.append((reading.colour, reading.name))
    if not series:
        return []
    if len(readings) == 1:
        legend = []
    bands = _sample_bands(report, readings, label)
    return [Chart(title, series, bands, _last_step(report), label, legend, top)]


def _sample_bands(
    report: Report, readings: Sequence[_Reading], label: Callable[[float], str]
) -> list[Band]:
    """Return a band for each sample, which answers for the steps up to half-way to the next."""
    tags = {reading.tag for reading in readings}
    sampled = [window for window in report.timeline if tags & window.readings.keys()]
    edges = [
        (left.last_step + right.first_step) // 2 for left, right in itertools.pairwise(sampled)
    ]
    bands = []
    for window, after, last in zip(sampled, [0, *edges], [*edges, _last_step(report)], strict=True):
        values = [
            f"{reading.name}: {label(window.readings[reading.tag])}"
            for reading in readings
            if reading.tag in window.readings
        ]
        text = "\n".join([_steps(window.first_step, window.last_step), *values])
        bands.append(Band(after + 1, last, text))
    return bands


def _stack(windows: Sequence[StepSpan], values: Sequence[StepMs]) -> list[Series]:
    """Return the parts of a step as stacked areas.

    Running totals, the highest first, so that each area shows above the one drawn over it.
    """
    layers: dict[str, list[float | None]] = {
        "other": [ms.total for ms in values],
        "compute": [(ms.input_wait or 0.0) + (ms.compute or 0.0) for ms in values],
        "input_wait": [ms.input_wait for ms in values],
    }
    series = []
    for colour, heights in layers.items():
        points: list[tuple[float, float]] = []
        for window, height in zip(windows, heights, strict=True):
            left = window.first_step - 0.5
            right = window.last_step + 0.5
            if points and points[-1][0] < left:  # steps that were left out stay blank
                points += [(points[-1][0], 0.0), (left, 0.0)]
            points += [(left, height or 0.0), (right, height or 0.0)]
        series.append(Series(colour, points, "area"))
    return series


def _last_step(report: Report) -> int:
    return max(1, report.steps, *(window.last_step for window in report.timeline))


def _describe(window: StepSpan) -> str:
    """Return the text that pointing at a window of steps shows."""
    steps = _steps(window.first_step, window.last_step)
    if window.steps == 1:
        return f"{steps}: {_split(window.mean_ms)}"
    return (
        f"{steps}, mean: {_split(window.mean_ms)}\n"
        f"Slowest, step {window.slowest_step:,}: {_split(window.max_ms)}"
    )


def _steps(first: int, last: int) -> str:
    if first == last:
        return f"Step {first:,}"
    return f"Steps {first:,} to {last:,}"


def _split(ms: StepMs) -> str:
    parts = (("input wait", ms.input_wait), ("compute", ms.compute), ("other", ms.other))
    split = ", ".join(f"{name} {words.milliseconds(value)}" for name, value in parts)
    total = words.milliseconds(ms.total)
    return total if ms.input_wait is None else f"{total} ({split})"


def _ms_tick(ms: float) -> str:
    return f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms"


def _pct(value: float) -> str:
    return f"{value:.0f}%"
