"""What watching costs, with default options: `python benchmarks/overhead.py [PART ...]`.

Bare and watched fits of one model alternate. Each figure is a mean of paired differences with its
95% interval. A burst of other work spoils single fits, so the highest and lowest fifth are left
out; the mean of all follows in brackets, and would show a cost that only some fits pay.
Keras's TensorBoard callback needs TensorFlow, on any backend.
`--seconds=N` sets how long a part runs: four times as long halves its interval.
"""

import contextlib
import functools
import importlib.util
import io
import os
import statistics
import time

from common import (
    BACKEND,
    NAMES,
    ON_GPU,
    STACK,
    batch,
    computing_model,
    generator,
    interval,
    keras,
    mlp,
    option,
    scratch_folder,
    step_ms,
    trimmed_interval,
    width_for,
)
from steady_device import steady_model

import keras_gpuwatch
from keras_gpuwatch import GPUWatch

SECONDS = option("seconds", 120)


def stock():
    return keras.callbacks.TensorBoard("stock", update_freq=1, write_steps_per_second=True)


def ready_data(rows=64):
    if BACKEND != "tensorflow":
        return generator(rows=rows)
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(batch(rows)).repeat()


def paired(time_fit, seconds=SECONDS):
    """Return the bare figure, and what the watcher adds to it in each pair."""

    def pair(*order):
        with contextlib.redirect_stderr(io.StringIO()):
            return {watched: time_fit([GPUWatch()] if watched else []) for watched in order}

    pair(False, True)  # warms up
    pairs, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(pairs) < 4:
        pairs += [pair(True, False), pair(False, True)]
    return statistics.median(p[False] for p in pairs), [p[True] - p[False] for p in pairs]


def describe(added, scale, unit):
    mean, noise = (scale * value for value in trimmed_interval(added))
    figure = f"{mean:.2f} +- {noise:.2f} {unit}"
    if abs(mean) < noise:
        figure = f"under {mean + noise:.2f} {unit}, inside the noise: {figure}"
    plain = "{:.2f} +- {:.2f}".format(*(scale * value for value in interval(added)))
    return f"{figure} (all {len(added)} pairs: {plain})"


def fast_step():
    model = mlp(width_for(1.0)) if BACKEND == "jax" and not ON_GPU else mlp(8, depth=0)

    def time_fit(callbacks, steps=600):
        return step_ms(model, ready_data(), steps, callbacks)

    bare_ms, added = paired(time_fit)
    print(f"{bare_ms:.2f} ms step: we add {describe(added, 1000, 'us')}")
    if importlib.util.find_spec("tensorflow"):
        stock_ms = statistics.median(time_fit([stock()], 400) - time_fit([], 400) for _ in range(7))
        ours = describe(added, 100 / stock_ms, "%")
        print(f"  stock adds {1000 * stock_ms:.0f} us; ours is {ours}")


def slow_step(planted, input_s=0.0):
    """A planted step leaves the cores free, as a GPU does, and is far less noisy than computing."""
    model = steady_model(19.0) if planted else computing_model(20.0, 256)

    def time_fit(callbacks):
        data = generator(input_s, 256) if input_s else ready_data(256)
        return step_ms(model, data, 80, callbacks)

    bare_ms, added = paired(time_fit)
    label = ("planted" if planted else "computing") + (", input overlapping" if input_s else "")
    print(f"{bare_ms:.1f} ms step, {label}: we add {describe(added, 100 / bare_ms, '%')}")


def start_and_finish():
    model, data = mlp(8), ready_data()

    def fit_ms(callbacks):
        began = time.perf_counter()
        model.fit(data, steps_per_epoch=3, callbacks=callbacks, verbose=0, shuffle=False)
        return 1000 * (time.perf_counter() - began)

    print(f"Starting and finishing: {describe(paired(fit_ms, SECONDS / 10)[1], 1, 'ms')} per fit")


def short_calls():
    """Under the flag, once they are known to be many. A pair is two runs of 20 calls."""
    model, x = mlp(8), batch(1)[0]
    keras_gpuwatch.enable(verbose=0)

    def call_ms(callbacks):
        os.environ["KERAS_GPUWATCH"] = "1" if callbacks else "0"
        began = time.perf_counter()
        for _ in range(20):
            model.predict(x, verbose=0)
        return 1000 * (time.perf_counter() - began) / 20

    bare_ms, added = paired(call_ms, SECONDS / 2)
    del os.environ["KERAS_GPUWATCH"]
    keras_gpuwatch.disable()
    print(f"{bare_ms:.2f} ms `predict` in a loop: we add {describe(added, 100 / bare_ms, '%')}")


PARTS = {
    "fast": fast_step,
    "planted": functools.partial(slow_step, planted=True),
    "computing": functools.partial(slow_step, planted=False),
    "fit": start_and_finish,
    "calls": short_calls,
}
if BACKEND == "jax":
    PARTS["overlap"] = functools.partial(slow_step, planted=not ON_GPU, input_s=0.015)
if ON_GPU:
    del PARTS["planted"]

if __name__ == "__main__":
    print(STACK)
    with scratch_folder():
        for name in NAMES or PARTS:
            PARTS[name]()
