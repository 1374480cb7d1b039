"""'My MNIST CNN is no faster inside tf.device("/gpu:0"). Is the work too small?'

TensorFlow uses the GPU without being asked, so both runs were on it. The real comparison is
against a run forced onto the CPU. The device line of each fit settles it, even on an old card
for which NVML gives no utilization.
"""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from keras_gpuwatch import GPUWatch
from keras_gpuwatch.commands.cli import main

images, labels = np.random.rand(5000, 28, 28, 1), np.random.randint(10, size=5000)

for name, scope in [("forced_cpu", tf.device("/CPU:0")), ("default", contextlib.nullcontext())]:
    with scope:
        layers = [keras.layers.Conv2D(32, 5, activation="relu"), keras.layers.Flatten()]
        model = keras.Sequential(
            [keras.Input((28, 28, 1)), *layers, keras.layers.Dense(10)], name=name
        )
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(images, labels, batch_size=50, verbose=0, callbacks=[GPUWatch(f"logs/{name}")])

main(["compare", "logs/forced_cpu", "logs/default"])
