"""The blocks of a fit's first screen: what is wrong, what it costs, and what to do next."""

import json
from collections.abc import Sequence
from dataclasses import replace

from keras_gpuwatch.diagnosis import next_steps
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.diagnosis.facts import batch_shape
from keras_gpuwatch.diagnosis.forecast_words import cost_sentence, forecast_sentence, roughly
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.diagnosis.where import line_name, op_name
from keras_gpuwatch.record.model import NO_LAYER
from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.record.report import Finding, Report
from keras_gpuwatch.views import words
from keras_gpuwatch.views.blocks import Bar, Block, Card, Fold, Heading, Line, Part, Row, Table
from keras_gpuwatch.views.conclusions import Conclusions

START_HERE = "Start here"

_LAYERS_SHOWN = 4
_WORKERS_SHOWN = 8
_PLACES_SHOWN = 3


def call_name(report: Report) -> str:
    """Return a call's name, such as "resnet at train.py:41", or "resnet.predict"."""
    name = report.model_name
    if report.kind != "fit":
        name += f".{report.kind}"
    if report.source.place:
        name += f" at {report.source.place}"
    return name


def heading(found: Conclusions, run_name: str | None = None) -> Heading:
    """Return the verdict. With `run_name`, it also says which run this is, and when and where."""
    report = found.report
    facts = []
    if run_name is not None:
        started = f"started {words.started(report)}"
        if report.environment.host_name:
            started += f" on {report.environment.host_name}"
        facts += [run_name, started]
    if report.workers:
        facts.append(f"figures of worker {report.worker}")
    return Heading(
        f"{call_name(report)}, {report.steps:,} steps in {words.duration(report.time_s.total)}",
        found.headline,
        found.mood,
        device=report.devices.summary or "Device not known",
        state="" if report.complete else found.state.phase,
        last_step=found.state.last_step,
        facts=facts,
    )


def cost(report: Report) -> list[Block]:
    """Return where the whole fit's time went. The verdict's share is that of this bar."""
    label = "Whole fit" if report.kind == "fit" else "In all"
    if not report.complete and not report.ended_early:
        label = "So far"
    total_s = report.time_s.total
    if total_s <= 0 or not (parts := time_parts(report, total_s)):
        return [Row(label, words.UNAVAILABLE)]
    return [forecast_row(report), Bar(label, words.duration(total_s), parts)]


def forecast_row(report: Report) -> Row:
    """Return how long a fit that has not finished takes in all, and how much can be avoided."""
    if report.complete or report.forecast is None:
        return Row("Forecast", None)
    sentence = forecast_sentence(report)
    if not report.ended_early:
        left_s = max(report.forecast.total_s - report.time_s.total, 1.0)
        sentence = f"About {roughly(left_s)} left. {sentence}"
    return Row("Forecast", sentence)


def time_parts(report: Report, full_length_s: float) -> list[Part]:
    """Return the parts of the whole fit, for a bar whose full length is that many seconds."""
    parts = []
    for part, name, seconds in words.fit_parts(report):
        figure = words.percent(words.share_of(seconds, report.time_s.total))
        if part == "input_wait":
            figure = words.at_least(report) + figure
        parts.append(Part(name, words.share_of(seconds, full_length_s), figure, part))
    return parts


def step_bar(report: Report) -> Bar | Row:
    """Return the split of a steady step, as a bar where it is known."""
    step = report.step_ms
    if not step.total or step.input_wait is None:
        return step_row(report)
    parts = [
        Part(name, words.share_of(ms, step.total), figure, colour)
        for name, colour, ms, figure in _step_parts(report)
    ]
    return Bar("Step", _pace(report), parts)


def step_row(report: Report) -> Row:
    """Return the split of a steady step, in words."""
    if not report.step_ms.total:
        return Row("Step", words.UNAVAILABLE)
    if report.step_ms.input_wait is None:
        return Row("Step", f"{_pace(report)}; input wait unavailable.")
    split = ", ".join(f"{name} {figure}" for name, _, _, figure in _step_parts(report))
    return Row("Step", f"{_pace(report)}: {split}.")


def _pace(report: Report) -> str:
    step = words.milliseconds(report.step_ms.total)
    if not report.samples_per_s:
        return f"{step}, samples/s unavailable"
    return f"{step}, {words.number(report.samples_per_s)} samples/s"


def _step_parts(report: Report) -> list[tuple[str, str, float, str]]:
    """Return the name, colour, milliseconds and figure of each part of a step."""
    step = report.step_ms
    wait_ms = step.input_wait or 0.0
    compute_ms = step.compute or 0.0
    other_ms = step.other or 0.0
    return [
        ("input wait", "input_wait", wait_ms, words.at_least(report) + words.milliseconds(wait_ms)),
        ("compute", "compute", compute_ms, words.milliseconds(compute_ms)),
        ("other", "other", other_ms, words.milliseconds(other_ms)),
    ]


def main_findings(found: Conclusions) -> list[Finding]:
    """Return the findings, less the wait for input where the verdict and its cause say all."""
    if found.report.verdict != "input_bound":
        return list(found.report.findings)
    return [finding for finding in found.report.findings if finding is not found.symptom]


def cards(found: Conclusions, findings: list[Finding] | None = None) -> list[Card]:
    """Return a card for each of these findings, or for all, with the one to start with marked."""
    if findings is None:
        findings = list(found.report.findings)
    return [
        card(finding, cost_sentence(found.report, finding), is_start=finding is found.start)
        for finding in findings
    ]


def card(finding: Finding, cost: str | None = None, is_start: bool = False) -> Card:
    """Return a finding with its cost, its fix and its gain, and its evidence folded away."""
    evidence = [Line((key, _evidence(value))) for key, value in finding.evidence.items()]
    if finding.trial:
        evidence.append(Line(("trial that measures the fix", finding.trial)))
    shown: Block = Table((), evidence, 2) if evidence else Row("", "No further evidence.")
    return Card(
        finding.id,
        finding.severity,
        finding.severity.capitalize(),
        words.finding_summary(finding),
        [
            Row("Cost", cost),
            Row("Fix", finding.fix),
            Fold(f"{finding.severity} · {finding.id}", [shown], finding.id),
        ],
        words.finding_gain(finding),
        START_HERE if is_start else "",
    )


def _evidence(value: object) -> str:
    if value is None:
        return words.UNAVAILABLE
    if isinstance(value, float):
        return words.number(value)
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def next_step(found: Conclusions) -> Row:
    """Return what to do next, beyond the findings' own fixes. `try` has its own answer."""
    report = found.report
    if report.trials:
        return Row("Next", None)
    if how := _how_to_measure(report):
        return Row("Next", how)
    if found.start is not None:
        return Row("Next", None)
    if report.ended_early:
        return Row(
            "Next", "Look for the reason in the program's own output, or in the system's log."
        )
    if found.mood == "good" and not report.findings and report.layer_times:
        return Row("Next", "Nothing stands out, as far as we looked.")
    return Row("Next", words.look_inside(report))


def _how_to_measure(report: Report) -> str | None:
    """Say how to run `try`, if a warning has a trial."""
    serious = (finding for finding in report.findings if finding.severity != "info")
    roles = {TRIALS[finding.trial].role for finding in serious if finding.trial in TRIALS}
    if not roles:
        return None
    if report.environment.in_notebook:
        what = "these fixes" if "fix" in roles else "what there is to gain"
        return f"To measure {what}, put `%%gpuwatch try` on the first line of the cell that fits."
    program = next_steps.program(report)
    if "fix" in roles:
        return f"`keras-gpuwatch try --fix {program}` measures these fixes and writes the best."
    return f"`keras-gpuwatch try {program}` measures what there is to gain."


def readings(found: Conclusions) -> list[Row]:
    """Return the lesser figures, a sentence for each."""
    report = found.report
    layers = layers_row(report)
    if not layers.text and next_step(found).text != words.look_inside(report):
        layers = Row("Layers", words.look_inside(report))
    return [
        step_row(report),
        Row("Batches", batch_shape(report)),
        *slow_line_rows(report.slow_lines),
        layers,
        _ops_row(report),
        Row("Memory", words.memory_sentence(report)),
        gpu_row(report),
        *_worker_rows(report),
        Row("Note", " ".join(words.clock_notes(report)), is_minor=True),
        Row("Note", found.judged_by, is_minor=True),
    ]


def slow_line_rows(lines: Sequence[SlowLine]) -> list[Row]:
    """Return the costliest lines of the user's loaders and callbacks."""
    rows: list[Row] = []
    for line in lines[:_PLACES_SHOWN]:
        line = replace(line, place=words.line_place(line))
        share = words.percent(line.share)
        if not rows:
            share += " of the time in loaders and callbacks"
        text = f"{share}: {line_name(line)}"
        rows.append(Row("Slow code", text, continues=bool(rows)))
    return rows


def _ops_row(report: Report) -> Row:
    ops = [f"{op_name(op)}: {words.percent(op.share)}" for op in report.costly_ops[:_PLACES_SHOWN]]
    return Row("Ops", f"Of a step's compute, {'; '.join(ops)}" if ops else None)


def gpu_row(report: Report) -> Row:
    """Return how busy the GPU is."""
    return Row("GPU", utilization_sentence(report))


def layers_row(report: Report) -> Row:
    """Return the costliest layers, where the time is in the model."""
    shown = words.layer_shares(report)[:_LAYERS_SHOWN]
    if not shown or (report.verdict != "compute_bound" and shown[0][0].name == NO_LAYER):
        return Row("Layers", None)
    listed = ", ".join(
        f"{words.layer_name(layer)} {words.percent(share)}" for layer, share in shown
    )
    return Row("Layers", f"Of a step's compute: {listed}")


def _worker_rows(report: Report) -> list[Row]:
    count = report.environment.settings.workers
    if count > 1 and not report.workers:
        text = (
            f"This is worker {report.worker} of {count}, which sees a slower worker as compute. "
            f"{next_steps.command(report, 'report')} merges them all."
        )
        return [Row("Workers", text)]
    slowest = sorted(report.workers, key=lambda worker: -(worker.step_ms.input_wait or 0.0))
    rows: list[Row] = []
    for worker in sorted(slowest[:_WORKERS_SHOWN], key=lambda worker: worker.worker):
        wait, compute = map(words.milliseconds, (worker.step_ms.input_wait, worker.step_ms.compute))
        text = f"{worker.worker} on {worker.host_name}: input wait {wait}, compute {compute}"
        rows.append(Row("Workers", text, continues=bool(rows)))
    return rows


def log_dir_argument(report: Report) -> str:
    """Return the log folder as an argument of a command."""
    return next_steps.path_argument(report.environment.settings.log_dir or "logs")


def more(report: Report) -> Row:
    """Return how to see the charts."""
    if report.run_dir is None:
        return Row("More", None)
    if report.environment.in_notebook:
        folder = next_steps.nearby(report.run_dir)
        code = f"from keras_gpuwatch import load_report; load_report({folder!r})"
        return Row("More", f"For the charts, run `{code}`.")
    return Row("More", f"tensorboard --logdir {log_dir_argument(report)}")
