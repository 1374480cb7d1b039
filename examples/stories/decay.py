"""'Utilization sinks over the epochs. Is it memory, and is utilization the thing to watch?'

Watch samples per second. This loader keeps every batch and takes longer the more it holds, so
input wait and host memory grow together, and the `slowdown` finding says so.
"""

import time

import keras
import numpy as np

from keras_gpuwatch import GPUWatch


class Hoarder(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.seen.append(np.random.rand(512, 256))
        time.sleep(0.0003 * len(self.seen))  # stands in for a search through all of them
        return self.seen[-1], np.random.rand(512, 1)


model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(64), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(Hoarder(), epochs=4, verbose=0, callbacks=[GPUWatch("logs/decay")])
