"""What only a real NVIDIA GPU can confirm. Run with `pytest -m gpu` on an idle card."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.system import nvml

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cards():
    try:
        return nvml.cards() or pytest.skip("NVML lists no GPU")
    except nvml.NvmlError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def wide_model(cards):
    from tests.support.stack import keras

    wide = [keras.layers.Dense(4096, activation="relu") for _ in range(3)]
    rows = keras.layers.RepeatVector(2048)
    pool = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((4,)), rows, *wide, pool, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def train(model, steps, delay_s=0.0, log_dir="logs", **options):
    from keras_gpuwatch import GPUWatch
    from tests.support.stack import Batches

    watch = GPUWatch(log_dir, **options)
    model.fit(Batches(steps, delay_s), verbose=0, callbacks=[watch])
    return watch.report


@pytest.fixture(scope="module")
def report(wide_model, tmp_path_factory):
    return train(wide_model, 450, log_dir=tmp_path_factory.mktemp("logs"), profile_steps="10-12")


def ids(report):
    return {finding.id for finding in report.findings}


def test_the_model_is_found_on_one_physical_card(report):
    (gpu,) = report.devices.gpus
    assert gpu.used_by_model
    assert report.devices.summary.startswith(f"Training on GPU {gpu.index}, {gpu.name}")
    assert report.devices.placement.weights_on_gpu_pct == 100


def test_the_watched_card_is_the_one_that_works(report):
    readings = report.devices.gpus[0].readings
    assert readings["utilization_pct"].max > 50
    assert 100 < readings["allocator_used_mib"].max <= readings["memory_used_mib"].max
    assert 5 < readings["power_w"].mean < 2000
    assert 10 < readings["temperature_c"].mean < 110


def test_our_own_pool_and_process_are_not_taken_for_trouble(report):
    assert {finding.severity for finding in report.findings} <= {"info"}
    assert "gpu_shared" not in ids(report)


def test_a_starved_card_is_as_idle_as_the_wait_says(wide_model, report):
    starved = train(wide_model, 100, delay_s=4 * report.step_ms.total / 1000)
    busy_pct = starved.devices.gpus[0].readings["utilization_pct"].mean
    assert "serial_loader" in ids(starved)
    assert busy_pct == pytest.approx(100 * (1 - starved.input_wait_share), abs=15)


def test_a_tiny_model_is_told_of_its_steps_and_not_of_its_loader(cards):
    from tests.support.stack import BACKEND, small_model

    tiny = train(small_model(), 600 if BACKEND == "torch" else 3000)
    assert ids(tiny) == {"small_steps"}
    assert tiny.input_wait_share < 0.1


NEIGHBOUR = """
import keras
x = keras.ops.ones((4096, 4096))
float(keras.ops.sum(x @ x))
print(flush=True)
for _ in range(20_000):
    float(keras.ops.sum(x @ x @ x))
"""


@contextlib.contextmanager
def busy_neighbour():
    """A grandchild, since the watcher takes a child for one of the fit's own."""
    command = ["sh", "-c", '"$0" -c "$1"; :', sys.executable, NEIGHBOUR]
    modest = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    with subprocess.Popen(
        command, env=os.environ | modest, stdout=subprocess.PIPE, start_new_session=True
    ) as shell:
        try:
            assert shell.stdout.readline()
            yield
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="starts its neighbour through sh")
def test_another_process_on_the_card_is_named(wide_model):
    with busy_neighbour():
        assert "gpu_shared" in ids(train(wide_model, 250))


def test_doctor_names_the_card_that_trained(report, capsys):
    capsys.readouterr()
    assert main(["doctor", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert f"GPU {report.devices.gpus[0].index}," in answer["summary"]
