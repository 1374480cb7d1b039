"""Memory, cost and disk over a long run: `python benchmarks/long_run.py`.

A real `fit` runs a million steps whose train function only fetches, so that what is left is
Keras's loop and the watcher. Then a thousand short fits run in the same process.
"""

import gc
import statistics
import threading
import time
from pathlib import Path

import psutil
from common import BACKEND, STACK, batch, generator, keras, mlp, scratch_folder

from keras_gpuwatch import GPUWatch

STEPS_PER_EPOCH, EPOCHS = 20_000, 50
PROCESS = psutil.Process()


def rss_mb():
    gc.collect()
    return PROCESS.memory_info().rss / 1e6


def size_mb(pattern):
    return sum(path.stat().st_size for path in Path("logs").rglob(pattern)) / 1e6


class Meter(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.step_us, self.rss_mb = [], []

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.step_us.append(1e6 * (time.perf_counter() - self.began) / STEPS_PER_EPOCH)
        self.rss_mb.append(rss_mb())


def empty_fit(callbacks, epochs):
    import tensorflow as tf

    model, meter = mlp(8), Meter()
    model.train_function = lambda iterator: next(iterator) and {}
    data = tf.data.Dataset.from_tensors(batch(8)).repeat()
    model.fit(
        data,
        steps_per_epoch=STEPS_PER_EPOCH,
        epochs=epochs,
        callbacks=[meter, *callbacks],
        verbose=0,
    )
    return meter


def million_steps():
    bare_us = statistics.median(empty_fit([], 5).step_us)
    before_mb = rss_mb()
    meter = empty_fit([GPUWatch(verbose=0, profile_steps=None)], EPOCHS)
    for epochs in (EPOCHS // 10, EPOCHS):
        added_us = statistics.median(meter.step_us[epochs - 5 : epochs]) - bare_us
        held_mb = meter.rss_mb[epochs - 1] - before_mb
        print(
            f"At {epochs * STEPS_PER_EPOCH:,} steps: {added_us:.0f} us added, {held_mb:.1f} MB held"
        )
    print(f"Report: {size_mb('report-*.json'):.2f} MB")


def thousand_fits():
    model, watch, data = mlp(8), GPUWatch("short", verbose=0), generator()
    for number in range(1, 1001):
        model.fit(data, steps_per_epoch=3, callbacks=[watch], verbose=0)
        if number in (100, 1000):
            threads, files = threading.active_count(), len(PROCESS.open_files())
            print(
                f"After {number} fits: {threads} threads, {files} files, {rss_mb():.0f} MB", end=""
            )
            ours = sum(
                type(o).__module__.startswith("keras_gpuwatch")
                for o in gc.get_objects()
                if isinstance(type(o).__module__, str)
            )
            print(f", {ours} objects of ours")


def disk_per_hour():
    for step_s in (0.001, 0.011, 0.1):
        before_mb, watch = size_mb("*tfevents*"), GPUWatch(verbose=0)
        with watch.training() as run:
            for _ in run.batches([batch(8)] * round(8 / step_s)):
                time.sleep(step_s)
        per_hour = (size_mb("*tfevents*") - before_mb) * 3600 / watch.report.time_s.total
        print(f"Disk at {1000 * step_s:g} ms per step: {per_hour:.0f} MB per hour")


if __name__ == "__main__":
    if BACKEND != "tensorflow":
        raise SystemExit("This benchmark runs on the TensorFlow backend.")
    print(STACK)
    with scratch_folder():
        million_steps()
        thousand_fits()
        disk_per_hour()
