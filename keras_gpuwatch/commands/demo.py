"""`keras-gpuwatch demo`: watch a script with a slow loader, let `try` fix it, and train again."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from keras_gpuwatch.backends.keras.imports import MISSING_FRAMEWORK
from keras_gpuwatch.commands.cli import Refusal, main
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.store import files

_SCRIPT = """\
import time

import keras
import numpy as np

keras.utils.set_random_seed(0)
images = np.random.default_rng(0).random((1280, 28, 28, 1), "float32")
labels = np.arange(1280) % 2
images[labels == 1, ::2] += 0.5


class RemoteImages(keras.utils.Sequence):
    def __len__(self):
        return len(images) // 32

    def __getitem__(self, index):
        time.sleep(0.05)  # as reading from a network drive would
        rows = slice(32 * index, 32 * index + 32)
        return images[rows], labels[rows]


model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(8, 3, strides=2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(2, activation="softmax"),
    ],
    name="stripes",
)
model.compile("adam", "sparse_categorical_crossentropy")
data = RemoteImages()
model.fit(data, epochs=12, verbose=0)
"""


def run(arguments: Namespace) -> int:
    """Watch, fix and train the demo's script in a temporary folder, and compare the fits."""
    log_dir = files.resolve(arguments.log_dir)
    train = [sys.executable, "train.py"]
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, "KERAS_BACKEND": _backend()}

    def step(title: str, name: str, command: list[str]) -> str:
        show(f"\n{title}\n")
        sys.stdout.flush()
        logs = files.join(log_dir, name)
        ours = {"KERAS_GPUWATCH": "1", "KERAS_GPUWATCH_LOG_DIR": logs}
        if subprocess.run(command, cwd=folder, env=environment | ours).returncode:
            raise Refusal("the demo stopped at the error above.")
        return logs

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT, encoding="ascii")
        before = step("1. Watch: KERAS_GPUWATCH=1 python train.py", "before", train)
        fix = ["try", "--fix", "--only=loader_workers", "--seconds=20", "--", *train]
        step(
            "2. Fix: keras-gpuwatch try --fix -- python train.py",
            "tried",
            [sys.executable, "-m", "keras_gpuwatch", *fix],
        )
        after = step("3. Train: KERAS_GPUWATCH=1 python train.py", "after", train)
    show("\n4. Compare: keras-gpuwatch compare BEFORE AFTER\n")
    status = main(["compare", before, after, "--html", files.join(log_dir, "comparison.html")])
    show(printable(f"To see all three in the GPUWatch tab: tensorboard --logdir {log_dir}"))
    return status


def _backend() -> str:
    """Return the backend that KERAS_BACKEND names if it is installed, or else the first that is."""
    known = ["tensorflow", "jax", "torch"]
    chosen = os.environ.get("KERAS_BACKEND")
    if chosen in known:
        known.insert(0, chosen)
    for name in known:
        if importlib.util.find_spec(name) and importlib.util.find_spec("keras"):
            return name
    raise ImportError(MISSING_FRAMEWORK)
