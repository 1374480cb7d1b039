"""A checkpoint that is written while training goes on holds the state of its own moment."""

import json
import threading
import zipfile

import h5py
import numpy as np
import pytest

from tests.support.stack import KERAS2, keras

pytestmark = [pytest.mark.fit, pytest.mark.skipif(KERAS2, reason="it needs Keras 3")]


def contents(path):
    """Each array in the file, and the optimizer's settings."""
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset):
            found[name] = np.array(item).tobytes()

    if path.endswith(".h5"):
        with h5py.File(path) as file:
            file.visititems(note)
        return found
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        file.visititems(note)
        return found, json.loads(archive.read("config.json"))["compile_config"]["optimizer"]


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_the_files_are_those_of_model_checkpoint(suffix):
    from keras_gpuwatch import BackgroundCheckpoint

    layers = keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile("adam", "mse", metrics=["mae"])
    has_trained_on, method = threading.Event(), "save" if suffix == ".keras" else "save_weights"
    save, waited = getattr(model, method), []

    def after_the_next_epoch(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            waited.append(has_trained_on.wait(60))
        save(*args, **kwargs)

    setattr(model, method, after_the_next_epoch)
    options = {"save_weights_only": suffix != ".keras"}
    every = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: epoch and has_trained_on.set()
        ),
        BackgroundCheckpoint("later{epoch}" + suffix, **options),
        keras.callbacks.ModelCheckpoint("now{epoch}" + suffix, **options),
    ]
    x = np.random.default_rng(0).random((8, 2), "float32")
    model.fit(x, x[:, :1], batch_size=4, epochs=2, callbacks=every, verbose=0)
    assert contents(f"later1{suffix}") == contents(f"now1{suffix}") != contents(f"now2{suffix}")
    assert contents(f"later2{suffix}") == contents(f"now2{suffix}")
    assert waited == [True, True]
    assert "save_own_variables" not in vars(layers[0])
