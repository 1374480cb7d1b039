"""What only a real NVIDIA GPU can confirm. Run with `pytest -m gpu` on an idle card."""

import json

import pytest

from keras_gpuwatch.doctor import run_doctor
from keras_gpuwatch.system import nvml

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cards():
    try:
        return nvml.cards() or pytest.skip("NVML lists no GPU")
    except nvml.NvmlError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def report(cards, tmp_path_factory):
    import numpy as np
    from stack import keras

    from keras_gpuwatch import GPUWatch

    wide = [keras.layers.Dense(4096, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((64,)), *wide, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.ones((4096 * 50, 64), "float32")
    watch = GPUWatch(tmp_path_factory.mktemp("logs"), profile_steps="10-12")
    model.fit(x, x[:, :1], batch_size=4096, epochs=10, verbose=0, callbacks=[watch])
    return watch.report


def test_the_model_is_found_on_one_physical_card(report):
    (gpu,) = report.devices.gpus
    assert gpu.used_by_model
    assert report.devices.summary.startswith(f"Training on GPU {gpu.index}, {gpu.name}")
    assert report.devices.placement.weights_on_gpu_pct == 100


def test_the_watched_card_is_the_one_that_works(report):
    readings = report.devices.gpus[0].readings
    assert readings["utilization_pct"].max > 50
    assert 150 < readings["allocator_used_mib"].max <= readings["memory_used_mib"].max
    assert 5 < readings["power_w"].mean < 2000
    assert 10 < readings["temperature_c"].mean < 110


def test_our_own_pool_and_process_are_not_taken_for_trouble(report):
    ids = {finding.id for finding in report.findings}
    assert not ids & {"gpu_unused", "weights_on_cpu", "gpu_shared", "memory_pressure"}


def test_doctor_names_the_card_that_trained(report, capsys):
    capsys.readouterr()
    assert run_doctor(as_json=True) == 0
    answer = json.loads(capsys.readouterr().out)
    assert f"GPU {report.devices.gpus[0].index}," in answer["summary"]
