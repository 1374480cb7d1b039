"""Models, data and clocks that the benchmarks share. They run on whichever Keras is installed."""

import contextlib
import importlib
import os
import statistics
import tempfile
import time
import warnings

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.simplefilter("ignore")
keras = importlib.import_module("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
KERAS2 = keras.__version__.startswith("2.")
BACKEND = "tensorflow" if KERAS2 else keras.backend.backend()
STACK = f"Keras {keras.__version__} on {BACKEND}"
FEATURES = 64


def batch(rows=64):
    random = np.random.default_rng(0)
    return random.random((rows, FEATURES), "float32"), random.random((rows, 1), "float32")


def mlp(width, depth=2, **compile_options):
    layers = [keras.layers.Dense(width, activation="tanh") for _ in range(depth)]
    model = keras.Sequential([keras.Input((FEATURES,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse", **compile_options)
    return model


def generator(delay_s=0.0, rows=64):
    data = batch(rows)
    while True:
        if delay_s:
            time.sleep(delay_s)
        yield data


class Clock(keras.callbacks.Callback):
    """Times from the end of the first call to the end of the last, without making Keras wait."""

    async_safe = True

    def on_train_begin(self, logs=None):
        self.ends = {}

    def on_train_batch_end(self, batch, logs=None):
        self.ends[batch] = time.perf_counter()

    def step_ms(self):
        first, last = min(self.ends), max(self.ends)
        return 1000 * (self.ends[last] - self.ends[first]) / (last - first)


def step_ms(model, data, steps, callbacks=()):
    clock = Clock()
    model.fit(data, steps_per_epoch=steps, callbacks=[clock, *callbacks], verbose=0, shuffle=False)
    return clock.step_ms()


def width_for(target_ms, rows=64):
    """The width at which `mlp`'s step takes about `target_ms` on this machine."""
    width = 700
    for _ in range(4):
        model = mlp(width)
        took_ms = min(step_ms(model, generator(rows=rows), 20) for _ in range(2))
        width = max(int(width * (target_ms / took_ms) ** 0.55), 8)
    return width


def interval(values):
    """The mean, and half the width of its 95% interval."""
    return statistics.fmean(values), 2 * statistics.stdev(values) / len(values) ** 0.5


@contextlib.contextmanager
def scratch_folder():
    """Work in a temporary folder, so that logs go there."""
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(home)
