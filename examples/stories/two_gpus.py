"""'My laptop has an integrated GPU and an NVIDIA one. Which is training, and how do I choose?'

`doctor` explains the names and how to pick a card. `DevicePlacement` confirms it in a real fit.
"""

import keras
import numpy as np

from keras_gpuwatch import DevicePlacement
from keras_gpuwatch.commands.cli import main

main(["doctor"])

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x, y = np.random.rand(320, 8), np.random.rand(320, 1)
model.fit(x, y, verbose=0, callbacks=[DevicePlacement("logs/two_gpus")])
