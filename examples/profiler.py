"""Capture chosen steps for TensorBoard's Profile tab: `python examples/profiler.py`."""

import keras
import numpy as np

from keras_gpuwatch import ProfilerTrigger

model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(2048), keras.layers.Dense(1)])
model.compile("adam", "mse")

trigger = ProfilerTrigger("logs/profiler", profile_steps="10-14, 50-54")  # counted across epochs
x, y = np.random.rand(10_000, 512), np.random.rand(10_000, 1)
model.fit(x, y, batch_size=256, epochs=2, callbacks=[trigger])

for capture in trigger.report.captures:
    print(f"Steps {capture.first_step} to {capture.last_step}: {capture.path}")
print("See them with: tensorboard --logdir logs/profiler")
