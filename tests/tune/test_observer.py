"""What is observed of a real fit's weights and callbacks."""

import sys
import time
import tracemalloc

import pytest

from keras_gpuwatch.backends import sites
from keras_gpuwatch.record.changes import StepsPerExecution, Workers
from keras_gpuwatch.tune.judge.judge import judge
from keras_gpuwatch.tune.live.job import Job, Surroundings, fit_runner
from keras_gpuwatch.tune.live.weights import StartingWeights
from keras_gpuwatch.tune.observe.observer import Observer, Reference
from keras_gpuwatch.tune.observe.rehearsal import rehearse
from keras_gpuwatch.tune.observe.starting_point import weights_of
from tests.support import observed
from tests.support.stack import keras, np, small_model

pytestmark = pytest.mark.fit


def test_frozen_weights_are_described_and_put_back_without_being_held():
    frozen = keras.layers.Dense(2000, trainable=False)
    model = keras.Sequential([keras.Input((2000,)), frozen, keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    frozen.set_weights([weight[::-1] for weight in frozen.get_weights()])
    loaded = frozen.get_weights()[0]
    tracemalloc.start()
    weights = StartingWeights(model)
    exported = weights.export()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < loaded.nbytes / 10
    assert sum(value.nbytes for group in exported.values() for value in group) < loaded.nbytes / 10
    assert not weights_of(model, weights)[0].is_drawn
    frozen.kernel.assign(np.zeros_like(loaded))
    assert weights.have_changed()
    weights.restore(frozen=True)
    assert np.array_equal(frozen.get_weights()[0], loaded)


ON_ARRAYS = """\
from tests.support.stack import np, small_model
x = np.random.normal(size=(320, 4)).astype("float32")
small_model().fit(x, x[:, :1], epochs=2)
"""


def test_whether_arrays_are_shuffled_is_seen_even_if_their_order_stays(tmp_path):
    versions = {
        "original": ON_ARRAYS,
        "edited": ON_ARRAYS.replace("epochs", "shuffle=False, epochs"),
    }
    try:
        seen = observed.observe_all(versions, tmp_path, seconds=60)
    finally:  # later tests must not find a global seed
        keras.backend.clear_session()
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(None)
    assert judge(seen["original"].observation, seen["edited"].observation).training == "different"


class Rows(keras.utils.Sequence):
    level = 0.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        rows = np.full((4, 4), index + self.level, "float32")
        return rows, rows[:, :1]


class Harder(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.rows.level = float(epoch > 20)


class Decay(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == 10**9:
            self.model.optimizer.learning_rate = 1e-5


class KeepFirst(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.first = self.model.get_weights()

    def on_train_end(self, logs=None):
        self.model.set_weights(self.first)


class StopIfGood(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        vars(self.model).update(stop_training=logs["loss"] < 1e-9)


class ResetIfGood(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        return logs["loss"] < 1e-9 and self.model.compile()


class Count(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1


def job_with(callback, tmp_path):
    model, frame = small_model(), sys._getframe()
    rows = callback.rows = Rows()
    origin = Surroundings(sites.source_of(frame), sites.sites_of(frame, model, {}))
    arguments = {"x": rows, "epochs": 30, "callbacks": [callback], "verbose": 0}
    runner = fit_runner(model, type(model).fit, lambda: None)
    return Job(model, arguments, origin, str(tmp_path), runner, lambda callback: True)


@pytest.mark.parametrize(
    ("kind", "changes", "may_change"),
    [
        (Harder, {"training"}, None),
        (KeepFirst, {"model"}, None),
        (Decay, set(), "model"),
        (StopIfGood, set(), "model"),
        (ResetIfGood, set(), "model"),
    ],
)
def test_a_rehearsal_finds_what_a_callback_acts_on_and_undoes_it(
    kind, changes, may_change, tmp_path
):
    job = job_with(kind(), tmp_path)
    conduct = rehearse(job, job.users.callbacks[0])
    assert conduct.changes == changes
    assert may_change is None or may_change in conduct.may_change
    assert (job.users.data("training").level, job.weights.have_changed()) == (0.0, False)


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        (Harder, Workers("training", 2, builds_first=True), "`Harder` changes what the training"),
        (Decay, StepsPerExecution(4), "batch hooks of `Decay` now run at another pace"),
        (Count, StepsPerExecution(4), "same losses"),
    ],
)
def test_a_change_is_judged_with_what_the_callbacks_do_later(kind, change, words, tmp_path):
    observer = Observer(job_with(kind(), tmp_path), Reference(), 5)
    assert words in observer.judge([change], time.monotonic() + 100).why
