"""'My small CNN keeps the GPU under 20%, though a matrix product reaches 90%. What is wrong?'

A hand-written TensorFlow loop over JPEG files. The report names the stage that decodes them,
and `try` measures the fix.
"""

import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from keras_gpuwatch import GPUWatch
from keras_gpuwatch.commands.cli import main

layers = [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.GlobalAveragePooling2D()]
model = keras.Sequential([keras.Input((32, 32, 3)), *layers, keras.layers.Dense(1)], name="cnn")
optimizer = keras.optimizers.Adam()


def load_image(path):
    image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
    return tf.image.resize(image, (32, 32)) / 255, tf.random.uniform([1])


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(images, training=True) - labels) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


with tempfile.TemporaryDirectory() as folder:
    for index in range(64):
        pixels = tf.cast(tf.random.uniform((256, 256, 3), maxval=255), tf.uint8)
        Path(folder, f"{index}.jpg").write_bytes(tf.io.encode_jpeg(pixels).numpy())
    dataset = tf.data.Dataset.list_files(f"{folder}/*.jpg").repeat(40).map(load_image).batch(128)

    with GPUWatch("logs/starved_cnn").training(model) as run:
        for _ in range(2):
            for images, labels in run.batches(dataset):
                train_step(images, labels)

if "--tried" not in sys.argv:  # as `keras-gpuwatch try -- python starved_cnn.py` does
    options = ["--only", "parallel_map", "--seconds", "25"]
    main(["try", *options, "--", sys.executable, __file__, "--tried"])
