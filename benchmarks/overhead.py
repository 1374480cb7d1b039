"""What watching costs, with default options: `python benchmarks/overhead.py [PART ...]`.

Bare and watched fits of one model alternate, and each figure is the mean of paired differences
with its 95% interval. Keras's TensorBoard callback needs TensorFlow, on any backend.
"""

import contextlib
import functools
import io
import statistics
import sys
import time

from common import (
    BACKEND,
    STACK,
    batch,
    generator,
    interval,
    keras,
    mlp,
    scratch_folder,
    step_ms,
    width_for,
)
from steady_device import steady_model

from keras_gpuwatch import GPUWatch


def stock():
    return keras.callbacks.TensorBoard("stock", update_freq=1, write_steps_per_second=True)


def ready_data(rows=64):
    if BACKEND != "tensorflow":
        return generator(rows=rows)
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(batch(rows)).repeat()


def paired(time_fit, pairs):
    """Return the bare figure, and what the watcher adds to it in each pair."""
    bare, added = [], []
    for index in range(-1, pairs):  # the first pair only warms up
        order = ([], [GPUWatch()]) if index % 2 else ([GPUWatch()], [])
        with contextlib.redirect_stdout(io.StringIO()):
            took = {len(callbacks): time_fit(callbacks) for callbacks in order}
        if index >= 0:
            bare.append(took[0])
            added.append(took[1] - took[0])
    return statistics.median(bare), added


def describe(added, scale, unit):
    mean, noise = (scale * value for value in interval(added))
    if abs(mean) < noise:
        return f"under {mean + noise:.2f} {unit} (inside the noise: {mean:.2f} +- {noise:.2f})"
    return f"{mean:.2f} +- {noise:.2f} {unit}"


def fast_step():
    model = mlp(width_for(1.0)) if BACKEND == "jax" else mlp(8, depth=0)

    def time_fit(callbacks, steps=600):
        return step_ms(model, ready_data(), steps, callbacks)

    bare_ms, added = paired(time_fit, 60)
    stock_ms = statistics.median(time_fit([stock()], 400) - time_fit([], 400) for _ in range(7))
    print(f"{bare_ms:.2f} ms step: we add {describe(added, 1000, 'us')}")
    print(f"  stock adds {1000 * stock_ms:.0f} us; ours is {describe(added, 100 / stock_ms, '%')}")


def slow_step(planted, input_s=0.0):
    """A planted step leaves the cores free, as a GPU does, and is far less noisy than computing."""
    model = steady_model(19.0) if planted else mlp(width_for(20.0, 256))
    steps, pairs = (80, 30) if planted else (55, 16)

    def time_fit(callbacks):
        data = generator(input_s, 256) if input_s else ready_data(256)
        return step_ms(model, data, steps, callbacks)

    bare_ms, added = paired(time_fit, pairs)
    label = ("planted" if planted else "computing") + (", input overlapping" if input_s else "")
    print(f"{bare_ms:.1f} ms step, {label}: we add {describe(added, 100 / bare_ms, '%')}")


def start_and_finish():
    model, data = mlp(8), ready_data()

    def fit_ms(callbacks):
        began = time.perf_counter()
        model.fit(data, steps_per_epoch=3, callbacks=callbacks, verbose=0, shuffle=False)
        return 1000 * (time.perf_counter() - began)

    print(f"Starting and finishing: {describe(paired(fit_ms, 100)[1], 1, 'ms')} per fit")


PARTS = {
    "fast": fast_step,
    "planted": functools.partial(slow_step, planted=True),
    "computing": functools.partial(slow_step, planted=False),
    "fit": start_and_finish,
}
if BACKEND == "jax":
    PARTS["overlap"] = functools.partial(slow_step, planted=True, input_s=0.015)

if __name__ == "__main__":
    print(STACK)
    with scratch_folder():
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
