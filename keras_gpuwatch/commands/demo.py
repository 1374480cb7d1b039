"""`keras-gpuwatch demo`: a CNN starved by its loader, and the same CNN after the fix."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.console import show
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store import files
from keras_gpuwatch.views import words

_PHOTOS, _PHOTO_SIZE, _INPUT_SIZE, _BATCH, _EPOCHS = 512, 512, 64, 32, 16


def run_demo(log_dir: str) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        raise ImportError(
            "the demo needs TensorFlow. Install the extra keras-gpuwatch[tensorflow]."
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.pop("KERAS_GPUWATCH", None)  # 0 would leave the demo nothing to show
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    with tempfile.TemporaryDirectory() as folder:
        show(f"Writing {_PHOTOS} JPEG files...")
        photos = _write_photos(Path(folder))
        show("\n1. Training with a loader that decodes every photo again in every epoch.\n")
        slow = _train("slow_loader", photos, files.join(log_dir, "before"))
        show("\n2. Training again, with `.cache()` after the stage that decodes.\n")
        fixed = _train("cached_loader", photos.cache(), files.join(log_dir, "after"))
    show(_comparison(slow, fixed))
    show(f"\nSee both in the GPUWatch tab: tensorboard --logdir {log_dir}")


def _write_photos(folder: Path) -> Any:
    """Write grainy photos of vertical or horizontal stripes, and return a dataset of them."""
    import numpy as np
    import tensorflow as tf

    random = np.random.default_rng(0)
    grain = random.normal(0, 20, (_PHOTO_SIZE, _PHOTO_SIZE, 3)).astype("float32")
    paths, labels = [], []
    for index in range(_PHOTOS):
        stripes = 128 + 70 * np.sin(np.arange(_PHOTO_SIZE) / random.uniform(10, 40))
        shape = (-1, 1, 1) if index % 2 else (1, -1, 1)
        pixels = (grain + stripes.astype("float32").reshape(shape)).clip(0, 255).astype("uint8")
        path = folder / f"{index}.jpg"
        path.write_bytes(tf.io.encode_jpeg(pixels, quality=90).numpy())
        paths.append(str(path))
        labels.append(index % 2)

    def load_photo(path: Any, label: Any) -> tuple[Any, Any]:
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.image.resize(image, (_INPUT_SIZE, _INPUT_SIZE)) / 255, label

    return tf.data.Dataset.from_tensor_slices((paths, labels)).map(load_photo)


def _train(name: str, photos: Any, log_dir: str) -> Report:
    from keras_gpuwatch import GPUWatch

    keras = import_keras()
    model = keras.Sequential(
        [
            keras.Input((_INPUT_SIZE, _INPUT_SIZE, 3)),
            # Light enough for the loader to starve it on a slow CPU too.
            keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(48, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(2, activation="softmax"),
        ],
        name=name,
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    watch = GPUWatch(log_dir)
    model.fit(photos.batch(_BATCH), epochs=_EPOCHS, shuffle=False, verbose=0, callbacks=[watch])
    assert watch.report is not None
    return watch.report


def _comparison(slow: Report, fixed: Report) -> str:
    before_s, after_s = (r.time_s.total - (r.time_s.compile or 0.0) for r in (slow, fixed))
    lines = [""]
    for label, report, seconds in (("Before", slow, before_s), ("After", fixed, after_s)):
        lines.append(
            f"{label + ':':<8}{report.verdict}, "
            f"input wait {words.percent(report.input_wait_share)}, "
            f"{words.number(report.samples_per_s)} samples/s, {words.duration(seconds)}"
        )
    lines.append(f"Measured speed-up: {before_s / after_s:.1f}x, without first compilation.")
    return "\n".join(lines)
