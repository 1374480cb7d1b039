"""The ways of feeding and compiling that only TensorFlow has."""

import threading
import time

import numpy as np
import pytest

from keras_gpuwatch import GPUWatch
from tests.support.fits import at_step, watched
from tests.support.stack import (
    BACKEND,
    BATCH,
    KERAS2,
    Batches,
    arrays,
    keras,
    run_script,
    small_model,
)
from tests.support.waiting import our_threads

if BACKEND != "tensorflow":
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)
import tensorflow as tf

pytestmark = pytest.mark.fit


def nap(seconds):
    return tf.numpy_function(lambda: time.sleep(seconds) or np.float32(0), [], tf.float32)


def delayed(dataset, seconds, **map_options):
    def load(x, y):
        return x, y + tf.reshape(nap(seconds), [])

    return dataset.map(load, **map_options)


def batches(steps):
    return tf.data.Dataset.from_tensor_slices(arrays(steps)).batch(BATCH)


class Custom(keras.Model):
    """Takes any batch, and computes for `compute_s`."""

    def __init__(self, compute_s=0.0, **compile_options):
        super().__init__()
        self.compute_s = compute_s
        self.compile("sgd", **compile_options)

    def call(self, x):
        return x

    def train_step(self, data):
        with tf.control_dependencies(tf.nest.flatten(data, expand_composites=True)):
            return {"nap": tf.reshape(nap(self.compute_s), [])}


@pytest.mark.parametrize("spe", [1] if KERAS2 else [1, 3])
def test_dict_ragged_and_sparse_batches_of_unknown_length(spe):
    def mixed(x, y):
        return {"a": tf.RaggedTensor.from_tensor(x), "b": tf.sparse.from_dense(x), "c": x}, y

    data = delayed(batches(12).map(mixed), 0.03).filter(lambda x, y: True)
    report = watched(data, Custom(steps_per_execution=spe), epochs=2)
    assert (report.steps, report.environment.settings.batch_size) == (24, BATCH)
    assert report.step_ms.input_wait > 15


def test_fetching_that_overlaps_compute_in_one_execution_is_not_wait():
    report = watched(delayed(batches(32), 0.03).prefetch(1), Custom(0.06, steps_per_execution=8))
    assert report.input_wait_share < 0.15


def test_recompiling_under_xla_names_the_axis():
    def growing():
        for length in [*range(3, 9)] * 2:
            yield np.ones((BATCH, length, 4), "float32"), np.ones((BATCH, 1), "float32")

    signature = (tf.TensorSpec((BATCH, None, 4)), tf.TensorSpec((BATCH, 1)))
    layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.compile("sgd", "mse", jit_compile=True)
    report = watched(tf.data.Dataset.from_generator(growing, output_signature=signature), model)
    finding = next(finding for finding in report.findings if finding.id == "recompiling")
    assert "axis 1 of input 0 (3 to 8)" in finding.summary


def test_a_traced_fetch_is_timed_again_in_a_second_fit():
    model = small_model(steps_per_execution=2)
    assert watched(Batches(12), model).step_ms.input_wait < 15
    assert watched(Batches(12, 0.04), model).step_ms.input_wait > 20


def test_someone_elses_traced_train_function_gets_the_real_iterator(caplog):
    model, data = small_model(), batches(12)
    spec = tf.data.IteratorSpec(data.element_spec)
    step = tf.function(lambda it: {"sum": tf.reduce_sum(next(it)[0])}, input_signature=[spec])
    model.train_function = step
    report = watched(data, model)
    assert (report.steps, report.step_ms.input_wait) == (12, None)
    assert len(caplog.messages) == 1


@pytest.mark.skipif(KERAS2, reason="Keras 2 makes an iterator for each epoch")
def test_a_traced_train_function_swapped_in_while_the_iterator_lives():
    model, data = small_model(), batches(12).repeat()
    spec = tf.data.IteratorSpec(data.element_spec)
    step = tf.function(lambda it: {"sum": tf.reduce_sum(next(it)[0])}, input_signature=[spec])
    swap = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "train_function", step)
    )
    assert watched(data, model, [swap], steps_per_epoch=6, epochs=2).steps == 12
    assert "sum" in model.history.history


def test_op_determinism_and_mirrored_strategy(tmp_path):
    done = run_script(
        f"""
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.backends.test_tensorflow import *
for spe in (1, 4) if {KERAS2} else (1,):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = small_model(steps_per_execution=spe)
    report = watched(delayed(batches(12), 0.04), model)
    assert (report.steps, report.environment.settings.batch_size) == (12, BATCH), report.steps
    assert report.step_ms.input_wait > 15, report.step_ms
keras.utils.set_random_seed(0)
model = small_model(steps_per_execution=2)
turn_on = lambda batch, logs: tf.config.experimental.enable_op_determinism()
mid_epoch = keras.callbacks.LambdaCallback(on_train_batch_end=turn_on)
assert watched(batches(8), model, [mid_epoch]).steps == 8
assert watched(delayed(batches(12), 0.04), model).step_ms.input_wait > 15
""",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "is off for this fit" not in done.stderr


PIPELINES = {
    "first": lambda data, slow, quick: quick(slow(data)).batch(4),
    "last, after batching": lambda data, slow, quick: slow(quick(data).batch(1)).prefetch(2),
    "between parallel stages": lambda data, slow, quick: quick(
        slow(quick(data, num_parallel_calls=2)).shuffle(4).repeat(), num_parallel_calls=2
    ).batch(4),
    "zipped": lambda data, slow, quick: tf.data.Dataset.zip((quick(data), slow(data))).batch(4),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_auto_capture_names_the_slow_stage(pipeline):
    def slow(data):
        def decode(x):
            return x + nap(0.015)

        return data.map(decode)

    def quick(data, **map_options):
        return data.map(lambda x: x + nap(0), **map_options)

    data = PIPELINES[pipeline](tf.data.Dataset.from_tensor_slices(tf.ones(400)), slow, quick)
    report = watched(data, Custom(), watch=GPUWatch(), steps_per_epoch=40)
    assert [capture.reason for capture in report.captures] == ["input_bound"]
    finding = next(finding for finding in report.findings if finding.id == "slow_stage")
    assert "`map(decode)`" in finding.summary
    assert "PyFunc" in finding.summary


@pytest.mark.parametrize("prefetched", [False, True])
@pytest.mark.parametrize("delays", [(0.03, 0.01), (0.01, 0.03)])
def test_of_two_slow_stages_the_slower_is_named(prefetched, delays):
    data = delayed(batches(40), delays[0], name="first")
    data = delayed(data.prefetch(2) if prefetched else data, delays[1], name="second")
    slow = watched(data, watch=GPUWatch(profile_steps=(5, 30))).inputs.slow_stage
    assert slow.stage.name == ("first" if delays[0] > delays[1] else "second")


def test_a_prefetchs_size_is_recorded():
    loader = watched(batches(4).prefetch(3).prefetch(tf.data.AUTOTUNE)).inputs.loader
    assert [stage.size for stage in loader.stages[-2:]] == [3, -1]


def test_a_pipelines_lengths_are_recorded():
    data = batches(6).repeat().filter(lambda x, y: True)
    loader = watched(data, steps_per_epoch=4).inputs.loader
    assert [stage.count for stage in loader.stages[-3:]] == [6, -1, None]
    assert loader.continues
    assert not watched(batches(6)).inputs.loader.continues


def test_a_python_stage_that_outlasts_the_capture_is_named_too():
    report = watched(delayed(batches(7), 0.4), watch=GPUWatch(profile_steps=4))
    finding = next(finding for finding in report.findings if finding.id == "slow_stage")
    assert "`map(load)`" in finding.summary


def test_a_cache_is_no_excuse_once_a_fit_of_one_epoch_has_ended():
    report = watched(delayed(batches(30), 0.04).cache(), watch=GPUWatch())
    severities = {finding.id: finding.severity for finding in report.findings}
    assert severities["input_bound"] == "critical"
    assert "slow_stage" in severities


def stalling_data():
    def slow_to_close():
        try:
            while True:
                yield arrays(1)
        finally:
            time.sleep(0.5)

    specs = tuple(tf.TensorSpec(array.shape, array.dtype) for array in arrays(1))
    data = tf.data.Dataset.from_generator(slow_to_close, output_signature=specs).take(5)
    options = tf.data.Options()
    options.autotune.enabled = False  # or a prefetch would close the generator in the background
    return data.apply(tf.data.experimental.assert_cardinality(5)).with_options(options)


def test_a_stall_in_freeing_an_iterator_is_not_input_wait():
    report = watched(stalling_data(), epochs=4, validation_data=batches(2))
    detail = report.time_detail
    assert report.inputs.loader.untuned
    assert detail.iterator_stalls == 3  # the last iterator outlives the fit
    assert 1.5 <= detail.iterator_stalls_s <= detail.between_epochs_s
    assert report.time_s.input_wait < 1
    assert "iterator_stall" in [finding.id for finding in report.findings]


def test_a_stall_in_freeing_the_validation_iterator_is_part_of_validation():
    report = watched(batches(5), epochs=2, validation_data=stalling_data())
    stalls_s = report.time_detail.validation.stalls_s
    assert (stalls_s is None) if KERAS2 else (1 <= stalls_s <= report.time_s.validation)


def test_work_in_a_models_own_evaluate_is_no_stall():
    model = small_model()
    evaluate = model.evaluate
    model.evaluate = lambda *args, **kwargs: (evaluate(*args, **kwargs), time.sleep(0.3))[0]
    report = watched(batches(5), model=model, validation_data=batches(2))
    assert report.time_s.validation >= 0.3
    assert report.time_detail.validation.stalls_s is None


def test_training_goes_on_while_an_automatic_capture_is_written(monkeypatch):
    stop, trained, seen = tf.profiler.experimental.stop, threading.Semaphore(0), []

    def slow_stop():
        while trained.acquire(blocking=False):
            pass
        seen.extend(trained.acquire(timeout=3) for _ in range(3))
        stop()

    monkeypatch.setattr(tf.profiler.experimental, "stop", slow_stop)
    counter = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: trained.release()
    )
    report = watched(delayed(batches(60), 0.04), callbacks=[counter], watch=GPUWatch())
    assert seen == [True] * 3
    assert report.inputs.slow_stage.stage.function == "load"


def test_xla_programs_do_not_count_against_the_size_of_a_trace(monkeypatch):
    weights = np.random.default_rng(0).random(2**19, "float32")  # 2 MiB in the program
    large = tf.function(lambda x: x * weights, jit_compile=True)
    large(tf.ones(2**19))
    monkeypatch.setattr("keras_gpuwatch.watch.capturing.EVENTS_MIB", 1)
    report = watched(delayed(batches(30), 0.04), watch=GPUWatch())
    assert report.inputs.slow_stage.stage.function == "load"


def test_auto_only_looks_inside_a_healthy_step_of_the_users_own():
    report = watched(batches(30), Custom(0.04), watch=GPUWatch())
    assert report.verdict == "compute_bound"
    assert [capture.reason for capture in report.captures] == ["layers"]
    assert [finding.id for finding in report.findings if finding.severity != "info"] == []


@pytest.mark.parametrize("step", range(6, 15, 4))
def test_auto_gives_way_to_the_users_profiler(step, tmp_path):
    start = at_step(step, lambda: tf.profiler.experimental.start("own"))
    stop = at_step(step + 1, tf.profiler.experimental.stop)
    assert watched(delayed(batches(20), 0.03), callbacks=[start, stop], watch=GPUWatch()).complete
    assert list((tmp_path / "own").rglob("*.xplane.pb"))


def test_auto_takes_nothing_beside_a_tensorboard_callback_that_will_profile():
    board = keras.callbacks.TensorBoard("board", profile_batch=500)
    report = watched(Batches(20, 0.03), callbacks=[board], watch=GPUWatch())
    assert (report.verdict, report.captures) == ("input_bound", ())


def test_a_trace_too_large_to_read_is_kept_with_a_note(monkeypatch):
    monkeypatch.setattr("keras_gpuwatch.store.capture.MAX_FILE_MIB", 0)
    report = watched(batches(4), watch=GPUWatch(profile_steps=2))
    assert "saved but not read" in report.captures[0].note


@pytest.mark.parametrize("with_model", [True, False])
def test_the_path_for_a_gpu_that_runs_behind_the_host(with_model, monkeypatch, caplog):
    monkeypatch.setattr("keras_gpuwatch.backends.tensorflow.adapter._ASYNCHRONOUS", "CPU")
    model, watch = small_model(), GPUWatch(profile_steps=None)
    with watch.training(model if with_model else None) as run:
        for x, _ in run.batches(delayed(batches(12), 0.04)):
            model(x)
        assert "gpuwatch-device" in our_threads()
    assert watch.report.step_ms.input_wait > 20
    assert caplog.messages == []
