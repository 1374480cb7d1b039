"""What a capture adds to the steps beside it is measured, and kept out of every gain."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.inputs import SlowStage, Stage
from keras_gpuwatch.record.report import Capture
from tests.diagnosis.test_findings import DECODE, IDLE, PIPELINE, PYTHON, fit
from tests.measure.test_ledger import Fit


def drag_s(before, profiled, after):
    played = Fit()
    for computes in ([9, *before], profiled, after):
        for compute in computes:
            played.step(wait=1, compute=compute, profiled=computes is profiled)
    return played.report().time_detail.capture_drag_s


@pytest.mark.parametrize(
    ("before", "profiled", "after", "expected"),
    [
        ([1] * 9, [], [1] * 9, None),
        ([1] * 9, [1, 3, 4], [1] * 9, 5),
        ([1] * 9, [0.5, 1.5, 0.5], [1] * 9, 0),
        ([1] * 200 + [3] * 10, [3, 3, 3], [1] * 9, 0),
        ([1] * 9, [3, 3, 3], [5] * 11, 0),
    ],
    ids=["no capture", "slowed", "noise", "slow already", "slower still afterwards"],
)
def test_drag_is_the_excess_over_the_steps_before_and_the_steady_state(
    before, profiled, after, expected
):
    assert drag_s(before, profiled, after) == approx(expected, abs=0.01)


def dragged(spared_s, first_step=9, **arguments):
    """`fit(30)`, but a capture adds 5 s of compute, and its steps wait `spared_s` less."""
    time = {"compute": 15.0, "input_wait": 30.0 - spared_s}
    detail = {"capture_drag_s": 5.0, "fetch_with_profiled_ms": 30.0 - spared_s}
    detail["first_epoch_wait_s"] = 3.0 - spared_s * (first_step <= 100)
    report = fit(30, time=time, detail=detail, **arguments)
    return diagnose(replace(report, captures=(Capture(first_step, first_step + 5, "here"),)))


def gains(report):
    return {finding.id: finding.speedup for finding in report.findings}


@pytest.mark.parametrize("spared_s", [0.0, 2.0, 5.0])
def test_gains_are_those_of_the_fit_without_a_capture(spared_s):
    assert gains(dragged(spared_s)) == approx(gains(fit(30)))


def test_a_loader_that_waits_to_be_asked_gains_nothing_from_slower_steps():
    loader = replace(PYTHON, overlapped=False)
    ceiling = gains(dragged(2.0, loader=loader))["input_bound"]
    assert ceiling == approx(38 / 10)


@pytest.mark.parametrize("first_step", [9, 509])
def test_a_cache_saves_only_the_wait_after_the_first_epoch(first_step):
    read = Stage("Generator")
    loader = replace(PIPELINE, stages=(read, DECODE))
    arguments = {"loader": loader, "slow": SlowStage(read, 1.0), "load": IDLE}
    report = dragged(2.0, first_step, **arguments)
    assert report.findings[1].evidence["remedy"] == "cache"
    assert gains(report) == approx(gains(fit(30, **arguments)))


def test_the_report_keeps_the_times_as_they_were_measured():
    time = dragged(2.0).time_s
    assert (time.compute, time.input_wait, time.watcher) == (15.0, 28.0, None)


def test_an_epoch_that_ends_under_a_capture_does_not_tell_the_step_beside_a_resting_loader():
    played = Fit()
    played.step(compute=9)
    for ends_profiled in (True, True, False):
        for _ in range(10):
            played.step(wait=1, compute=2)
        played.step(compute=1, profiled=ends_profiled)
        played.stopwatch.begin_epoch()
    played.step(wait=1, compute=2)
    assert played.report().time_detail.epoch_end_compute_ms == approx(1000)
