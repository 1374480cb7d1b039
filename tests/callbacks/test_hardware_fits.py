"""Real fits on the CPU, with the stand-in for NVML and for the framework's GPU."""

import time

import pytest

from keras_gpuwatch import DevicePlacement, GPUMonitor, GPUWatch
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from tests.support.nvml_standin import NAME, standin  # noqa: F401
from tests.support.records import ids
from tests.support.stack import Batches, arrays, keras, scalars, small_model, texts

# ruff: noqa: F811

pytestmark = pytest.mark.fit


def fit(*callbacks, steps=30, delay_s=0.0):
    small_model().fit(Batches(steps, delay_s), verbose=0, callbacks=list(callbacks))


def watched_fit(folder, **options):
    watch = GPUWatch(folder, profile_steps=None)
    fit(watch, GPUMonitor(folder, interval_s=0.02), **options)
    return watch.report


def test_the_monitor_alone_logs_each_card_on_the_step_axis(standin, tmp_path):
    standin.set({}, {"power": None})
    fit(GPUMonitor(tmp_path, devices=[0, 1], interval_s=0.02), delay_s=0.01)
    logged = scalars(tmp_path)
    steps, values = zip(*logged["gpu0/power_w"], strict=True)
    assert set(values) == {120.5}
    assert list(steps) == sorted(steps) and steps[0] < steps[-1] <= 30
    assert {"gpu1/utilization_pct", "host/cpu_pct", "host/rss_mib"} <= logged.keys()
    assert "gpu1/power_w" not in logged


def test_placement_alone_names_the_card_and_logs_the_table(standin, tmp_path, capsys, monkeypatch):
    standin.set({}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    standin.pretend("GPU:0")
    fit(DevicePlacement(tmp_path))
    assert capsys.readouterr().err.count(f"Training on GPU 1, {NAME} (GPU:0 in this process)") == 1
    assert [value for _, value in scalars(tmp_path)["placement/weights_on_gpu_pct"]] == [100]
    assert any("| Dense | 40 | GPU:0 |" in text for text in texts(tmp_path).values())


def test_a_starved_gpu_is_blamed_on_input(standin, tmp_path):
    standin.set({"utilization": 12})
    standin.pretend("GPU:0")
    sentence = utilization_sentence(watched_fit(tmp_path, delay_s=0.02))
    assert "averaged 12%" in sentence and "waiting for input" in sentence


def test_an_old_card_without_utilization_is_still_named(standin, tmp_path, caplog):
    standin.load(old_driver=True)
    standin.set({"utilization": None, "power": None, "energy": None, "capability": "3.5"})
    standin.pretend("GPU:0")
    report = watched_fit(tmp_path)
    assert report.devices.summary == f"Training on GPU 0, {NAME}"
    assert "does not report its utilization" in utilization_sentence(report)
    assert "gpu0/utilization_pct" not in scalars(tmp_path)
    assert caplog.messages == []


def test_a_hot_card_is_found_and_its_full_pool_is_not_blamed(standin, tmp_path):
    standin.set({"reasons": 0x20, "clock": 900, "memory": "7800,300,8192"})
    standin.pretend("GPU:0", allocator=lambda: {"allocator_used_mib": 9, "allocator_peak_mib": 9})
    found = ids(watched_fit(tmp_path, delay_s=0.01))
    assert "throttled" in found and "memory_pressure" not in found


def test_a_hidden_gpu_is_explained_without_a_warning(standin, tmp_path, monkeypatch):
    if watched_fit(tmp_path).devices.placement.on_gpu:
        pytest.skip("this machine trains on a real GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    (finding,) = [f for f in watched_fit(tmp_path).findings if f.id == "gpu_unused"]
    assert finding.severity == "info" and "CUDA_VISIBLE_DEVICES" in finding.summary


def test_a_hang_does_not_hold_up_the_end_of_a_fit(standin, tmp_path, caplog):
    standin.set({"utilization": "hang"})
    times = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.monotonic()))
    watch = GPUWatch(tmp_path, profile_steps=None)
    small_model().fit(*arrays(20), batch_size=8, verbose=0, callbacks=[clock, watch])
    assert time.monotonic() - times[0] < 2
    assert (watch.report.complete, watch.report.steps) == (True, 20)
    assert len(caplog.messages) == 1
