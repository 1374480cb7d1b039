"""Small seeded programs. As a script, it runs them all and prints what each one did.

With the argument "callback", each call gets a `GPUWatch`. The last program ends the process.
"""

import contextlib
import hashlib
import logging
import random
import signal
import sys

import numpy as np

from tests.support.fits import at_step, someone_elses_profiler
from tests.support.stack import BACKEND, BATCH, KERAS2, Batches, arrays, keras

PROGRAMS = {}
WARNINGS = []


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def ours():
    if sys.argv[1:] != ["callback"]:
        return []
    from keras_gpuwatch import GPUWatch

    return [GPUWatch(profile_steps="3-4")]


def build(**options):
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse", metrics=["mae"], **options)
    return model


def fit(model, *data, callbacks=(), **options):
    history = model.fit(*data, callbacks=[*callbacks, *ours()], verbose=0, **options).history
    print(history, hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest())


class Random(Batches):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng(index).random(), y


@program
def arrays_with_validation():
    fit(build(), *arrays(10.5), batch_size=BATCH, epochs=2, validation_split=0.2)


@program
def steps_per_execution():
    fit(build(steps_per_execution=4), *arrays(10), batch_size=BATCH, epochs=2)


@program
def a_slow_loader_that_sets_off_a_capture():
    fit(build(), Random(15, 0.02), epochs=2, shuffle=False)


@program
def a_generator_is_read_no_further():
    batches = (Batches(40)[index] for index in range(40))
    fit(build(), batches, steps_per_epoch=5, epochs=2)


@program
def a_random_pipeline():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        data = tf.data.Dataset.from_tensor_slices(arrays(12)).shuffle(50).batch(BATCH)
        data = data.map(lambda x, y: (x + tf.random.normal([]), y))
        fit(build(), data, epochs=2, validation_data=data.take(3))


@program
def a_layer_of_ones_own_that_is_looked_into():
    class Own(keras.layers.Layer):
        def call(self, x):
            return x * 2

    layers = [keras.layers.Dense(900), Own(), keras.layers.Dense(900), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse")
    fit(model, *arrays(200), batch_size=BATCH)


@program
def evaluate_and_predict_between_fits():
    model = build()
    for _ in range(2):
        fit(model, *arrays(4), batch_size=BATCH)
        print(model.evaluate(Batches(6), callbacks=ours(), verbose=0))
        print(model.predict(arrays(6)[0], BATCH, callbacks=ours(), verbose=0).tolist())


@program
def a_loop_of_short_calls():
    model, (x, y) = build(), arrays(1)
    for _ in range(12):
        print(model.predict(x, verbose=0).sum(), model.fit(x, y, verbose=0).history)


@program
def callbacks_that_steer_and_see_their_own_objects():
    class Looks(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.on_epoch_end = lambda epoch, logs=None: print("set late", sorted(logs))
            print(self.model is model, type(model.train_function).__name__)

    model = build()
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=2, mode="min")
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
    fit(model, *arrays(5), batch_size=BATCH, epochs=9, callbacks=[Looks(), stopping, schedule])


@program
def a_callback_that_raises_and_a_fit_after_it():
    model = build()
    with contextlib.suppress(ZeroDivisionError):
        fit(model, *arrays(9), batch_size=BATCH, callbacks=[at_step(4, lambda: 1 / 0)])
    fit(build(), *arrays(4), batch_size=BATCH)


@program
def a_time_limit():
    def expire(number, frame):
        raise TimeoutError("planted")

    signal.signal(signal.SIGALRM, expire)
    # Not from a timer: at some moments Keras drops the exception, and at others TensorFlow crashes.
    alarm = at_step(5, lambda: signal.raise_signal(signal.SIGALRM))
    fit(build(), *arrays(9), batch_size=BATCH, callbacks=[alarm])


@program
def ones_own_profiler():
    with contextlib.ExitStack() as stack:
        start = at_step(9, lambda: stack.enter_context(someone_elses_profiler()))
        fit(build(), Batches(14, 0.02), shuffle=False, callbacks=[start])


@program
def a_train_function_of_ones_own():
    if BACKEND == "tensorflow":
        model = build()

        def train(iterator):
            print(type(iterator).__name__)
            return model.train_step(next(iterator))

        model.train_function = train
        fit(model, *arrays(4), batch_size=BATCH)


@program
def wrong_data():
    fit(build(), np.zeros((16, 5), "float32"), np.zeros((16, 1), "float32"))


@program
def a_loader_with_workers():
    if BACKEND == "torch":
        import torch

        fit(build(), torch.utils.data.DataLoader(Batches(6), batch_size=None, num_workers=1))
    fit(build(), Batches(6, **{} if KERAS2 else {"workers": 2}), shuffle=False)


@program
def no_private_name_has_moved_in_any_of_these():
    print([message for message in WARNINGS if "newer keras-gpuwatch" in message])


@program
def an_exit_in_mid_fit():
    fit(build(), *arrays(9), batch_size=BATCH, callbacks=[at_step(4, lambda: sys.exit(3))])


if __name__ == "__main__":
    logger = logging.getLogger("keras_gpuwatch")
    logger.addFilter(lambda record: WARNINGS.append(record.getMessage()) or True)
    for name, run in PROGRAMS.items():
        print("##", name)
        keras.utils.set_random_seed(1)
        try:
            run()
        except Exception as error:  # noqa: BLE001
            print("raised", type(error).__name__)
        print(random.random(), np.random.random())
