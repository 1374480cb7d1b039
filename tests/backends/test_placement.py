"""Placement and layer traits on real models, and the table for TensorBoard."""

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from keras_gpuwatch.backends.devices import look
from keras_gpuwatch.backends.keras.layers import traits
from keras_gpuwatch.backends.registry import devices_for
from keras_gpuwatch.record.devices import Devices, LayerNote, LayerPlacement, OpTime, Placement
from keras_gpuwatch.views.placement import placement_markdown
from tests.support.nvml_standin import Watch, watched
from tests.support.stack import BACKEND, KERAS2, arrays, keras, run_script, small_model

pytestmark = pytest.mark.fit
layers = keras.layers


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"needs {backend}")


def fitted(model):
    """The devices as seen from inside a fit, where JAX keeps the values outside the model."""
    watch = Watch(model, BACKEND)

    class Driver(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 1:
                synced = getattr(model, "_jax_state_synced", None)
                watch.note_batch({"x": [None, arrays(1)]})
                watch.after_first_step()
                assert look(devices_for(BACKEND), model, stepped=True).layers
                assert getattr(model, "_jax_state_synced", None) == synced

    with watch:
        model.fit(*arrays(3), batch_size=8, verbose=0, callbacks=[Driver()])
    return watch.snapshot()


def rows(devices):
    return [(layer.name, layer.kind, layer.parameters) for layer in devices.placement.layers]


def test_nested_and_shared_layers_are_counted_once(caplog):
    shared = layers.Dense(4, name="shared")
    inner = keras.Sequential([shared, layers.BatchNormalization(name="norm")], name="inner")
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(1, name="head")(shared(inner(inputs))))
    model.compile("adam", "mse")
    devices = fitted(model)
    assert rows(devices) == [
        ("inner/shared", "Dense", 20),
        ("inner/norm", "BatchNormalization", 16),
        ("head", "Dense", 5),
    ]
    placement = devices.placement
    assert placement.step_devices[0] in placement.optimizer_devices
    assert placement.batch_devices == ("CPU:0",)
    assert (devices.model.dtype_policy, caplog.messages) == ("float32", [])


def test_an_unbuilt_model_is_placed_after_its_first_step(capsys, caplog):
    model = keras.Sequential([layers.Dense(1, name="late")])
    model.compile("sgd", "mse")
    assert rows(fitted(model)) == [("late", "Dense", 5)]
    assert (capsys.readouterr().err.count("Training on"), caplog.messages) == (1, [])


def test_with_no_model_a_started_framework_tells_the_device():
    small_model()
    assert watched(None, BACKEND).snapshot().summary.startswith("Training on")


@only_on("torch")
def test_a_plain_torch_module():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU(), torch.nn.LazyLinear(2))
    devices = watched(module, "torch").snapshot()
    assert (devices.summary, rows(devices)) == ("Training on CPU", [("0", "Linear", 8)])


@only_on("tensorflow")
def test_a_plain_tf_module_under_a_cpu_scope():
    import tensorflow as tf

    outer, inner = tf.Module("outer"), tf.Module("inner")
    outer.inner, outer.scale, inner.kernel = inner, tf.Variable(1.0), tf.Variable(tf.ones((2, 3)))
    with tf.device("/CPU:0"):
        devices = watched(outer, "tensorflow").snapshot()
    assert devices.summary == "Training on CPU"
    assert rows(devices) == [("inner", "Module", 6), ("outer", "Module", 1)]


@only_on("tensorflow")
def test_tensorflows_logical_gpus_map_to_cuda_ordinals(monkeypatch):
    import tensorflow as tf

    from keras_gpuwatch.backends.tensorflow.devices import accelerator

    cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(3)]
    halves = {cards[1]: [tf.config.LogicalDeviceConfiguration(memory_limit=512)] * 2}
    memory = {"current": 2**20, "peak": 2**21}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: cards)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [cards[2], cards[1]])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", halves.get)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: {})
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda label: memory)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    assert [accelerator(f"GPU:{n}").ordinal for n in range(3)] == [1, 1, 2]
    assert accelerator("GPU:0").allocator() == {
        "allocator_used_mib": 1,
        "allocator_peak_mib": 2,
        "allocator_limit_mib": 512,
    }


@only_on("tensorflow")
def test_tensorflow_steps_on_the_gpu_unless_a_scope_says_otherwise(monkeypatch):
    import tensorflow as tf

    devices, model = devices_for("tensorflow"), small_model()
    monkeypatch.setattr(devices, "_logical_gpus", lambda: ("GPU:0", "GPU:1"))
    assert devices.step_devices(model, {"CPU:0"}) == {"GPU:0"}
    with tf.device("/CPU:0"):
        assert devices.step_devices(model, {"GPU:0"}) == {"CPU:0"}
        assert "tf.device" in devices.cpu_scope()


SPREAD = """
from tests.support.nvml_standin import watched
import {backend} as framework
assert watched(None, "{backend}").snapshot().summary is None
{configure}
from tests.backends.test_placement import *
if KERAS2:  # whose variables are then wrapped twice
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
with {scope}:
    model = small_model(optimizer="adam")
    placement = fitted(model).placement
print(placement.layers[0], placement.step_devices, placement.optimizer_devices)
"""
TWO_CPUS = {  # each of these raises if looking has started the framework
    "tensorflow": {
        "configure": "framework.config.set_logical_device_configuration("
        "framework.config.list_physical_devices('CPU')[0], "
        "[framework.config.LogicalDeviceConfiguration()] * 2)",
        "scope": "framework.distribute.MirroredStrategy(['CPU:0', 'CPU:1']).scope()",
    },
    "jax": {
        "configure": "framework.config.update('jax_num_cpu_devices', 2)",
        "scope": "keras.distribution.DataParallel().scope()",
    },
}


@pytest.mark.skipif(BACKEND not in TWO_CPUS, reason="torch has one CPU device")
def test_looking_starts_no_device_and_a_replicated_model_is_on_all_of_them(tmp_path):
    code = SPREAD.format(backend=BACKEND, **TWO_CPUS[BACKEND])
    done = run_script(code, tmp_path, CUDA_VISIBLE_DEVICES="-1")
    assert done.stdout.count("('CPU:0', 'CPU:1')") == 3, done.stdout + done.stderr
    assert "parameters=40" in done.stdout


def test_recurrent_layers_off_cudnn_are_named_with_their_argument():
    stack = [
        layers.LSTM(2, dropout=0.1, name="fast"),
        layers.LSTM(2, activation="relu", recurrent_dropout=0.2, name="slow"),
        layers.GRU(2, reset_after=False, name="old"),
        layers.RNN(layers.LSTMCell(2), name="bare"),
        layers.Bidirectional(layers.LSTM(2, use_bias=False, name="both")),
        layers.SimpleRNN(2),
    ]
    inputs = keras.Input((3, 2))
    model = keras.Model(inputs, [layer(inputs) for layer in stack])
    found = traits(model, "tensorflow")
    assert {note.name: note.arguments for note in found.off_cudnn} == {
        "slow": ("activation='relu'", "recurrent_dropout=0.2"),
        "old": ("reset_after=False",),
        "bare": ("cell=LSTMCell",),
        "forward_both": ("use_bias=False",),
        "backward_both": ("use_bias=False",),
    }
    assert (found.recurrent_layers, found.without_xla) == (6, ())
    assert "old" not in [note.name for note in traits(model, "jax").off_cudnn]


def test_the_main_dtype_policy_and_the_layer_that_turns_xla_off():
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            layers.RandomRotation(0.1, name="spin"),
            layers.Dense(16, dtype=keras.mixed_precision.Policy("mixed_float16")),
            layers.Dense(1),
        ]
    )
    found = traits(model, BACKEND)
    assert found.dtype_policy == "mixed_float16"
    assert found.without_xla == (() if KERAS2 else (LayerNote("spin", "RandomRotation"),))


def test_layer_names_stay_text_in_tensorboard():
    name = "<b>x</b> | *y* [z](#a) `q`\n# h"
    placement = Placement(False, layers=(LayerPlacement(name, "Dense", 1234, ("CPU:0",)),))
    devices = Devices("Training on CPU", placement, host_ops=(OpTime("_Recv_", 1.5),))
    html = markdown_to_safe_html(placement_markdown(devices))
    assert not any(tag in html for tag in ("<b>", "<em>", "<a ", "<code>", "<h1>"))
    assert (html.count("<td>"), html.count("<table>")) == (4 + 6 + 2, 3)
    assert "1,234" in html and "unavailable" in html
