"""The blocks below a fit's first screen: its parts, its layers, its hardware and its set-up."""

from collections.abc import Callable

from keras_gpuwatch.diagnosis import next_steps
from keras_gpuwatch.diagnosis.today import stored_by
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.record.model import NO_LAYER, LayerTime
from keras_gpuwatch.record.report import Capture, Report
from keras_gpuwatch.views import summary, timeline, words
from keras_gpuwatch.views.blocks import (
    Bar,
    Bars,
    Block,
    Fold,
    Line,
    Part,
    Row,
    Section,
    Table,
    note,
)
from keras_gpuwatch.views.conclusions import Conclusions

Locate = Callable[[Capture], Row]  # says where to open a capture

_UNFOLDED_LAYERS = 12
_CALLBACKS_SHOWN = 5
_NOTABLE_SHARE = 0.01  # of the fit
_REASONS = {
    "requested": "by request",
    "input_bound": "as input was slow",
    "layers": "to see the time by layer",
    "slowdown": "as the run slowed down",
}


def stored_path(capture: Capture) -> Row:
    """Return where the report says that a capture is."""
    return note(f"`{capture.path}`")


def sections(found: Conclusions, locate: Locate = stored_path) -> list[Block]:
    """Return every section that this fit has something for."""
    report = found.report
    return [
        *_as_stored(found.stored),
        *_workers(report),
        *whole_fit(report),
        *places(report),
        *layers(report),
        *timeline.step_time(report),
        _gpus(report),
        _placement(report),
        _captures(report, locate),
        setup(report),
    ]


def _as_stored(stored: Report | None) -> list[Block]:
    if stored is None or not stored.findings:
        return []
    title = f"The findings as keras-gpuwatch {stored_by(stored)} stored them"
    return [Fold(title, [summary.card(finding) for finding in stored.findings], "stored")]


def _workers(report: Report) -> list[Block]:
    expected = report.environment.settings.workers
    found = max(len(report.workers), 1)
    if max(expected, found) == 1:
        return []
    header = ("Worker", "Host", "Device", "Steps", "Step", "Input wait", "Compute", "Other")
    lines = []
    for worker in report.workers:
        name = str(worker.worker) if worker.complete else f"{worker.worker} (incomplete)"
        place = worker.host_name or words.UNAVAILABLE, worker.device or words.UNAVAILABLE
        times = map(words.milliseconds, vars(worker.step_ms).values())
        lines.append(Line((name, *place, f"{worker.steps:,}", *times)))
    remark = f"The other figures and charts are those of worker {report.worker}."
    if found < expected:
        remark = f"Only {found} of {expected} workers' reports could be read. {remark}"
    return [Section("Workers", [Table(header, lines, 3), note(remark)])]


def whole_fit(report: Report) -> list[Block]:
    """Return the seconds behind the first screen's bar."""
    total_s = report.time_s.total
    lines = [
        Line((name, words.duration(seconds), words.percent(words.share_of(seconds, total_s))))
        for _, name, seconds in words.fit_parts(report)
    ]
    if not lines:
        return []
    title = f"Where the whole fit's {words.duration(total_s)} went"
    table = Table(("Part", "Time", "Share"), lines)
    return [Section(title, [table, *map(note, _time_remarks(report))], key="whole fit")]


def _time_remarks(report: Report) -> list[str]:
    detail = report.time_detail
    notable_s = _NOTABLE_SHARE * report.time_s.total
    remarks = []
    callbacks = [
        f"{callback.name} {words.duration(callback.total_s)}"
        for callback in detail.callbacks[:_CALLBACKS_SHOWN]
        if callback.total_s >= notable_s
    ]
    if callbacks:
        remarks.append(f"Slowest callbacks: {', '.join(callbacks)}.")
    if (detail.iterator_stalls_s or 0.0) >= notable_s:
        remarks.append(
            "TensorFlow stalls at random as it frees an epoch's input iterator, watched or not. "
            f"It did so after {detail.iterator_stalls} of {detail.epochs} epochs."
        )
    if detail.validation is not None and detail.validation.input_wait_s is not None:
        waited = words.duration(detail.validation.input_wait_s)
        remarks.append(f"Validation includes {waited} of its own input wait.")
    if detail.validation is not None and detail.validation.stalls_s:
        stalled = words.duration(detail.validation.stalls_s)
        remarks.append(f"TensorFlow's random stalls add {stalled} to validation, watched or not.")
    return remarks


def places(report: Report) -> list[Block]:
    """Return all of the slow lines and the costly ops, of which the readings have the first."""
    blocks: list[Block] = []
    lines = [
        Line(
            (
                words.line_place(line),
                line.text,
                words.duration(line.seconds),
                words.percent(line.share),
            )
        )
        for line in report.slow_lines
    ]
    if lines:
        table = Table(("Where", "Line", "Time", "Share of their time"), lines, 2)
        blocks.append(Section("The slowest lines of your loaders and callbacks", [table]))
    ops = [
        Line(
            (
                op.name,
                op.shape or "",
                op.owner or "not known",
                op.place or "",
                words.percent(op.share),
            )
        )
        for op in report.costly_ops
    ]
    if ops:
        table = Table(("Op", "Shape", "Part of", "Where", "Share of a step's compute"), ops, 4)
        blocks.append(Section("The costliest ops", [table]))
    return blocks


def layers(report: Report) -> list[Block]:
    """Return the time of each layer, as bars."""
    shares = words.layer_shares(report)
    if not shares:
        return []
    longest_ms = max(layer.total_ms for layer, _ in shares)
    unassigned = sum(share for layer, share in shares if layer.name == NO_LAYER)
    method = (
        "The shares come from a capture, and the times are those shares of this fit's compute "
        f"per step. {words.percent(unassigned)} is outside any layer."
    )
    bars = Bars([_layer_bar(layer, share, longest_ms) for layer, share in shares])
    fused = words.fused_notes([layer for layer, _ in shares])
    return [Section("Time by layer, per step", [bars, note(method), *map(note, fused)])]


def _layer_bar(layer: LayerTime, share: float, longest_ms: float) -> Bar:
    remarks = []
    if layer.kind not in (layer.name, "other", "layer"):
        remarks.append(layer.kind)
    if 0 < layer.frozen_ms < 0.99 * layer.total_ms:
        remarks.append(f"{words.percent(layer.frozen_ms / layer.total_ms)} of it in frozen layers")
    label = words.layer_name(layer)
    if remarks:
        label += f" ({', '.join(remarks)})"
    parts = [
        Part(name, words.share_of(ms, longest_ms), words.milliseconds(ms), colour)
        for name, colour, ms in (
            ("forward", "compute", layer.forward_ms),
            ("backward", "backward", layer.backward_ms),
        )
    ]
    return Bar(label, f"{words.milliseconds(layer.total_ms)} ({words.percent(share)})", parts)


def _gpus(report: Report) -> Section:
    host = timeline.host_readings(report)
    if report.devices.gpus:
        return Section("GPU", [*cards(report), *timeline.gpu_readings(report), *host])
    return Section("GPU", [*cards(report), *host])


def cards(report: Report) -> list[Block]:
    """Return the readings of each card, or why there are none."""
    devices = report.devices
    if not devices.gpus:
        why = devices.nvml_problem or "this fit watched no GPU"
        blocks: list[Block] = [Row("", f"No GPU readings: {why.rstrip('.')}.")]
        if devices.placement is None or not devices.placement.on_gpu:
            doctor = next_steps.command(report, "doctor")
            blocks.append(note(f"If you expected a GPU, {doctor} says whether Keras can use it."))
        return blocks
    header = (
        "Card",
        "Mean utilization",
        "Most reserved",
        "Most in tensors",
        "Mean power",
        "Hottest",
        "Throttled",
    )
    return [Table(header, [_card_line(gpu) for gpu in devices.gpus]), note(devices.nvml_problem)]


def _card_line(gpu: Gpu) -> Line:
    def cell(metric: str, statistic: str, label: Callable[[float], str]) -> str:
        stat = gpu.readings.get(metric)
        if stat is None:
            return words.UNAVAILABLE
        return label(getattr(stat, statistic))

    name = ", ".join(filter(None, [f"GPU {gpu.index}", gpu.name]))
    if not gpu.used_by_model:
        name += " (not used by the model)"
    capacity = ""
    if gpu.memory_total_mib:
        capacity = f" of {words.memory(gpu.memory_total_mib)}"
    if gpu.own_peak_mib:
        in_tensors = words.memory(gpu.own_peak_mib)
    else:  # a peak between two readings is not seen
        in_tensors = cell("allocator_used_mib", "max", lambda mib: f"at least {words.memory(mib)}")
    return Line(
        (
            name,
            cell("utilization_pct", "mean", lambda value: words.percent(value / 100)),
            cell("memory_used_mib", "max", lambda value: words.memory(value) + capacity),
            in_tensors,
            cell("power_w", "mean", lambda value: f"{value:.0f} W"),
            cell("temperature_c", "max", lambda value: f"{value:.0f} °C"),
            cell("throttled", "mean", lambda value: f"{words.percent(value)} of the time"),
        )
    )


def _placement(report: Report) -> Section:
    placed = report.devices.placement
    if placed is None:
        return Section("Placement", [note("Placement is unavailable for this fit.")])
    facts = []
    if placed.weights_on_gpu_pct is not None:
        facts.append(
            f"{words.percent(placed.weights_on_gpu_pct / 100)} of the weights are on a GPU."
        )
    for what, devices in (
        ("Training step", placed.step_devices),
        ("Optimizer state", placed.optimizer_devices),
        ("Batches, as they arrive", placed.batch_devices),
    ):
        if devices:
            facts.append(f"{what}: {', '.join(devices)}.")
    lines = [
        Line((layer.name, layer.kind, f"{layer.parameters:,}", ", ".join(layer.devices)))
        for layer in placed.layers
    ]
    blocks: list[Block] = [Table(("Layer", "Type", "Parameters", "Device"), lines, 2)]
    if placed.layers_omitted:
        blocks.append(note(f"{placed.layers_omitted:,} more are not listed."))
    if len(lines) > _UNFOLDED_LAYERS:
        blocks = [Fold(f"{len(lines):,} layers", blocks, "layers")]
    if ops := [Line((op.name, words.milliseconds(op.total_ms))) for op in report.devices.host_ops]:
        title = "Ops that ran on the host in a capture"
        blocks.append(Fold(title, [Table(("Op", "Time"), ops)], "ops"))
    return Section("Placement", [Row("", " ".join(facts)), *blocks])


def _captures(report: Report, locate: Locate) -> Section:
    if not report.captures:
        how = f"To profile chosen steps, {words.how_to_profile(report)}."
        return Section("Captures", [note(f"This fit has no profiler capture. {how}")])
    lines = [
        Line(
            (
                words.captured_steps(capture, " to ") + words.captured(capture),
                _REASONS.get(capture.reason, capture.reason),
            ),
            [locate(capture), note(capture.note)],
        )
        for capture in report.captures
    ]
    return Section("Captures", [Table(("Steps", "Taken"), lines, 2)])


def setup(report: Report) -> Fold:
    """Return the versions and the settings."""
    values = [*report.environment.versions.items(), *words.settings(report).items()]
    return Fold("Versions and settings", [Table((), list(map(Line, values)), 2)], "setup")
