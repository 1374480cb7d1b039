"""Runs small real fits under a watch."""

import contextlib

from keras_gpuwatch import GPUWatch
from tests.support.stack import BACKEND, Batches, keras, small_model


def watched(data, model=None, callbacks=(), watch=None, **fit_options):
    watch = watch or GPUWatch(profile_steps=None)
    (model or small_model()).fit(data, callbacks=[*callbacks, watch], verbose=0, **fit_options)
    return watch.report


def forever(delay_s=0.0):
    batches = Batches(1, delay_s)
    while True:
        yield batches[0]


def at_step(step, action):
    return keras.callbacks.LambdaCallback(
        on_batch_begin=lambda batch, logs: action() if batch == step - 1 else None
    )


@contextlib.contextmanager
def someone_elses_profiler():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        profiler = tf.profiler.experimental.Profile("theirs")
    elif BACKEND == "jax":
        import jax

        profiler = jax.profiler.trace("theirs")
    else:
        import torch

        profiler = torch.profiler.profile()
    with profiler:
        yield
