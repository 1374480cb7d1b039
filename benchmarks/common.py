"""Models, data and clocks that the benchmarks share. They run on whichever Keras is installed."""

import contextlib
import functools
import importlib
import os
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np

from keras_gpuwatch.backends.registry import devices_for

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.simplefilter("ignore")
keras = importlib.import_module("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
KERAS2 = keras.__version__.startswith("2.")
BACKEND = "tensorflow" if KERAS2 else keras.backend.backend()
ON_GPU = bool(devices_for(BACKEND).list_gpus())
STACK = f"Keras {keras.__version__} on {BACKEND}, {'GPU' if ON_GPU else 'CPU'}"
FEATURES = 64
REPEATS = 256 if ON_GPU else 1  # a GPU needs more rows for a step of any length
NAMES = [word for word in sys.argv[1:] if not word.startswith("--")]


def option(name, default):
    """The number in `--name=N` on the command line."""
    given = [word.partition("=")[2] for word in sys.argv if word.startswith(f"--{name}=")]
    return int(given[-1]) if given else default


def batch(rows=64):
    random = np.random.default_rng(0)
    return random.random((rows, FEATURES), "float32"), random.random((rows, 1), "float32")


def mlp(width, depth=2, repeats=1, **compile_options):
    """With `repeats`, each row is worked on that many times: a long step from a small batch."""
    layers = [keras.layers.Dense(width, activation="tanh") for _ in range(depth)]
    if repeats > 1:
        layers = [keras.layers.RepeatVector(repeats), *layers]
        layers.append(keras.layers.GlobalAveragePooling1D())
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


@functools.cache
def width_for(target_ms, rows=64, repeats=1):
    """The width at which `mlp`'s step takes about `target_ms` on this machine."""
    width, unit = (2048, 64) if ON_GPU else (700, 1)  # a GPU's speed jumps at odd widths
    for _ in range(4):
        model = mlp(width, repeats=repeats)
        took_ms = min(step_ms(model, generator(rows=rows), 20) for _ in range(2))
        width = max(unit * round(width * (target_ms / took_ms) ** 0.55 / unit), 8)
    return width


def computing_model(compute_ms, rows, **compile_options):
    return mlp(width_for(compute_ms, rows, REPEATS), repeats=REPEATS, **compile_options)


def interval(values):
    """The mean, and half the width of its 95% interval."""
    return statistics.fmean(values), 2 * statistics.stdev(values) / len(values) ** 0.5


def trimmed_interval(values):
    """The same for the mean of the middle 60%, by Yuen's method."""
    ordered, cut = sorted(values), len(values) // 5
    kept = ordered[cut : len(ordered) - cut]
    clamped = [kept[0]] * cut + kept + [kept[-1]] * cut
    return statistics.fmean(kept), interval(clamped)[1] * len(values) / len(kept)


@contextlib.contextmanager
def torch_threads(count):
    with contextlib.ExitStack() as stack:
        if count:
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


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
