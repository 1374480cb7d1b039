"""`keras-gpuwatch demo`: a CNN starved by its loader. Watch it, try the fixes, apply one."""

import importlib.util
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store import files
from keras_gpuwatch.views import terminal, words
from keras_gpuwatch.views.compare import compare, comparison_html, headline
from keras_gpuwatch.views.html import document

_PHOTOS, _PHOTO_SIZE, _INPUT_SIZE, _BATCH, _EPOCHS = 512, 512, 64, 32, 12
_TRY_S = 25


def run(arguments: Namespace) -> int:
    if importlib.util.find_spec("tensorflow") is None:
        raise ImportError(
            "the demo needs TensorFlow. Install the extra keras-gpuwatch[tensorflow]."
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.pop("KERAS_GPUWATCH", None)  # 0 would leave the demo nothing to show
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    log_dir = arguments.log_dir
    with tempfile.TemporaryDirectory() as folder:
        show(f"Writing {_PHOTOS} JPEG files...")
        photos = _write_photos(Path(folder))
        show("\n1. Watch: the loader decodes every photo again in every epoch.\n")
        slow = _train("slow_loader", photos, files.join(log_dir, "before"))
        show("\n2. Try: time two fixes on this model and data.\n")
        _try(photos, files.join(log_dir, "tried"))
        show("\n3. Paste the line: train again, with `.cache()` after the stage that decodes.\n")
        fixed = _train("cached_loader", photos.cache(), files.join(log_dir, "after"))
    page = files.join(files.resolve(log_dir), "comparison.html")
    html = document("Before and after", comparison_html(slow, fixed, ("before", "after")))
    files.replace(page, html.encode())
    show(_comparison(slow, fixed))
    show(printable(f"Side by side: {page}"))
    show(printable(f"Or tick both in the GPUWatch tab: tensorboard --logdir {log_dir}"))
    return 0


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


def _model(name: str) -> Any:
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
    return model


def _train(name: str, photos: Any, log_dir: str) -> Report:
    from keras_gpuwatch.callbacks.gpu_watch import GPUWatch

    watch, batches = GPUWatch(log_dir, verbose=0), photos.batch(_BATCH)
    _model(name).fit(batches, epochs=_EPOCHS, shuffle=False, verbose=0, callbacks=[watch])
    assert watch.report is not None
    show(terminal.summary(watch.report))
    return watch.report


def _try(photos: Any, log_dir: str) -> None:
    from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
    from keras_gpuwatch.trials.in_process import try_changes

    model, batches, only = _model("tried"), photos.batch(_BATCH), ["cache", "parallel_map"]
    show(
        repr(try_changes(model, batches, only=only, seconds=_TRY_S, callbacks=[GPUWatch(log_dir)]))
    )


def _comparison(slow: Report, fixed: Report) -> str:
    lines = [""]
    for label, report in (("Before", slow), ("After", fixed)):
        lines.append(
            f"{label + ':':<8}{report.verdict}, {words.number(report.samples_per_s)} samples/s"
        )
    return "\n".join([*lines, headline(compare(slow, fixed)), ""])
