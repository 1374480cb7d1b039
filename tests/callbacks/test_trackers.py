"""`epoch_logs`, with the real trackers. They write to local folders, and send nothing."""

import csv
from pathlib import Path

import pytest

import keras_gpuwatch
from keras_gpuwatch import GPUWatch
from tests.support.stack import BACKEND, KERAS2, Batches, keras, small_model

KEYS = {"gpuwatch/input_wait_pct", "gpuwatch/samples_per_s", "gpuwatch/step_ms"}


def fit(*callbacks, **options):
    return small_model().fit(Batches(8, 0.03), epochs=3, callbacks=list(callbacks), **options)


def is_starved(values):
    return len(values) == 3 and all(50 < float(value) <= 100 for value in values)


@pytest.mark.fit
@pytest.mark.parametrize("place", ["first", "last", "flag"])
def test_csv_and_history_get_the_same_keys_in_every_epoch(place, monkeypatch):
    monkeypatch.setenv("KERAS_GPUWATCH_EPOCH_LOGS", "1")
    logger = keras.callbacks.CSVLogger("history.csv")
    callbacks = {"first": [GPUWatch(), logger], "last": [logger, GPUWatch()], "flag": [logger]}
    keras_gpuwatch.enable(enabled=place == "flag")
    try:
        history = fit(*callbacks[place], validation_data=Batches(2)).history
    finally:
        keras_gpuwatch.disable()
    assert all(len(history[key]) == 3 for key in KEYS)
    rows = list(csv.DictReader(Path("history.csv").read_text().splitlines()))
    assert is_starved([row["gpuwatch/input_wait_pct"] for row in rows])


@pytest.mark.fit
def test_history_is_as_it_was_by_default_and_verbose_has_a_variable(monkeypatch, capsys):
    monkeypatch.setenv("KERAS_GPUWATCH_VERBOSE", "0")
    assert list(fit(GPUWatch(), verbose=0).history) == ["loss"]
    assert "keras-gpuwatch" not in capsys.readouterr().err


@pytest.mark.skipif(BACKEND != "tensorflow", reason="that callback needs TensorFlow")
def test_the_stock_tensorboard_callback():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    fit(keras.callbacks.TensorBoard("board"), GPUWatch(epoch_logs=True), verbose=0)
    events = EventAccumulator("board/train").Reload().Tensors("epoch_gpuwatch/input_wait_pct")
    assert is_starved([make_ndarray(event.tensor_proto) for event in events])


def test_wandb_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    wandb = pytest.importorskip("wandb")
    from wandb.integration.keras import WandbMetricsLogger

    try:
        with wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as run:
            fit(WandbMetricsLogger(), GPUWatch(epoch_logs=True), verbose=0)
            summary = {key: run.summary[f"epoch/{key}"] for key in KEYS}
    finally:
        wandb.teardown()
    assert summary["gpuwatch/input_wait_pct"] > 50
    assert b"epoch/gpuwatch/samples_per_s" in next(tmp_path.rglob("*.wandb")).read_bytes()


@pytest.mark.skipif(KERAS2, reason="MLflow's callback is Keras 3's")
def test_mlflow_on_a_local_store(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    mlflow = pytest.importorskip("mlflow")
    from mlflow.keras.callback import MlflowCallback

    with mlflow.start_run() as run:
        fit(MlflowCallback(), GPUWatch(epoch_logs=True), verbose=0)
        mlflow.flush_async_logging()
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, "gpuwatch/input_wait_pct")
    assert is_starved([point.value for point in points])
