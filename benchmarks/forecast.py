"""How near the forecast comes: `python benchmarks/forecast.py`, on TensorFlow.

Each fit has 12 epochs. The forecast is read in the first epoch and as the third begins, and is
compared with the time that the fit then took.
"""

import time

import numpy as np
import tensorflow as tf
from common import STACK, batch, keras, mlp, scratch_folder

from keras_gpuwatch import GPUWatch

EPOCHS, STEPS = 12, 30


class Waiting(keras.utils.Sequence):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        time.sleep(0.01)
        return batch()


def decoding():
    files = [tf.io.encode_jpeg(np.random.randint(0, 255, (240, 240, 3), "uint8"))] * 32 * STEPS

    def decode(file):
        image = tf.image.resize(tf.io.decode_jpeg(file, channels=1), (8, 8))
        return tf.reshape(image, (64,)) / 255, tf.ones(1)

    return tf.data.Dataset.from_tensor_slices(tf.stack(files)).map(decode)


def waits_for_its_loader():
    return mlp(64), {"x": Waiting(STEPS)}


def computes():
    x, y = batch(256 * STEPS)
    return mlp(700), {"x": x, "y": y, "batch_size": 256}


def validates_and_saves():
    model, arguments = computes()
    checkpoint = keras.callbacks.ModelCheckpoint("model.keras")
    return model, {**arguments, "validation_data": Waiting(10), "callbacks": [checkpoint]}


def fills_a_cache():
    return mlp(900), {"x": decoding().cache().batch(32), "shuffle": False}


def refills_a_shuffle():
    return mlp(64), {"x": decoding().shuffle(32 * STEPS).batch(32), "shuffle": False}


def errors(case):
    """Return the forecast's error in the first epoch and after the second, and the fit's time."""
    (model, arguments), watch, forecasts = case(), GPUWatch(verbose=0), []

    class Reading(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                forecasts.append(watch.report.forecast)

        def on_train_batch_end(self, batch, logs=None):
            if batch == STEPS - 2 and not forecasts:
                forecasts.append(watch.report.forecast)

    callbacks = [*arguments.pop("callbacks", []), Reading(), watch]
    model.fit(**arguments, epochs=EPOCHS, verbose=0, callbacks=callbacks)
    took_s = watch.report.time_s.total
    return [f"{seen.total_s / took_s - 1:+.0%}" if seen else "none" for seen in forecasts], took_s


if __name__ == "__main__":
    print(STACK)
    with scratch_folder():
        for case in (
            waits_for_its_loader,
            computes,
            validates_and_saves,
            fills_a_cache,
            refills_a_shuffle,
        ):
            (first, third), took_s = errors(case)
            print(f"{case.__name__}: {took_s:.1f} s; in epoch 1 {first}, after epoch 2 {third}")
