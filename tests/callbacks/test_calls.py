"""`evaluate`, `predict`, and loops of short calls."""

import threading

import pytest

import keras_gpuwatch
from keras_gpuwatch import GPUWatch, load_report
from tests.support.fits import watched
from tests.support.records import found, ids
from tests.support.stack import Batches, arrays, scalars, small_model

pytestmark = pytest.mark.fit


@pytest.fixture
def enabled():
    keras_gpuwatch.enable()
    yield
    keras_gpuwatch.disable()


@pytest.mark.parametrize("kind", ["evaluate", "predict"])
def test_a_starved_call_shows_its_wait(kind):
    watch = GPUWatch(profile_steps="5-8")
    getattr(small_model(), kind)(Batches(24, 0.05), callbacks=[watch], verbose=0)
    report = watch.report
    assert (report.kind, report.steps, report.verdict) == (kind, 24, "input_bound")
    assert 25 < report.step_ms.input_wait < 100
    assert report.devices.placement is not None
    assert "serial_loader" in ids(report)
    assert [(capture.first_step, capture.last_step) for capture in report.captures] == [(5, 8)]
    assert load_report("logs") == report


def test_a_predict_after_a_fit_does_not_bury_it(enabled, capsys, tmp_path):
    model = small_model()
    model.fit(Batches(12, 0.02), validation_data=Batches(5), verbose=0)
    model.predict(Batches(20), verbose=0)
    keras_gpuwatch.disable()
    assert capsys.readouterr().err.count("== keras-gpuwatch") == 1
    assert (load_report("logs").kind, load_report("logs").steps) == ("fit", 12)
    assert len(list(tmp_path.rglob("report-*.json"))) == 2
    assert scalars(load_report("logs").run_dir)["step_time/total_ms"][-1][0] == 12


def test_slow_validation_is_told_why_before_it_is_told_to_be_rarer():
    finding = found(watched(Batches(12), validation_data=Batches(30, 0.04)), "validation_heavy")
    assert "waiting for its input" in finding.summary
    assert "workers=" in finding.fix


@pytest.mark.parametrize("kind", ["fit", "predict"])
def test_many_short_calls_are_one_story(kind, enabled, capsys, tmp_path):
    model, data, threads = small_model(), arrays(1)[: 1 + (kind == "fit")], []
    for _ in range(25):
        getattr(model, kind)(*data, verbose=0)
        threads.append(sum("gpuwatch" in thread.name for thread in threading.enumerate()))
    keras_gpuwatch.disable()
    assert capsys.readouterr().err.count("== keras-gpuwatch") == 1
    assert len(list(tmp_path.rglob("report-*.json"))) == 1
    assert max(threads[12:]) <= 1
    finding = found(load_report("logs"), "short_calls")
    assert f"`{kind}` was called 25 times" in finding.summary
    assert "test_calls.py:" in finding.evidence["place"]
    assert f"{'train' if kind == 'fit' else kind}_on_batch" in finding.fix
