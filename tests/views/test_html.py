import re
from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.workers import merge_workers
from keras_gpuwatch.record.devices import Devices, Gpu, LayerPlacement, OpTime, Placement
from keras_gpuwatch.record.model import LayerTime
from keras_gpuwatch.record.report import Capture, Environment, Finding, Report, Settings
from keras_gpuwatch.record.timing import CallbackTime, FitSeconds, StepMs, TimeDetail
from keras_gpuwatch.record.trials import Baseline, Trial, Trials
from keras_gpuwatch.views import words
from keras_gpuwatch.views.headline import verdict_sentence
from keras_gpuwatch.views.html import static_text
from keras_gpuwatch.views.notebook import report_html
from keras_gpuwatch.views.page import page_html, view_html
from tests.support.viewing import HOSTILE, STEP, Parsed, made_gpu_report, made_report, windows


def text_of(report):
    return Parsed(view_html(report)).text


def test_the_view_reads_from_verdict_to_captures():
    text = text_of(made_gpu_report())
    expected = [
        "the GPU waits for data 60% of the fit",
        "Training on GPU 0",
        "input wait 60%",
        "Start here",
        "Fix Pass workers=4.",
        "about 2.5x faster",
        "Steps wait.",
        "Step time over the run",
        *("Utilization, %", "Memory, MiB", "Power, W", "Placement", "Captures"),
    ]
    positions = [text.index(part) for part in expected]
    assert positions == sorted(positions)


def test_the_file_and_the_notebook_hold_the_tabs_view_and_load_nothing():
    report = made_gpu_report()
    assert view_html(report) in report_html(report) == report._repr_html_()
    page = page_html(report, "")
    assert page.isascii()
    assert text_of(report) in Parsed(page).text
    assert "script" not in Parsed(page).tags
    assert re.findall(r'(?:src|href)="([^"]*)"|url\(|@import', page) == ["data:,"]


def test_styles_cannot_reach_the_notebook():
    css = re.sub(r"/\*.*?\*/", "", static_text("view.css"), flags=re.DOTALL)
    selectors = [one for rule in re.findall(r"([^{}]+)\{", css) for one in rule.split(",")]
    assert all(selector.split()[0].startswith((".gpuwatch", "@media")) for selector in selectors)
    assert report_html(made_gpu_report()).count("<style") == 1


@pytest.mark.parametrize("name", [HOSTILE, f"`{HOSTILE}`", "\ud800\x00" + HOSTILE])
def test_names_stay_text(name):
    layers = (LayerPlacement(name, name, 1, (name,)),)
    report = made_report(
        model_name=name,
        layer_times=(LayerTime(name, name, 1.0),),
        trials=Trials(Baseline(1.0, 1.0), (Trial(name, name, "faster", 2, 1, 3, name, name),)),
        started_at=name,
        findings=(Finding(name, "info", name, name, {name: [name]}),),
        captures=(Capture(1, 2, name, name, name, name),),
        time_detail=TimeDetail(callbacks=(CallbackTime(name, 1.0),)),
        devices=Devices(
            name, Placement(False, 0, layers), (Gpu(0, name),), name, {}, (OpTime(name, 1),)
        ),
        environment=Environment({name: name}, Settings(name), name),
    )
    html = page_html(merge_workers([report, replace(report, worker=1)]), name)
    page = Parsed(html)
    assert "img" not in page.tags
    assert "onerror" not in page.attributes
    assert "\x1b" not in html
    assert page.text.count(HOSTILE.split("\x1b")[0]) >= 15


def test_what_was_not_measured_is_not_shown_as_zero():
    whole = StepMs(total=40.0)
    report = made_report(
        verdict="compute_bound",
        findings=(),
        samples_per_s=None,
        input_wait_share=None,
        step_ms=whole,
        time_s=FitSeconds(total=5.0, compile=1.0, other=4.0),
        time_detail=TimeDetail(),
        timeline=tuple(replace(one, mean_ms=whole, max_ms=whole) for one in windows()),
    )
    text = text_of(report)
    assert "samples/s unavailable" in text
    assert "its split is unavailable" in text
    assert "steps and other 80%" in text
    assert not re.search(r"(input wait|compute) (is )?\d", text)
    assert "Nothing stands out" not in text


def test_an_empty_report_says_why_there_is_no_verdict():
    assert "Too few steps" in text_of(Report("id", "2025"))
    assert "Incomplete" in text_of(Report("id", "2025"))
    assert "Steps were not timed" in text_of(Report("id", "2025", steps=50))


def test_no_gpu_says_why_and_what_to_run():
    text = text_of(made_report())
    assert "No GPU readings: no NVIDIA driver." in text
    assert "keras-gpuwatch doctor" in text


def charts_of(report):
    charts = re.findall(r"<svg.*?</svg>", view_html(report), flags=re.DOTALL)
    return {re.search(r'aria-label="([^",]*)', chart)[1]: chart for chart in charts}


def test_a_window_without_a_sample_gives_no_point():
    assert charts_of(made_gpu_report())["Utilization"].count("<circle") == 2 * 10


def test_all_charts_share_one_step_axis():
    html = view_html(made_gpu_report())
    origins = re.findall(r'<g (?=[^>]*class="bands")[^>]*translate\(([\d.]+)', html)
    first_bands = re.findall(r'class="bands"[^>]*><rect x="([\d.]+)"', html)
    assert len(origins) == len(first_bands) == 6
    assert len(set(origins)) == len(set(first_bands)) == 1


def test_merged_workers_name_the_straggler_and_a_missing_worker():
    environment = Environment(settings=Settings("jax", workers=3))
    fast = made_report(
        environment=environment, step_ms=StepMs(40.0, 0.1, 38.9, 1.0), input_wait_share=0.0025
    )
    slow = made_report(environment=environment, worker=1, step_ms=STEP)
    text = text_of(merge_workers([fast, slow]))
    assert text.startswith("Worker 1 holds up the others: it waits for its input.")
    assert "Only 2 of 3 workers" in text


@pytest.mark.parametrize(
    ("time_s", "expected"),
    [
        (FitSeconds(10, callbacks=6, validation=1), "callbacks take 60%"),
        (FitSeconds(10, callbacks=1, validation=5), "validation takes 50%"),
        (FitSeconds(10, recompile=7), "compiling again takes 70%"),
        (FitSeconds(10, compute=9), "overhead around the model's work"),
    ],
)
def test_the_verdict_names_the_dominant_overhead(time_s, expected):
    report = made_report(verdict="overhead_bound", time_s=time_s, input_wait_share=0.0)
    assert expected in verdict_sentence(report)


def test_the_parts_add_up_to_the_fit():
    parts = {name: seconds for _, name, seconds in words.fit_parts(made_report())}
    assert sum(parts.values()) == pytest.approx(5.0)
    assert (parts["between epochs"], parts["other"]) == pytest.approx((0.15, 0.05))


def test_tensorflows_stalls_are_shown_apart_from_the_other_gaps():
    report = made_report()
    detail = replace(report.time_detail, epochs=3, iterator_stalls=1, iterator_stalls_s=0.1)
    report = replace(report, time_detail=detail)
    parts = {name: seconds for _, name, seconds in words.fit_parts(report)}
    assert (parts["between epochs"], parts["TensorFlow stalls"]) == pytest.approx((0.05, 0.1))
    assert "after 1 of 3 epochs" in text_of(report)
    assert "stalls" not in text_of(made_report())


@pytest.mark.parametrize(
    ("form", "value", "expected"),
    [
        (words.duration, None, "unavailable"),
        (words.duration, 0.34, "340 ms"),
        (words.duration, 59.97, "1 min 00 s"),
        (words.duration, 7380, "2 h 03 min"),
        (words.milliseconds, 0.0042, "0.0042 ms"),
        (words.milliseconds, 999.7, "1.00 s"),
        (words.percent, 0.001, "<1%"),
        (words.percent, 0.999, ">99%"),
        (words.gain, 1.12, "12% faster"),
        (words.gain, 3.44, "3.4x faster"),
    ],
)
def test_number_formats(form, value, expected):
    assert form(value) == expected
