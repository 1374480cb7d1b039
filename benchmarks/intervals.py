"""How often `verify`'s interval misses 1.0 for an edit that changes nothing, and how wide it is:
`python benchmarks/intervals.py [EDITS [SECONDS]]`
"""

import itertools
import math
import os
import statistics
import time

from scripts import NAMES, ask, edited, folder_with

TOP = """\
import time
import keras
import numpy as np
x = np.random.default_rng(0).normal(size=(4096, 16)).astype("float32")
y = x[:, :1] * x[:, 1:2]
layers = [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((16,)), *layers])
model.compile("adam", "mse")
"""
LOADER = """\
class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 2000
    def __getitem__(self, index):
        rows = np.random.default_rng(index).integers(0, 4096, (40, 512))
        return x[rows].mean(1), y[rows].mean(1)
"""
# The short ones are mostly start-up, and the long ones are mostly extrapolated.
JOBS = {
    "one epoch": "model.fit(x, y, epochs=1, verbose=0)\n",
    "two short fits": "model.fit(x, y, epochs=3, verbose=0)\nmodel.fit(x, y, 64, 5, verbose=0)\n",
    "many short epochs": "model.fit(x, y, epochs=2000, validation_split=0.2, verbose=0)\n",
    "long epochs": LOADER + "model.fit(Rows(), epochs=100, verbose=0)\n",
}
EDITS = [
    ("import time", "# Trains a small model.\nimport time"),
    ("model.compile", "\n\nmodel.compile"),
    ('"adam"', "'adam'"),
    ('"mse")', '"mse")  # a regression'),
    ("Dense(1)", "Dense(units=1)"),
]


def main():
    count, seconds = map(int, [*NAMES, *("40", "120")[len(NAMES) :]])
    print(f"{os.environ.get('KERAS_BACKEND', 'tensorflow')}, --seconds {seconds}")
    misses, widths = 0, []
    cases = itertools.cycle(itertools.product(EDITS, JOBS))
    for edit, job in itertools.islice(cases, count):
        script, began = TOP + JOBS[job], time.perf_counter()
        with folder_with(old=script, train=edited(script, *edit)) as folder:
            result = ask(folder, "verify", "--before=old.py", f"--seconds={seconds}")
        low, high = result["low"], result["high"]
        misses += not low <= 1 <= high
        widths.append(math.sqrt(high / low) - 1)
        figures = f"{result['speedup']:.2f}x ({low:.2f} to {high:.2f})"
        took_s = time.perf_counter() - began
        print(f"{job:<20}{result['before_s']:>6.0f} s  {figures}  in {took_s:.0f} s", flush=True)
    print(f"{misses} of {count} miss 1.0. The median width is ±{statistics.median(widths):.1%}.")


if __name__ == "__main__":
    main()
