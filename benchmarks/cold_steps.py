"""How much longer does a step take after a pause? `python benchmarks/cold_steps.py [--seconds=N]`.

The source of the `COLD_` thresholds. Within one fit, runs of steps with each kind of pause take
turns in random order, and each is compared with the run that had none.
"""

import functools
import hashlib
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import STACK, interval, keras, option

RUN, SETTLING = 6, 2  # steps with one kind of pause, and how many of them are left out
BLOCK = bytes(2**16)


def work(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        hashlib.md5(BLOCK, usedforsecurity=False)


def work_elsewhere(seconds, pool=ThreadPoolExecutor(1)):  # noqa: B008
    pool.submit(work, seconds).result()


PAUSES = {"none": lambda: None}
PAUSES |= {f"sleep {ms} ms": functools.partial(time.sleep, ms / 1000) for ms in (3, 10, 40, 120)}
PAUSES["work 40 ms"] = functools.partial(work, 0.04)
PAUSES["wait 40 ms for a thread"] = functools.partial(work_elsewhere, 0.04)


class Pauser(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.deadline = time.perf_counter() + option("seconds", 40)
        self.rounds, self.plan = [], []

    def on_train_batch_begin(self, batch, logs=None):
        if not self.plan:
            self.plan = [name for name in random.sample([*PAUSES], len(PAUSES)) for _ in range(RUN)]
            self.rounds.append({name: [] for name in PAUSES})
        PAUSES[self.plan[-1]]()
        self.began = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        float(logs["loss"])
        now = time.perf_counter()
        self.rounds[-1][self.plan.pop()].append(1000 * (now - self.began))
        self.model.stop_training = not self.plan and now > self.deadline

    def means_ms(self, name):
        return [statistics.fmean(times[name][SETTLING:]) for times in self.rounds[1:]]


def designs():
    layers = keras.layers
    yield "dense", (128, 32), [layers.Dense(300, activation="relu") for _ in range(3)]
    yield "recurrent", (48, 24, 16), [layers.GRU(96)]
    convolutions = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPool2D()]
    convolutions += [layers.Conv2D(32, 3, activation="relu"), layers.GlobalAveragePooling2D()]
    yield "convolutional", (48, 32, 32, 3), convolutions


def models():
    """Yield a name, a batch's shape and a compiled model."""
    for name, shape, layers in designs():
        model = keras.Sequential([keras.Input(shape[1:]), *layers, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(1e-5), "mse")
        yield name, shape, model


def main():
    print(STACK)
    for name, shape, model in models():
        data = np.random.default_rng(0).random(shape, "float32"), np.ones((shape[0], 1), "float32")
        pauser, batches = Pauser(), (each for each in itertools.repeat(data))
        model.fit(batches, steps_per_epoch=10**6, callbacks=[pauser], verbose=0, shuffle=False)
        warm_ms = pauser.means_ms("none")
        print(f"{name}, {statistics.fmean(warm_ms):.1f} ms a step")
        for pause in [*PAUSES][1:]:
            extra_ms = [a - b for a, b in zip(pauser.means_ms(pause), warm_ms, strict=True)]
            print("  {:<26}{:+.1f} ± {:.1f} ms".format(pause, *interval(extra_ms)), flush=True)


if __name__ == "__main__":
    main()
