"""'My MNIST CNN is no faster inside tf.device("/gpu:0"). Is the work too small?'

Keras uses the GPU without being asked, so both runs were on it. `on_cpu` times the same steps on
the CPU, and `batch_size` says whether larger steps would make better use of the card.
"""

import keras
import numpy as np

from keras_gpuwatch import try_changes

images, labels = np.random.rand(5000, 28, 28, 1), np.random.randint(10, size=5000)

layers = [keras.layers.Conv2D(32, 5, activation="relu"), keras.layers.Flatten()]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Dense(10)], name="cnn")
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

print(try_changes(model, images, labels, batch_size=50, only=["on_cpu", "batch_size"], seconds=20))
