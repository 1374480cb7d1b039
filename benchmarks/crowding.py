"""What do workers cost a model on the same cores? `python benchmarks/crowding.py [--rounds=N]`.

The source of the `CROWDING` thresholds. Within one fit, runs of batches that take CPU time to make
alternate with runs that take none. The workers keep up with both. On torch, half the threads then
take turns with all of them.
"""

import hashlib
import itertools
import os
import statistics
import time

import numpy as np
from cold_steps import models
from common import BACKEND, STACK, keras, option, step_ms, torch_threads, trimmed_interval

ROUNDS = option("rounds", 20)
RUN, WORKERS = 40, 4
AHEAD = WORKERS + 4  # the last steps of a run, during which the next run's batches are made
BLOCK = bytes(2**21)


class Alternating(keras.utils.PyDataset):
    def __init__(self, shape):
        super().__init__(workers=WORKERS, max_queue_size=WORKERS)
        self.batch = np.ones(shape, "float32"), np.ones((shape[0], 1), "float32")
        self.cpu_ms = []

    def __len__(self):
        return 2 * RUN * ROUNDS

    def __getitem__(self, index):
        if index // RUN % 2:
            began = time.thread_time()
            hashlib.md5(BLOCK, usedforsecurity=False)
            self.cpu_ms.append(1000 * (time.thread_time() - began))
        return self.batch


class Marks(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.wall_s, self.cpu_s = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.wall_s.append(time.perf_counter())
        self.cpu_s.append(time.process_time())


def per_step_ms(marks_s):
    """Return the means of the runs without work, and of those with it."""
    first, last = 2, RUN - AHEAD
    starts = range(0, len(marks_s), RUN)
    means = [1000 * (marks_s[at + last] - marks_s[at + first]) / (last - first) for at in starts]
    return means[::2], means[1::2]


def with_half_the_threads(model, data):
    """Return how many times longer a step takes."""
    with torch_threads(max(os.cpu_count() // 2, 1)):
        half_ms = step_ms(model, (each for each in itertools.repeat(data)), RUN)
    return half_ms / step_ms(model, (each for each in itertools.repeat(data)), RUN)


def main():
    print(STACK)
    for name, shape, model in models():
        loader, marks = Alternating(shape), Marks()
        model.fit(loader, callbacks=[marks], verbose=0, shuffle=False)
        alone_ms, crowded_ms = per_step_ms(marks.wall_s)
        usual_ms, cpu_ms = statistics.median(alone_ms), statistics.median(loader.cpu_ms)
        cores = statistics.median(per_step_ms(marks.cpu_s)[0]) / usual_ms
        added = [(a - b) / cpu_ms for a, b in zip(crowded_ms, alone_ms, strict=True)]
        print(
            f"{name}, {usual_ms:.1f} ms a step on {cores:.1f} cores, {cpu_ms:.1f} ms a batch: "
            "each ms adds {:.2f} ± {:.2f} ms".format(*trimmed_interval(added)),
            flush=True,
        )
        if BACKEND == "torch":
            ratios = [with_half_the_threads(model, loader.batch) for _ in range(ROUNDS)]
            print("  half the threads: {:.2f} ± {:.2f} times".format(*trimmed_interval(ratios)))


if __name__ == "__main__":
    main()
