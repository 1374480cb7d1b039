"""A script that knows nothing of keras-gpuwatch: `KERAS_GPUWATCH=1 python examples/flag.py`."""

import keras
import numpy as np

model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(2048), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(np.random.rand(20_000, 512), np.random.rand(20_000, 1), batch_size=512, epochs=3)
