"""What is said when memory runs out. Every request here is refused at once, for its size."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from keras_gpuwatch import GPUWatch, load_report
from keras_gpuwatch.backends import errors
from keras_gpuwatch.backends.keras.layers import traits
from keras_gpuwatch.backends.keras.sizes import activations
from keras_gpuwatch.record.devices import Gpu, ModelTraits, Stat
from keras_gpuwatch.record.model import OutOfMemory
from keras_gpuwatch.views import words
from tests.support.fits import at_step, watched
from tests.support.records import H100, changed, fit, found, ids, on_a_gpu
from tests.support.stack import BACKEND, Batches, keras, small_model

layers = keras.layers
LENGTH = 200_000
DEVICE = "/job:localhost/replica:0/task:0/device:"
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="is about TensorFlow")


def attention():
    # Without dropout, torch has a kernel that does without the scores, and runs for hours.
    return layers.MultiHeadAttention(8, 2, dropout=0.1 * (BACKEND == "torch"), name="attention")


class Block(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.attend = attention()

    def call(self, x):
        return self.attend(x, x)


def attending(length, in_block=False):
    x = keras.Input((length, 16))
    attended = Block()(x) if in_block else x + attention()(x, x)
    wide = layers.Dense(32, name="wide")(attended)
    return keras.Model(x, layers.Dense(1)(layers.GlobalAveragePooling1D()(wide)))


@pytest.mark.fit
def test_attention_over_a_long_sequence_is_blamed_for_its_scores():
    """One real failure is enough: TensorFlow's allocator retries each for ten seconds."""
    model, watch = attending(None), GPUWatch(verbose=0)
    model.compile("sgd", "mse")
    x, y = np.ones((1, LENGTH, 16), "float32"), np.ones((1, 1), "float32")
    with pytest.raises(Exception, match=r"(?i)memory|OOM"):
        float(model.fit(x, y, callbacks=[watch], verbose=0).history["loss"][0])
    finding = found(watch.report, "out_of_memory")
    assert "the attention scores of `attention`" in finding.summary
    assert "`wide` (24 MiB), the output of `attention` (12 MiB)" in finding.summary
    assert "shorter sequence" in finding.fix and "Halve" not in finding.fix
    assert load_report("logs").out_of_memory == watch.report.out_of_memory


@pytest.mark.fit
@pytest.mark.parametrize(("length", "in_block"), [(LENGTH, False), (None, False), (None, True)])
def test_the_scores_are_found_wherever_the_attention_is(length, in_block):
    shape = (2, 8, LENGTH, LENGTH)
    error = tensorflows(shape, f"net/{'block/' * in_block}attention/dropout/Mul")
    if BACKEND != "tensorflow":
        error = RuntimeError("Out of memory allocating 10240000000000 bytes.")
    scores, *others = activations(attending(length, in_block), (2, LENGTH, 16), error)
    assert (scores.layer, scores.kind, scores.shape) == ("attention", "scores", shape)
    if not in_block:
        sizes = {one.layer: one.mib for one in others}
        assert sizes["wide"] == 2 * sizes["attention"] == approx(2 * LENGTH * 128 / 2**20)


@pytest.mark.fit
def test_scores_count_only_if_the_request_could_have_held_them():
    small = RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")
    assert {one.kind for one in activations(attending(None), (1, LENGTH, 16), small)} == {"output"}


def tensorflows(shape, node):
    text = ",".join(map(str, shape))
    return RuntimeError(
        f"OOM when allocating tensor with shape[{text}] and type float on {DEVICE}GPU:0 by "
        f"allocator GPU_0_bfc\n\t [[{{{{node {node}}}}}]]"
    )


@pytest.mark.fit
@pytest.mark.parametrize(
    ("shape", "node", "expected"),
    [
        ((4, 9, 70, 70), "gradient_tape/net/base/wide/Tile", ("wide", "inner")),
        ((4, 9, 64), "net/base_1/wide_1/MatMul", ("wide", "output")),
        ((3, 64), "adam/Square", ("base/wide", "weights")),
    ],
)
def test_the_tensor_in_the_error_is_traced_to_its_layer(shape, node, expected):
    base = keras.Sequential([keras.Input((None, 3)), layers.Dense(64, name="wide")], name="base")
    model = keras.Sequential([keras.Input((None, 3)), base, layers.Dense(1)], name="net")
    tensors = activations(model, (4, 9, 3), tensorflows(shape, node))
    assert [(one.layer, one.kind) for one in tensors if one.failed] == [expected]
    assert [one.shape for one in tensors if one.layer == "wide"].count((4, 9, 64)) == 1


COPY = (
    "Failed copying input tensor from {}:0 to {}:0 in order to run _EagerConst: "
    "Dst tensor is not initialized."
)


@pytest.mark.parametrize(
    ("message", "on_host", "mib"),
    [
        (COPY.format(f"{DEVICE}CPU", f"{DEVICE}GPU"), False, None),
        (COPY.format(f"{DEVICE}GPU", f"{DEVICE}CPU"), True, None),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", False, None),
        ("failed to launch: CUDA_ERROR_OUT_OF_MEMORY", False, None),
        ("Invalid buffer size: 9.75 GB", False, 9984),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 2097152 bytes.", True, 2),
        (str(tensorflows((512, 1024), "net/a/MatMul")), False, 2),
    ],
)
def test_the_usual_messages(message, on_host, mib):
    error = RuntimeError(message)
    assert errors.is_out_of_memory(error)
    assert (errors.is_on_host(error), errors.asked_mib(error)) == (on_host, mib)


def test_other_errors_are_not_taken_for_one():
    assert not errors.is_out_of_memory(ValueError("Invalid buffer size: 0"))


def on_a_card(report, **readings):
    stats = {f"allocator_{name}_mib": Stat(mib, mib, mib, 9) for name, mib in readings.items()}
    report = on_a_gpu(report, 90)
    gpu = Gpu(0, used_by_model=True, memory_total_mib=8192, readings=stats)
    return changed(report, devices=replace(report.devices, gpus=(gpu,)))


def fix(batch, asked_mib=100.0, settings=(), **failure):
    failure = OutOfMemory(1, False, asked_mib=asked_mib, batch_shape=(batch, 9), **failure)
    report = on_a_card(fit(**dict(settings)), limit=5000)
    return found(changed(report, out_of_memory=failure), "out_of_memory").fix


def test_the_batch_is_divided_by_enough_and_never_below_one():
    assert "Halve the batch size (it is 64), and pass `gradient_accumulation_steps=2`" in fix(64)
    assert "by 8 or more (it is 64), and pass `gradient_accumulation_steps=8`" in fix(64, 30_000)
    for advice in (fix(1), fix(4, 30_000), fix(1, in_validation=True)):
        assert advice.startswith("A smaller batch cannot help")


def test_arrays_that_were_copied_whole_are_not_blamed_on_the_batch():
    purpose = errors.purpose(RuntimeError(COPY.format("CPU", "GPU")))
    assert "from_tensor_slices" in fix(64, None, purpose=purpose)


def test_accumulating_is_not_advised_under_a_strategy():
    full = on_a_card(fit(batch_size=64), limit=5000, peak=4900, used=4900)
    full = changed(full, devices=replace(full.devices, model=ModelTraits(under_strategy=True)))
    pressure = found(full, "memory_pressure").fix
    for advice in (fix(64, under_strategy=True), fix(64, settings={"replicas": 2}), pressure):
        assert "Halve" in advice and "accumulation" not in advice


@pytest.mark.fit
@only_tensorflow
def test_a_strategy_with_one_replica_is_seen():
    import tensorflow as tf

    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model, watch = small_model(), GPUWatch(verbose=0)
    with pytest.raises(MemoryError):
        watched(Batches(3), model, [at_step(2, lambda: np.ones(2**50, "uint8"))], watch)
    assert watch.report.out_of_memory.under_strategy and watch.report.devices.model.under_strategy
    assert not traits(small_model(), BACKEND).under_strategy


def test_tensorflows_limit_is_the_one_it_gave_or_else_unknown():
    known = on_a_card(fit(), limit=5482, peak=5300, used=5200)
    assert (known.memory.limit_mib, "memory_pressure" in ids(known)) == (5482, True)
    assert on_a_card(fit(), peak=5300, used=5200).memory.limit_mib is None


@pytest.mark.fit
@only_tensorflow
def test_tensorflow_is_asked_for_its_limit():
    import tensorflow as tf

    from keras_gpuwatch.backends.tensorflow import devices

    tf.constant(0)
    assert devices._limit_mib("CPU:0") == 256  # the figure that it gives every CPU
    assert devices._limit_mib("GPU:99") is None


def test_an_old_report_shows_the_allocators_peak():
    report = load_report(H100 / "tf-out-of-memory.json")
    assert "process's peak is 5,362 MiB" in words.memory_sentence(report)
