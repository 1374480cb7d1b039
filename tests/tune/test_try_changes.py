"""`try_changes` on real models, with planted delays."""

import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from keras_gpuwatch import load_report, try_changes
from tests.support.stack import BACKEND, BATCH, KERAS2, Batches, arrays, keras, small_model

pytestmark = pytest.mark.fit
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="uses torch")
NOISE = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def few_short_pairs(monkeypatch):
    monkeypatch.setattr("keras_gpuwatch.tune.compare._MOST_PAIRS", 4)
    monkeypatch.setattr("keras_gpuwatch.tune.live.version._WINDOW_S", (0.1, 0.1))
    monkeypatch.setattr("keras_gpuwatch.tune.live.version._WHOLE_EPOCH_S", 0.4)
    monkeypatch.setattr("keras_gpuwatch.tune.baseline._MOST_S", 0.4)


def tried(*arguments, **options):
    return {one["id"]: one for one in try_changes(*arguments, **options).to_dict()["trials"]}


def napping(seconds, then=lambda: 0):
    import tensorflow as tf

    def load(x, y):
        nap = tf.numpy_function(lambda: time.sleep(seconds) or np.float32(then()), [], tf.float32)
        return x, y + tf.reshape(nap, [])

    return load


def rows(steps):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays(steps))


def test_the_diagnosis_chooses_the_trials_and_the_results_are_stored():
    data = Batches(200, 0.04)
    results = try_changes(small_model(), data, epochs=5)
    trials, best = results.trials.trials, results.trials.best
    assert (trials[0].id, trials[-1].id) == ("loader_workers", "ready_batches")
    assert (trials[0].outcome, trials[-1].outcome) == ("faster", "faster")
    assert best.training in ("identical", "equivalent")
    assert (best.changes_training, "workers=" in best.change) == (None, True)
    assert "workers" in next(
        line for line in results.trials.patch.splitlines()[2:] if line[0] == "+"
    )
    assert "time.sleep(self.delay_s)" in results.trials.slow_lines[0].text
    stored = load_report("logs")
    assert {finding.speedup_basis for finding in stored.findings[:2]} == {"measured"}
    assert (stored.environment.settings.epochs, stored.source.data) == (5, "data")
    assert stored.step_ms.total == pytest.approx(41, rel=0.3)
    assert not Path(".keras-gpuwatch").exists()


@on_tensorflow
def test_a_pipelines_changes():
    data = rows(200).shuffle(99).batch(BATCH).map(napping(0.04)).prefetch(1)
    parallel, cache, prefetch = tried(
        small_model(), data, only="parallel_map,cache,prefetch"
    ).values()
    assert [t["outcome"] for t in (parallel, cache, prefetch)] == ["faster", "faster", "skipped"]
    assert {parallel["training"], cache["training"]} <= {"identical", "equivalent"}
    assert "`map(load)`" in parallel["change"]
    assert "test_try_changes.py:" in parallel["change"]
    assert ".cache().shuffle(1600)" in cache["change"]


@on_tensorflow
def test_stages_are_moved_and_validation_is_tried():
    data = rows(40).map(napping(0.002)).skip(240).batch(BATCH)
    held_out = rows(10).batch(BATCH).map(napping(0.04))
    only = "move_stage batch_before_map validation_input no_autotune"
    trials = tried(small_model(), data, validation_data=held_out, only=only)
    assert [trials[one]["outcome"] for one in ("move_stage", "validation_input")] == ["faster"] * 2
    assert trials["batch_before_map"]["outcome"] == "skipped"  # a `skip` is between the two
    for name in ("move_stage", "validation_input", "no_autotune"):
        assert trials[name]["training"] == "identical", trials[name]


@on_tensorflow
def test_a_cache_after_rare_randomness_is_different():
    data = rows(6).map(napping(0.002, lambda: NOISE.random() < 1e-9)).batch(BATCH)
    results = try_changes(small_model(), data, only="cache")
    assert (results.trials.trials[0].training, results.trials.best) == ("different", None)


def test_workers_that_mix_up_labels_are_different():
    class SharesAPlace(Batches):
        def __getitem__(self, index):
            self.place = index
            time.sleep(0.02)
            return self.x[BATCH * self.place :][:BATCH], self.y[BATCH * index :][:BATCH]

    results = try_changes(small_model(), SharesAPlace(16), only="loader_workers")
    trial = results.trials.trials[0]
    assert "use_multiprocessing" in trial.change or (trial.training, results.trials.best) == (
        "different",
        None,
    )
    assert "workers=" not in results.report.findings[1].fix or "use_multiprocessing" in trial.change


@on_tensorflow
def test_python_that_must_run_at_each_step_is_different():
    noisy = keras.layers.Lambda(
        lambda x: x + np.random.normal(size=4).astype("f"), output_shape=(4,)
    )
    model = keras.Sequential([keras.Input((4,)), noisy, keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    trial = tried(model, *arrays(8), batch_size=BATCH, only="jit_compile")["jit_compile"]
    assert trial["training"] == "different"


def test_after_every_trial_of_the_model_a_seeded_fit_is_bit_identical():
    only = [
        "steps_per_execution",
        "validation_batch_size",
        "mixed_precision",
        "batch_size",
        "on_cpu",
    ]
    only += ["jit_compile"] if BACKEND == "tensorflow" else []  # JAX has it, and torch needs C++
    trials = {}

    def trained(tries):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse", metrics=["mae"])
        x, y = arrays(64)
        model.fit(x, y, BATCH, verbose=0)
        if tries:
            trials.update(tried(model, x, y, only=only, batch_size=BATCH, validation_split=0.25))
        history = model.fit(x, y, BATCH, verbose=0).history
        weights = [weight.tobytes() for weight in model.get_weights()]
        return weights, history, layers[0].compute_dtype, random.random(), np.random.random()

    assert trained(tries=True) == trained(tries=False)
    skipped = {
        "on_cpu",
        "mixed_precision" if KERAS2 else "",
        "steps_per_execution" if BACKEND == "torch" else "",
    }
    assert {name for name, one in trials.items() if not one["speedup"]} == skipped - {""}
    for name in trials.keys() - skipped:
        alters = name in ("mixed_precision", "batch_size")
        assert (trials[name]["training"] == "different") == alters, trials[name]
        assert trials[name]["training"] != "unknown", trials[name]


def test_whatever_a_loader_changes_is_put_back():
    class Wanders(Batches):
        count = 0

        def __getitem__(self, index):
            Wanders.count += 1
            self.seen.setdefault("indices", []).append(index)
            x, y = super().__getitem__(index)
            return x + NOISE.normal(size=4).astype("f") + self.draw.random(), y

        def on_epoch_end(self):
            np.random.shuffle(self.x)

    def trained(tries):
        keras.utils.set_random_seed(1)
        NOISE.bit_generator.state, Wanders.count = np.random.default_rng(0).bit_generator.state, 0
        model, data = small_model(optimizer="adam"), Wanders(12)
        data.seen, data.draw = {}, random.Random(0)
        if tries:
            assert tried(model, data, only="ready_batches")["ready_batches"]["speedup"]
            assert (Wanders.count, data.seen) == (0, {})
        return model.fit(data, epochs=2, verbose=0).history

    assert trained(tries=True) == trained(tries=False)


@on_tensorflow
def test_the_seeds_inside_a_pipeline_are_put_back():
    import tensorflow as tf

    def trained(tries):
        keras.utils.set_random_seed(1)
        noise, own = keras.layers.GaussianNoise(1.0), tf.random.Generator.from_seed(1)
        data = rows(8).shuffle(64).batch(BATCH)
        data = data.map(
            lambda x, y: (noise(x, training=True) + own.normal([4]) + tf.random.normal([4]), y)
        )
        model = small_model()
        if tries:
            assert tried(model, data, only="prefetch")["prefetch"]["speedup"]
        return model.fit(data, epochs=2, verbose=0).history

    assert trained(tries=True) == trained(tries=False)


@on_torch
def test_a_torch_module_and_a_dataloader_are_put_back():
    import torch

    class Slow(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.015)
            return super().__getitem__(index)

    def trained(tries):
        keras.utils.set_random_seed(1)
        module = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))
        model = keras.Sequential([keras.Input((4,)), module, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        own = torch.Generator().manual_seed(2)
        data = torch.utils.data.DataLoader(
            Slow(*map(torch.tensor, arrays(30))), BATCH, True, generator=own
        )
        if tries:
            trial = tried(model, data, only="loader_workers")["loader_workers"]
            assert (trial["outcome"], trial["changes_training"]) == ("faster", None)
        return model.fit(data, verbose=0).history, model.predict(arrays(1)[0], verbose=0).tolist()

    assert trained(tries=True) == trained(tries=False)


def test_files_are_put_back_and_the_users_own_callbacks_do_not_run():
    class Consumes(Batches):
        def __getitem__(self, index):
            Path(f"inbox{index}").unlink(missing_ok=True)
            Path("progress").write_text(str(index))
            return super().__getitem__(index)

    called, _ = [], Path("inbox3").write_text("a sample")
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger("history.csv"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: called.append(1)),
    ]
    results = try_changes(small_model(), Consumes(12), only="ready_batches", callbacks=callbacks)
    assert (sorted(os.listdir()), called) == (["inbox3", "logs"], [])
    assert "`LambdaCallback` did not run" in results.trials.notes[0]


@pytest.mark.skipif(KERAS2, reason="Keras 2 needs the script run again for it")
def test_a_loss_that_is_not_finite_fails_its_trial_alone():
    class Fragile(keras.layers.Layer):
        def call(self, x):
            return x * (1.0 if self.compute_dtype == "float32" else np.nan)

    layers = [keras.layers.Dense(8), Fragile(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", "mse")
    trials = tried(model, *arrays(64), only="mixed_precision batch_size", batch_size=8)
    assert trials["mixed_precision"]["outcome"] == "failed"
    assert "not finite" in trials["mixed_precision"]["note"]
    assert trials["batch_size"]["speedup"]


@pytest.mark.skipif(KERAS2, reason="Keras 2 needs the script run again for it")
def test_steps_that_loss_scaling_skips_fail_no_trial(monkeypatch):
    monkeypatch.setattr(
        "keras_gpuwatch.diagnosis.changes.model.best_policy", lambda *_: "mixed_float16"
    )
    x, y = arrays(40)
    assert tried(small_model(), x, y + 20, only="mixed_precision", batch_size=8)["mixed_precision"][
        "speedup"
    ]


def test_what_does_not_fit_in_the_time_is_skipped():
    trials = tried(small_model(), Batches(12, 0.05), seconds=0.1)
    assert {trial["outcome"] for trial in trials.values()} == {"skipped"}
    assert "did not fit in the time" in trials["loader_workers"]["note"]


def test_what_can_be_read_only_once_is_refused_wherever_it_is():
    stream = iter([arrays(1)] * 9)

    class Hidden(Batches):
        def __getitem__(self, index):
            return next(stream)

    for data in (stream, Hidden(3)):
        with pytest.raises(ValueError, match=r"only once.*keras-gpuwatch try"):
            try_changes(small_model(), data)
    assert len(list(stream)) == 9
    with pytest.raises(ValueError, match=r"no trial 'cach'.*cache"):
        try_changes(small_model(), Batches(3), only="cach")


@on_tensorflow
def test_only_the_trials_that_change_a_pipeline_need_a_copy_of_it():
    import tensorflow as tf

    last = tf.data.experimental.Reducer(
        lambda _: (tf.zeros(4), tf.zeros(1)), lambda _, row: row[1], lambda *row: row
    )
    data = rows(40).enumerate().apply(tf.data.experimental.group_by_reducer(lambda n, _: n, last))
    data = data.map(napping(0.001)).batch(BATCH)
    trials = tried(small_model(), data, epochs=5, only=["parallel_map", "ready_batches"])
    assert "`GroupByReducer` stage cannot be copied" in str(trials["parallel_map"])
    assert trials["ready_batches"]["outcome"] == "faster"


@on_tensorflow
def test_a_shorter_length_is_judged_on_what_the_tasks_preprocessor_then_makes():
    """Like a KerasHub task, it preprocesses what it is given. Unlike one, it ignores its mask."""
    import tensorflow as tf

    class Task(keras.Model):
        def __init__(self):
            super().__init__()
            self.preprocessor = SimpleNamespace(sequence_length=64)
            self.head = keras.layers.Dense(1, kernel_initializer="ones")

        def preprocess_samples(self, x, y):
            tokens = tf.pad(x, [[0, 0], [0, self.preprocessor.sequence_length - x.shape[1]]])
            return {"token_ids": tokens, "padding_mask": tokens != 0}, y

        def call(self, inputs):
            return self.head(tf.reduce_mean(inputs["token_ids"], 1, keepdims=True))

        def evaluate(self, x, **options):
            return super().evaluate(x.map(self.preprocess_samples), **options)

    task = Task()
    task.compile("sgd", "mse")
    texts = tf.data.Dataset.from_tensor_slices((tf.ones((8, 5)), tf.ones(8))).batch(2)
    trials = tried(task, texts.map(task.preprocess_samples), only="shorter_padding", epochs=2)
    assert "`sequence_length=8`" in trials["shorter_padding"]["change"]
    assert trials["shorter_padding"]["training"] == "different"
    assert task.preprocessor.sequence_length == 64
