"""`try_changes` on real models, with planted delays."""

import random
import time

import numpy as np
import pytest

from keras_gpuwatch import load_report, try_changes
from tests.support.stack import BACKEND, BATCH, Batches, arrays, keras, small_model

pytestmark = pytest.mark.fit
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")


@pytest.fixture(autouse=True)
def few_short_pairs(monkeypatch):
    monkeypatch.setattr("keras_gpuwatch.trials.pairs._MOST_PAIRS", 4)
    monkeypatch.setattr("keras_gpuwatch.trials.session._WINDOW_S", (0.05, 0.05))
    monkeypatch.setattr("keras_gpuwatch.trials.window._DIAGNOSIS_S", 0.5)


def by_id(results):
    return {trial["id"]: trial for trial in results.to_dict()["trials"]}


def test_the_diagnosis_chooses_the_trials_and_the_results_are_stored():
    results = try_changes(small_model(), Batches(200, 0.04))
    trials, best = by_id(results), results.to_dict()["best"]
    assert list(trials) == ["ready_batches", "loader_workers"]
    assert all(t["outcome"] == "faster" and t["low"] <= t["speedup"] for t in trials.values())
    assert best["change"] == trials["loader_workers"]["change"]
    assert "workers=" in best["change"]
    assert "loader_workers       faster" in repr(results)
    stored = load_report("logs")
    assert {finding.speedup_basis for finding in stored.findings[:2]} == {"measured"}
    assert stored.layer_times
    assert "measured" in stored._repr_html_()


@on_tensorflow
def test_a_pipelines_changes():
    import tensorflow as tf

    def load(x, y):
        nap = tf.numpy_function(lambda: time.sleep(0.04) or np.float32(0), [], tf.float32)
        return x, y + tf.reshape(nap, [])

    data = tf.data.Dataset.from_tensor_slices(arrays(200)).shuffle(99).batch(BATCH).map(load)
    results = try_changes(small_model(), data.prefetch(1), only="parallel_map,cache,prefetch")
    parallel, cache, prefetch = by_id(results).values()
    assert [t["outcome"] for t in (parallel, cache, prefetch)] == ["faster", "faster", "skipped"]
    assert "`map(load)`" in parallel["change"]
    assert "test_try_changes.py:" in parallel["change"]
    assert ".cache().shuffle(1600)" in cache["change"]
    assert "epochs after the first" in cache["note"]
    assert "MiB" in cache["note"]


def test_after_every_trial_of_the_model_a_seeded_fit_is_bit_identical():
    only = ["steps_per_execution", "mixed_precision", "batch_size", "on_cpu"]
    only += ["jit_compile"] if BACKEND != "torch" else []  # which needs a C++ compiler
    trials = {}

    def trained(tries):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse", metrics=["mae"])
        x, y = arrays(64)
        model.fit(x, y, BATCH, verbose=0)
        if tries:
            trials.update(by_id(try_changes(model, x, y, only=only, batch_size=BATCH)))
        history = model.fit(x, y, BATCH, verbose=0).history
        weights = [weight.tobytes() for weight in model.get_weights()]
        return weights, history, layers[0].compute_dtype, random.random(), np.random.random()

    assert trained(tries=True) == trained(tries=False)
    assert not [trial for trial in trials.values() if trial["outcome"] == "failed"]
    assert trials["on_cpu"]["outcome"] == "skipped"
    assert trials["mixed_precision"]["speedup"]
    assert "changes training" in trials["batch_size"]["changes_training"]
    assert (trials["steps_per_execution"]["outcome"] == "skipped") == (BACKEND == "torch")


def test_on_cpu_trains_a_copy(monkeypatch):
    monkeypatch.setattr("keras_gpuwatch.trials.kinds.model.is_on_gpu", lambda report: True)
    model = small_model(optimizer="adam")
    trial = by_id(try_changes(model, *arrays(64), only="on_cpu", batch_size=BATCH))["on_cpu"]
    assert trial["speedup"], trial["note"]
    assert "times as fast as the CPU" in trial["note"]


def test_a_model_that_has_not_trained_is_left_so():
    def trained(tries):
        keras.utils.set_random_seed(1)
        model, data = small_model(optimizer="adam"), Batches(12)
        if tries:
            try_changes(model, data, only="ready_batches")
        return model.fit(data, epochs=2, verbose=0).history

    assert trained(tries=True) == trained(tries=False)


def test_the_users_callbacks_write_nothing(tmp_path):
    called = []
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger("history.csv"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: called.append(1)),
    ]
    try_changes(small_model(), Batches(12), only="ready_batches", callbacks=callbacks)
    assert ([path.name for path in tmp_path.iterdir()], called) == (["logs"], [])


def test_a_loss_that_is_not_finite_fails_its_trial_alone():
    class Fragile(keras.layers.Layer):
        def call(self, x):
            return x * (1.0 if self.compute_dtype == "float32" else np.nan)

    layers = [keras.layers.Dense(8), Fragile(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "mse")
    trials = by_id(try_changes(model, *arrays(64), only="mixed_precision batch_size", batch_size=8))
    assert trials["mixed_precision"]["outcome"] == "failed"
    assert "not finite" in trials["mixed_precision"]["note"]
    assert trials["batch_size"]["speedup"]


def test_what_does_not_fit_in_the_time_is_skipped():
    trials = by_id(try_changes(small_model(), Batches(12, 0.05), seconds=0.1))
    assert {trial["outcome"] for trial in trials.values()} == {"skipped"}
    assert "did not fit in the time" in trials["ready_batches"]["note"]


def test_refusals():
    with pytest.raises(ValueError, match="use up this generator"):
        try_changes(small_model(), (batch for batch in [arrays(1)]))
    with pytest.raises(ValueError, match=r"no trial 'cach'.*cache"):
        try_changes(small_model(), Batches(3), only="cach")
