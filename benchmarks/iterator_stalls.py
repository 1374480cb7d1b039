"""What do TensorFlow's stalls cost? `python benchmarks/iterator_stalls.py [--seconds=N]`.

The source of `STALL_SHARE`. In unwatched fits with epochs of random length, each epoch ends either
at once or with a pause as long as itself, and the gap until the next epoch's first step is timed.
"""

import random
import time

import numpy as np
from cold_steps import models
from common import FEATURES, STACK, interval, keras, option
from steady_device import steady_model

LEAST_STALL_S = 0.05
SHORTEST_EPOCH_S = 0.3  # and up to four times that


class Turnovers(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.shares = {"no pause": [], "a pause": []}
        self.step_s = 0.015

    def on_train_begin(self, logs=None):
        self.ended = None

    def on_train_batch_begin(self, batch, logs=None):
        if batch:
            return
        self.began = time.perf_counter()
        if self.ended:
            gap_s = self.began - self.ended
            self.shares[self.kind].append(gap_s / self.epoch_s * (gap_s >= LEAST_STALL_S))

    def on_epoch_end(self, epoch, logs=None):
        if epoch:  # the first may compile
            self.epoch_s = time.perf_counter() - self.began
            self.kind = random.choice([*self.shares])
            self.step_s = self.epoch_s / self.params["steps"]
            time.sleep(self.epoch_s * (self.kind == "a pause"))
            self.ended = time.perf_counter()


def main():
    print(STACK)
    for name, (rows, *shape), model in [
        *models(),
        ("idle cores", (32, FEATURES), steady_model(15)),
    ]:
        turnovers, deadline = Turnovers(), time.perf_counter() + option("seconds", 60)
        while time.perf_counter() < deadline:
            samples = rows * round(SHORTEST_EPOCH_S * 4 ** random.random() / turnovers.step_s)
            x, y = np.ones((samples, *shape), "float32"), np.ones((samples, 1), "float32")
            model.fit(x, y, batch_size=rows, epochs=8, callbacks=[turnovers], verbose=0)
        for kind, shares in turnovers.shares.items():
            stalled = f"{sum(map(bool, shares))} of {len(shares)} stalled"
            cost = "{:.0%} ± {:.0%}".format(*interval(shares))
            print(f"{name:<15}{kind:<10}{stalled}, for {cost} of an epoch", flush=True)


if __name__ == "__main__":
    main()
