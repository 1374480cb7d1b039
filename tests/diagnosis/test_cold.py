"""What a pause adds to the next step on a CPU, on constructed records."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.cold import cold_ms
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.devices import Devices, Placement
from keras_gpuwatch.record.inputs import Loader
from tests.diagnosis.test_findings import IDLE, fit
from tests.diagnosis.test_pace import found, with_callback

EVERY_STEP = {"paused_steps": 999}


def on(report, device="CPU:0"):
    placement = Placement(step_devices=(device,), on_gpu="GPU" in device)
    return diagnose(replace(report, devices=Devices(placement=placement)))


def test_ending_a_wait_gains_more_than_its_length_on_a_cpu():
    report = fit(36, detail=EVERY_STEP)
    ceiling, workers = on(report).findings
    assert ceiling.speedup == approx(46 / 8.5)
    assert workers.speedup == approx(46 / (8.5 + 1.46))  # per epoch, a batch and 0.1 s to stop
    assert workers.evidence["workers"] == 7 > report.findings[1].evidence["workers"]


def test_nothing_is_assumed_of_a_gpu_or_of_an_older_report():
    for report in (on(fit(36, detail=EVERY_STEP), "GPU:0"), on(fit(36))):
        assert report.findings[0].speedup == approx(46 / 10)


def test_a_few_long_waits_cost_few_steps():
    assert cold_ms(on(fit(36, detail={"paused_steps": 10})), 36) == approx(0.02, abs=0.001)


def test_a_pause_that_remains_keeps_the_step_cold():
    assert cold_ms(on(fit(36, detail=EVERY_STEP)), 24) == approx(1.5 - 1.0)


@pytest.mark.parametrize(("compute", "full_ms"), [(10, 2), (20, 3.4), (200, 4)])
def test_a_longer_step_loses_more_up_to_a_limit(compute, full_ms):
    report = fit(36, compute, load=replace(IDLE, process_cores=1.0), detail=EVERY_STEP)
    assert cold_ms(on(report), 36) == approx(0.75 * full_ms, rel=0.01)


@pytest.mark.parametrize(("compute", "cores", "most_ms"), [(2, 0.3, 0.5), (12, 0.025, 0.3)])
def test_it_is_at_most_a_quarter_of_the_steps_time_on_a_core(compute, cores, most_ms):
    report = fit(36, compute, load=replace(IDLE, process_cores=cores), detail=EVERY_STEP)
    assert cold_ms(on(report), 36) == approx(most_ms)


@pytest.mark.parametrize(("hook", "after_s"), [("on_train_batch_end", 9), ("on_epoch_end", 10)])
def test_a_callback_cools_only_the_steps_that_it_separates(hook, after_s):
    report = with_callback(12, hook, loader=Loader("arrays"), detail=EVERY_STEP)
    assert found(on(report)).speedup == approx(22 / after_s)


def test_slow_storage_still_ranks_above_workers():
    report = on(fit(36, load=replace(IDLE, disk_read_mib_per_s=50.0), detail=EVERY_STEP))
    assert [finding.id for finding in report.findings[1:]] == ["slow_storage", "serial_loader"]
