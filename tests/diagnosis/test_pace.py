"""Gains that a loader in the background would take back, on constructed records."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.timing import CallbackTime, Recompiles
from keras_gpuwatch.views.words import finding_gain
from tests.diagnosis.test_findings import DECODE, IDLE, PIPELINE, PYTHON, fit


def with_callback(seconds, hook="on_train_batch_end", wait=0.0, detail=(), **more):
    callbacks = (CallbackTime("Upload", seconds, {hook: seconds}),)
    detail = {"callbacks": callbacks, **dict(detail)}
    report = fit(wait, time={"callbacks": seconds}, detail=detail, **more)
    if hook.startswith("on_train_batch"):
        step = replace(report.step_ms, total=report.step_ms.total + seconds, other=seconds)
        report = diagnose(replace(report, step_ms=step, input_wait_share=wait / step.total))
    return report


def found(report, id="slow_callback"):
    return next(finding for finding in report.findings if finding.id == id)


@pytest.mark.parametrize("loader", [PYTHON, PIPELINE])
def test_a_callback_gains_nothing_in_a_starved_fit(loader):
    report = with_callback(20.0, wait=15.0, loader=loader)
    finding = found(report)
    assert finding is report.findings[-1]
    assert (finding.severity, finding.speedup) == ("info", approx(1))
    assert finding.fix.startswith("Speed up the input first.")
    assert finding_gain(finding) == "next to no gain by itself"


def test_it_gains_in_full_where_batches_are_made_on_request():
    report = with_callback(20.0, wait=15.0, loader=replace(PYTHON, overlapped=False))
    assert found(report).speedup == approx(45 / 25)


@pytest.mark.parametrize(
    ("loader", "work_s"),
    [
        (PYTHON, 25.0),
        (replace(PYTHON, workers=4), 100.0),
        (replace(PIPELINE, stages=(replace(DECODE, ops=("PyFunc",), parallel_calls=2),)), 50.0),
    ],
)
def test_a_loader_that_the_callback_hides_limits_the_gain(loader, work_s):
    finding = found(with_callback(40.0, loader=loader, detail={"loader_work_s": work_s}))
    assert finding.speedup == approx(50 / 25)
    assert "needs 25 ms per batch" in finding.summary


@pytest.mark.parametrize("work_s", [None, 0.0, 9.0])
def test_a_quick_or_unseen_loader_limits_nothing(work_s):
    finding = found(with_callback(40.0, detail={"loader_work_s": work_s}))
    assert finding.speedup == approx(5)
    assert "input" not in finding.summary + finding.fix


def test_a_callback_and_a_loader_that_hide_each_other_still_warn():
    report = with_callback(40.0, detail={"loader_work_s": 49.5})
    assert [(finding.id, finding.severity) for finding in report.findings] == [
        ("slow_callback", "warning")
    ]


def test_a_wait_for_a_few_slow_batches_does_not_hide_the_callback():
    report = with_callback(20.0, wait=10.0, detail={"loader_work_s": 12.0})
    assert found(report).speedup == approx(2)


def test_workers_that_finish_their_queue_between_epochs_hide_no_epoch_hook():
    detail = {"loader_work_s": 2 * 22.5, "input_restart_s": 5.0}
    loader = replace(PYTHON, workers=2)
    report = with_callback(10.0, "on_epoch_end", wait=15.0, loader=loader, detail=detail)
    step = replace(report.step_ms, total=20.0, input_wait=10.0)  # the rest is the restarts
    assert found(diagnose(replace(report, step_ms=step))).time_lost_s == approx(10)


def test_there_is_no_prediction_where_the_two_compete_for_the_gil():
    report = with_callback(20.0, wait=15.0, load=replace(IDLE, loader_gil_share=0.9))
    assert found(report).speedup is None


def test_compiling_and_eager_steps_are_hidden_too():
    detail = {"recompiles": Recompiles(40, padding_ms=0.0), "loader_work_s": 20.0}
    assert found(fit(time={"recompile": 30.0}, detail=detail), "recompiling").speedup == approx(2)
    processes = Loader("DataLoader", "Rows", workers=2, processes=True, overlapped=True)
    eager = {"loader": processes, "eager": True, "weight_tensors": 10}
    assert found(fit(**eager), "eager_step").severity == "warning"
    assert found(fit(20.0, **eager), "eager_step").severity == "info"
