"""Time by layer, wasted work and memory, in real fits."""

import re

import numpy as np
import pytest

from keras_gpuwatch import GPUWatch, load_report
from tests.support.fits import at_step, watched
from tests.support.records import found, ids
from tests.support.stack import BACKEND, BATCH, Batches, arrays, keras, small_model

pytestmark = pytest.mark.fit
layers = keras.layers


class Rows(Batches):
    def __getitem__(self, index):
        return np.ones((256, 4), "float32"), np.ones((256, 1), "float32")


def planted(**options):
    inner = keras.Sequential([layers.Dense(1200, name="inner")], name="nested")
    parts = [layers.Dense(1200, name="first"), inner, layers.Dense(4, name="narrow")]
    model = keras.Sequential([keras.Input((4,)), *parts, layers.Dense(1, name="head")])
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_a_planted_layer_comes_first_and_is_no_fault(jit_compile, capsys):
    report = watched(
        Rows(16), planted(jit_compile=jit_compile), watch=GPUWatch(profile_steps="5-9")
    )
    first = report.layer_times[0]
    assert (first.name, first.kind) == ("nested", "Sequential")
    assert min(first.forward_ms, first.backward_ms) > 0
    total_ms = sum(row.total_ms for row in report.layer_times)
    assert total_ms == pytest.approx(report.step_ms.compute)
    assert "costly_layer" not in ids(report)
    assert "Of a step's compute: nested" in capsys.readouterr().err


def test_a_nested_models_frozen_part_and_its_ops():
    inner = [layers.Dense(1200, trainable=False), layers.Dense(1200, trainable=False)]
    base = keras.Sequential([keras.Input((4,)), *inner, layers.Dense(4)], name="base")
    model = keras.Sequential([keras.Input((4,)), base, layers.Dense(1)])
    model.compile("sgd", "mse")
    first = watched(Rows(12), model, watch=GPUWatch(profile_steps="5-9")).layer_times[0]
    assert (first.name, first.ops >= 3) == ("base", True)
    assert first.total_ms / 2 < first.frozen_ms < first.total_ms


def test_a_fit_that_was_not_looked_into_says_so(capsys):
    assert watched(Rows(16), planted()).verdict == "compute_bound"
    assert "not looked inside" in capsys.readouterr().err


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.numpy_function")
def test_python_inside_the_step_is_found_with_no_option():
    import tensorflow as tf

    def slowly(x):
        sum(range(1_000_000))
        return x

    class InPython(layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(slowly, [x], tf.float32), x.shape)

    model = keras.Sequential([keras.Input((4,)), InPython(name="own"), layers.Dense(1)])
    model.compile("sgd", "mse")
    finding = found(watched(Batches(150), model, watch=GPUWatch()), "costly_layer")
    assert "`own`" in finding.summary
    assert "Python code" in finding.summary


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses a gradient tape")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_hand_written_step_that_is_never_compiled(compiled):
    import tensorflow as tf

    model, watch = small_model(), GPUWatch()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        weights = model.trainable_weights
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step = tf.function(step) if compiled else step
    with watch.training(model) as run:
        for batch in run.batches([arrays(1)] * 40):
            step(*batch)
    fixes = [finding.fix for finding in watch.report.findings if finding.id == "eager_step"]
    assert ["@tf.function" in fix for fix in fixes] == ([] if compiled else [True])


def test_memory_is_split_by_what_holds_it():
    memory = watched(Batches(3), small_model(optimizer="adam")).memory
    assert memory.weights_mib == memory.gradients_mib == pytest.approx(49 * 4 / 2**20)
    assert memory.optimizer_mib == pytest.approx(2 * memory.weights_mib, rel=0.1)
    assert memory.batch_mib == pytest.approx(BATCH * 5 * 4 / 2**20)


def test_a_real_allocation_that_fails_is_explained(capsys):
    class Growing(Batches):
        def __getitem__(self, index):
            length = 2_000_000 if index == 6 else 10 - index % 2  # its square takes 15 TiB
            return np.ones((1, length, 1), "float32"), np.ones((1, 1), "float32")

    x = keras.Input((None, 1))
    wide = layers.Dense(16)(x)
    pairs = layers.Dot(2, name="pairs")([wide, wide])
    attended = layers.Dot(1)([layers.Softmax()(pairs), wide])
    model = keras.Model(x, layers.Dense(1)(layers.GlobalAveragePooling1D()(attended)))
    model.compile("sgd", "mse")
    watch = GPUWatch()
    with pytest.raises(Exception, match=r"(?i)memory|OOM") as error:
        watched(Growing(9), model, watch=watch, shuffle=False)
        float(model.history.history["loss"][0])  # JAX raises only once a result is read
    report = watch.report
    assert (report.ended_by, ids(report)[0]) == (error.type.__name__, "out_of_memory")
    summary = report.findings[0].summary
    assert re.search(r"at step 7, asking for \d\d,\d+\.\d GiB", summary)
    assert "(1, 2000000, 1), where the largest before it had (1, 10, 1)" in summary
    assert "`pairs`" in summary
    assert "ran out of memory" in capsys.readouterr().err


def test_the_host_running_out_in_a_callback_is_not_blamed_on_the_batch():
    watch, greedy = GPUWatch(), at_step(4, lambda: np.ones(2**50, "uint8"))
    with pytest.raises(MemoryError):
        watched(Batches(9), callbacks=[greedy], watch=watch)
    assert "The host ran out of memory" in found(watch.report, "out_of_memory").summary
    assert load_report("logs").out_of_memory.asked_mib == pytest.approx(2**30)


@pytest.mark.skipif(not hasattr(keras, "ops"), reason="uses keras.ops")
def test_work_outside_the_layers_is_a_metrics_only_if_it_was_traced_in_one():
    def costly(values):
        wide = keras.ops.matmul(values, keras.ops.reshape(keras.ops.sin(range_), (4, -1)))
        return keras.ops.sort(wide, axis=-1)[:, -1]

    range_ = np.arange(4 * 3000, dtype="float32")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
    model.compile("sgd", "mse", metrics=[lambda labels, outputs: costly(outputs)])
    top = watched(Rows(10), model, watch=GPUWatch(profile_steps="4-8")).costly_ops[0]
    assert (top.owner, top.share > 0.25) == ("metrics", True)
    if BACKEND != "torch":
        assert ("3000" in top.shape, "test_inside.py" in top.place) == (True, True)

    class WithPenalty(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            penalty = keras.ops.mean(costly(keras.ops.stop_gradient(y_pred)))
            return keras.ops.mean((y - y_pred) ** 2) + penalty

    model = WithPenalty([keras.Input((4,)), layers.Dense(4)])
    model.compile("sgd")
    report = watched(Rows(10), model, watch=GPUWatch(profile_steps="4-8"))
    assert report.costly_ops[0].owner in (None, "loss")
    assert not any("metric" in finding.summary for finding in report.findings)
