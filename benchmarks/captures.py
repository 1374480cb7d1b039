"""The time and memory that reading a capture takes: `python benchmarks/captures.py`.

A small transformer is captured for the usual 5 steps and for 50. Each is read in a new process.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from common import STACK, keras, scratch_folder

from keras_gpuwatch import GPUWatch

READ = """
import sys, time
from pathlib import Path
from keras_gpuwatch.store.capture import Reading

def peak_mib():  # `ru_maxrss` would start at the parent's
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

began, before_mib = time.perf_counter(), peak_mib()
reading = Reading(Path(sys.argv[1]))
print(f"{time.perf_counter() - began:.2f} s, {peak_mib() - before_mib:.0f} MiB", end=", ")
print(f"{reading.steps} steps of {reading.step_ms:.0f} ms")
"""


def transformer():
    x = inputs = keras.Input((32, 64))
    for _ in range(4):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 16)(x, x))
        x = x + keras.layers.Dense(64)(keras.layers.Dense(256, activation="gelu")(x))
    model = keras.Model(inputs, x)
    model.compile("adam", "mse")
    return model


if __name__ == "__main__":
    print(STACK)
    with scratch_folder():
        watch, x = GPUWatch(profile_steps="5-9, 15-64", verbose=0), np.ones((70 * 16, 32, 64))
        transformer().fit(x, x, batch_size=16, callbacks=[watch], verbose=0)
        for capture in watch.report.captures:
            file = max(Path(capture.path).iterdir(), key=lambda file: file.stat().st_size)
            print(f"A file of {file.stat().st_size / 2**20:.1f} MiB: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", READ, file], check=True)
