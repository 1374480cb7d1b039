"""Watch a fit with one callback: `python examples/callback.py`."""

import time

import keras
import numpy as np

from keras_gpuwatch import GPUWatch


class SlowBatches(keras.utils.PyDataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(0.03)  # stands in for reading from a database
        return np.random.rand(256, 512), np.random.rand(256, 1)


model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(256), keras.layers.Dense(1)])
model.compile("adam", "mse")

watch = GPUWatch(log_dir="logs/callback")
model.fit(SlowBatches(), epochs=2, callbacks=[watch])  # the fix: SlowBatches(workers=5)
print("From code:", watch.report.verdict, [finding.id for finding in watch.report.findings])
