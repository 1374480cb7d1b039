"""Each kind of fix, pasted into a small real fit: the same samples, steps and fresh randomness."""

import itertools
import re
import time
from dataclasses import replace

import numpy as np
import pytest

from keras_gpuwatch import GPUWatch
from keras_gpuwatch.record.timing import FitSeconds
from tests.support.records import IDLE, changed, found
from tests.support.stack import BACKEND, KERAS2, keras

pytestmark = pytest.mark.fit
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="uses a DataLoader")
if BACKEND == "tensorflow":
    import tensorflow as tf
total = tf.reduce_sum if KERAS2 else keras.ops.sum

BATCH, STEPS, EPOCHS = 4, 16, 3
SAMPLES = BATCH * STEPS
FULL = replace(IDLE, cores=1, process_cores=1.0, loader_cores=1.0)
GIL_BOUND = replace(IDLE, cores=2, loader_gil_share=0.9, loader_cores=1.0)


class Seen(keras.metrics.Metric):
    """Each target is a sample's number and a random value. This sums what tells epochs apart."""

    NAMES = ("steps", "numbers", "squares", "order", "noise")

    def __init__(self):
        super().__init__()
        self.sums = [self.add_weight(name=n, shape=(), initializer="zeros") for n in self.NAMES]

    def update_state(self, y_true, y_pred, sample_weight=None):
        numbers, noise, steps = y_true[:, 0], y_true[:, 1], self.sums[0]
        parts = [total(numbers), total(numbers * numbers), total(numbers) * steps, total(noise), 1]
        for variable, part in zip([*self.sums[1:], steps], parts, strict=True):
            variable.assign_add(part)

    def result(self):
        return {name: variable * 1 for name, variable in zip(self.NAMES, self.sums, strict=True)}


def train(data, *callbacks, first=None, epochs=EPOCHS, compile_options=(), **options):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    model.compile("adam", "mse", metrics=[Seen()], **dict(compile_options))
    if first:
        first(model)
    return model.fit(data, epochs=epochs, callbacks=list(callbacks), verbose=0, **options).history


def advice(finding_id, data, load=IDLE, **options):
    """The fix for a real fit, on a host with that load. Also returns what the fit saw."""
    watch = GPUWatch(profile_steps=None)
    seen = train(data, watch, **options)
    report = changed(watch.report, inputs=replace(watch.report.inputs, load=load))
    return found(report, finding_id).fix, seen


def code_in(fix, beginning):
    return re.search(f"`({re.escape(beginning)}[^`]*)`", fix)[1]


def assert_same_training(before, after, fresh=("order",)):
    for name in ("steps", "numbers", "squares"):
        assert after[name] == before[name]
    for name in fresh:
        assert len(set(before[name])) == len(set(after[name])) == EPOCHS


def sample(number):
    return np.zeros(1, "float32"), np.float32([number, np.random.default_rng().random()])


class Loader(keras.utils.Sequence):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(0.02)
        samples = [sample(BATCH * index + n) for n in range(BATCH)]
        return tuple(map(np.stack, zip(*samples, strict=True)))


@pytest.mark.parametrize(
    ("cause", "load"), [("serial_loader", IDLE), ("gil_bound_loader", GIL_BOUND)]
)
def test_workers_for_a_python_loader(cause, load):
    fix, before = advice(cause, Loader(), load)
    arguments = eval(f"dict({re.search(r'workers=[^`)]*', fix)[0]})")
    data = Loader() if KERAS2 else Loader(**arguments)
    first = (lambda model: model.test_on_batch(*data[0])) if "test_on_batch" in fix else None
    after = train(data, first=first, **(arguments if KERAS2 else {}))
    assert_same_training(before, after, ("order", "noise"))


def numbers():
    tf.random.set_seed(None)  # under a global seed, a `map` draws the same in every epoch
    return tf.data.Dataset.range(SAMPLES)


def decode(number):
    napped = tf.numpy_function(lambda n: time.sleep(0.005) or np.float32(n), [number], tf.float32)
    return tf.zeros([1]), tf.stack([tf.reshape(napped, []), 0.0])


def augmented(number):
    x, y = decode(number)
    return x, y + tf.stack([0.0, tf.random.uniform([])])


@on_tensorflow
def test_parallel_calls():
    def data(**options):
        return numbers().shuffle(SAMPLES).map(augmented, **options).batch(BATCH).prefetch(1)

    fix, before = advice("slow_stage", data())
    after = train(eval(f"data({code_in(fix, 'num_parallel_calls')})"))
    assert_same_training(before, after, ("order", "noise"))


@on_tensorflow
def test_a_cache_after_a_shuffle():
    decoded = numbers().shuffle(SAMPLES).map(decode)
    fix, before = advice("slow_stage", decoded.batch(BATCH).prefetch(1), FULL)
    assert_same_training(before, train(eval(f"decoded{code_in(fix, '.cache')}").batch(BATCH)))


@on_tensorflow
def test_no_cache_after_what_is_random():
    fix, _ = advice("slow_stage", numbers().map(augmented).batch(BATCH).prefetch(1), FULL)
    assert ".cache()" not in fix
    assert ".save(" not in fix
    assert re.search("cannot be kept|It was not seen whether", fix)


@on_tensorflow
def test_a_shuffle_moved_before_the_costly_stage():
    fix, before = advice("shuffle_refill", numbers().map(augmented).shuffle(SAMPLES).batch(BATCH))
    assert fix.startswith("Move `shuffle` before `map(augmented)`")
    after = train(numbers().shuffle(SAMPLES).map(augmented).batch(BATCH))
    assert_same_training(before, after, ("order", "noise"))


@on_tensorflow
def test_a_skip_moved_before_the_costly_stage():
    fix, before = advice("discarded_work", numbers().map(decode).batch(BATCH).skip(10))
    after = train(eval(f"numbers(){code_in(fix, '.skip')}").map(decode).batch(BATCH))
    assert_same_training(before, after, ())
    assert after["order"] == before["order"]


@on_tensorflow
def test_steps_per_execution_with_steps_per_epoch():
    targets = np.float32([[number, 0] for number in range(SAMPLES)])
    data = tf.data.Dataset.from_tensor_slices((targets[:, 1:], targets)).batch(BATCH).repeat()
    watch = GPUWatch(profile_steps=None)
    before = train(data, watch, steps_per_epoch=50)
    quick = FitSeconds(total=0.01, compute=0.01)  # whatever this machine's speed
    fix = found(changed(watch.report, time_s=quick), "small_steps").fix
    line = code_in(fix, "steps_per_execution")
    after = train(data, steps_per_epoch=50, compile_options=eval(f"dict({line})"))
    assert_same_training(before, after, ())


@on_tensorflow
def test_several_passes_in_an_epoch():
    data = numbers().shuffle(SAMPLES).batch(SAMPLES)
    data = data.map(lambda n: (tf.zeros([SAMPLES, 1]), tf.cast(tf.stack([n, n], 1), "float32")))
    fix, before = advice("short_epochs", data, epochs=100)
    repeated = eval(code_in(fix, "data.repeat"), {"data": data})
    after = train(repeated, **eval(f"dict({code_in(fix, 'epochs=')})"))
    assert (sum(after["steps"]), sum(after["numbers"])) == (100, sum(before["numbers"]))


@on_torch
@pytest.mark.parametrize("is_stream", [False, True])
def test_workers_for_a_dataloader(is_stream):
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return SAMPLES

        def __getitem__(self, number):
            return time.sleep(0.005) or sample(number)

    class Stream(torch.utils.data.IterableDataset):
        split = "items"

        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            names = {"items": range(SAMPLES), "info": info, "itertools": itertools}
            return map(Rows().__getitem__, eval(self.split, names))

    def data(**options):
        rows = Stream() if is_stream else Rows()
        return torch.utils.data.DataLoader(rows, BATCH, shuffle=not is_stream, **options)

    fix, before = advice("serial_loader", data(), replace(IDLE, cores=2, loader_cores=0.9))
    if is_stream:
        Stream.split = code_in(fix, "itertools.islice")
    after = train(eval(f"data({code_in(fix, 'num_workers=')})"))
    assert_same_training(before, after, ("noise",) if is_stream else ("order", "noise"))
