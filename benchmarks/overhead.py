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
import itertools
import json
import os
import statistics
import threading
import time

from common import (
    BACKEND,
    NAMES,
    ON_GPU,
    STACK,
    Clock,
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
from keras_gpuwatch.system.threads import cpu_seconds

SECONDS = option("seconds", 120)
FAST_STEPS = 600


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


def fast_model():
    return mlp(width_for(1.0)) if BACKEND == "jax" and not ON_GPU else mlp(8, depth=0)


def by_callback(model, callbacks, steps=FAST_STEPS):
    return step_ms(model, ready_data(), steps, callbacks)


def by_flag(model, callbacks):
    keras_gpuwatch.enable(enabled=bool(callbacks))
    took_ms = by_callback(model, [])
    keras_gpuwatch.disable()
    return took_ms


def by_loop(model, callbacks):
    watch, ends = callbacks[0] if callbacks else GPUWatch(enabled=False), []
    with watch.training(model) as run:
        for x, y in run.batches(itertools.islice(generator(), FAST_STEPS)):
            model.train_on_batch(x, y)
            ends.append(time.perf_counter())
    return 1000 * (ends[-1] - ends[0]) / (len(ends) - 1)


def fast_step(way):
    bare_ms, added = paired(functools.partial(way, fast_model()))
    print(f"{bare_ms:.2f} ms step, {way.__name__}: we add {describe(added, 1000, 'us')}")


def with_panel():
    """A notebook's panel, in an IPython shell that encodes what it shows and sends it nowhere."""
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.kernel, shell.display_pub.publish = None, lambda data, *_, **__: json.dumps(data)
    print("With a panel: ", end="")
    fast_step(by_callback)
    del shell.kernel


def stock_callback():
    time_fit = functools.partial(by_callback, fast_model(), steps=400)
    stock_ms = statistics.median(time_fit([stock()]) - time_fit([]) for _ in range(7))
    print(f"TensorBoard(update_freq=1) adds {1000 * stock_ms:.0f} us")


def long_fit():
    """The machine drifts too much to pair fits of a minute, so one fit's epochs are paired with
    short bare fits between them. Our threads slow both sides, so their CPU time is given apart."""
    model, other, clock, bare, watched, threads_s = fast_model(), fast_model(), Clock(), [], [], []

    def after_epoch(epoch, logs):
        watched.append(clock.step_ms())
        bare.append(by_callback(other, [], 200))
        if sum(watched) * 200 > 1000 * SECONDS / 2:  # the bare fits take the other half
            model.stop_training = True
            ours = (one for one in threading.enumerate() if one.name.startswith("gpuwatch"))
            threads_s.extend(cpu_seconds(thread.native_id) or 0.0 for thread in ours)

    callbacks = [
        clock,
        GPUWatch(verbose=0),
        keras.callbacks.LambdaCallback(on_epoch_end=after_epoch),
    ]
    model.fit(ready_data(), steps_per_epoch=200, epochs=10**6, callbacks=callbacks, verbose=0)
    added = [one - before for one, before in zip(watched[1:], bare[1:], strict=True)]
    print(
        f"{statistics.median(bare):.2f} ms step, for {SECONDS / 2:g} s: "
        f"we add {describe(added, 1000, 'us')}, "
        f"and our threads use {1e6 * sum(threads_s) / (200 * len(watched)):.1f} us"
    )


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
    "fast": functools.partial(fast_step, by_callback),
    "flag": functools.partial(fast_step, by_flag),
    "loop": functools.partial(fast_step, by_loop),
    "long": long_fit,
    "planted": functools.partial(slow_step, planted=True),
    "computing": functools.partial(slow_step, planted=False),
    "fit": start_and_finish,
    "calls": short_calls,
}
if importlib.util.find_spec("tensorflow"):
    PARTS["stock"] = stock_callback
if importlib.util.find_spec("IPython"):
    PARTS["panel"] = with_panel
if BACKEND == "jax":
    PARTS["overlap"] = functools.partial(slow_step, planted=not ON_GPU, input_s=0.015)
if ON_GPU:
    del PARTS["planted"]

if __name__ == "__main__":
    print(STACK)
    with scratch_folder():
        for name in NAMES or PARTS:
            PARTS[name]()
