"""The Keras under test, and small models and readers that work on every stack."""

import collections
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

keras = importlib.import_module("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
KERAS2 = keras.__version__.startswith("2.")
BACKEND = "tensorflow" if KERAS2 else keras.backend.backend()
BATCH = 8


def jax_on_gpu():
    return BACKEND == "jax" and importlib.import_module("jax").default_backend() != "cpu"


def small_model(name="small", **compile_options):
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1)],
        name=name,
    )
    model.compile(**{"optimizer": "sgd", "loss": "mse", **compile_options})
    return model


def arrays(steps):
    random = np.random.default_rng(0)
    rows = int(steps * BATCH)
    return random.random((rows, 4), "float32"), random.random((rows, 1), "float32")


class Batches(keras.utils.Sequence):
    """`steps` batches that each take `delay_s` to load."""

    def __init__(self, steps, delay_s=0.0, **options):
        super().__init__(**options)
        self.steps, self.delay_s = steps, delay_s
        self.x, self.y = arrays(steps)

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        rows = slice(index * BATCH, (index + 1) * BATCH)
        return self.x[rows], self.y[rows]


def _values(log_dir):
    for path in sorted(Path(log_dir).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                yield event.step, value


def scalars(log_dir):
    """Return {tag: [(step, value)]} from every event file under `log_dir`."""
    found = collections.defaultdict(list)
    for step, value in _values(log_dir):
        if value.HasField("simple_value"):
            found[value.tag].append((step, value.simple_value))
    return dict(found)


def texts(log_dir):
    """Return {tag: its latest text}."""
    return {
        value.tag: value.tensor.string_val[0].decode()
        for _, value in _values(log_dir)
        if value.tensor.string_val
    }


def script_env(**variables):
    """The environment for a child Python that can import this module."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def run_script(code, folder, **variables):
    """Run `code` as a script in `folder`, and return the finished process."""
    script = Path(folder, "script.py")
    script.write_text(code, encoding="utf-8")
    return subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=script_env(**variables),
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )
