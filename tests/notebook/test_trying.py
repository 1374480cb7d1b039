"""`%%gpuwatch try` in a real kernel, which then runs the cell that it adds."""

import os

import pytest

from tests.support.stack import BACKEND, script_env

manager = pytest.importorskip("jupyter_client.manager")
pytestmark = pytest.mark.fit

SET_UP = """
from tests.support.stack import *

class Counting(keras.callbacks.Callback):
    epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        Counting.epochs += 1

def build():
    made = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    made.compile("adam", "mse")
    return made

def state():
    values = [*model.weights, *model.optimizer.variables]
    return [np.array(value).tolist() for value in values], Counting.epochs

def steps():
    return int(np.array(model.optimizer.iterations))
"""


class Cell:
    """What running a cell gave."""

    def __init__(self, client, source):
        self.panels, self.printed = [], ""
        reply = client.execute_interactive(source, output_hook=self._take, timeout=200)["content"]
        self.has_failed = reply["status"] != "ok"
        self.added = [item for item in reply.get("payload", ()) if "replace" in item]
        self.printed += str(reply.get("evalue", ""))

    def _take(self, message):
        self.printed += message["content"].get("text", "")
        if message["msg_type"].endswith("display_data"):
            self.panels.append(message["content"])

    @property
    def answer(self):
        assert not self.has_failed, self.printed
        return self.panels[-1]["data"]["text/plain"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernel, client = manager.start_new_kernel(cwd=os.fspath(folder), env=script_env())

    def run(source, fails=False):
        cell = Cell(client, source)
        assert cell.has_failed == fails, cell.printed
        return cell

    try:
        run("%load_ext keras_gpuwatch")
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_an_edit_of_an_earlier_compile_comes_with_a_cell_that_keeps_the_optimizer(run):
    run("model = build()\nx, y = arrays(400)\nmodel.fit(x[:40], y[:40], batch_size=4, verbose=0)")
    run("before = state()")
    tried = run(
        "%%gpuwatch try --only steps_per_execution --seconds 40\n%%time\nprint('prepared')\n"
        "history = model.fit(x, y, batch_size=1, epochs=3, callbacks=[Counting()], verbose=0)\n"
        "print('trained')"
    )
    assert tried.printed == "prepared\n"
    run("assert state() == before")
    assert len({panel["transient"]["display_id"] for panel in tried.panels}) == 1
    assert any("Trial 1 of 1" in panel["data"]["text/html"] for panel in tried.panels)
    assert "+++ cell [2]" in tried.answer
    assert '+    made.compile("adam", "mse", steps_per_execution=' in tried.answer
    assert "`Counting` did not run here" in " ".join(tried.answer.split())
    (added,) = tried.added
    assert added["replace"] is False
    assert "steps_per_execution" in added["text"]
    assert run(added["text"]).printed == "trained\n"
    run("assert (steps(), Counting.epochs) == (10 + 3 * 3200, 3), steps()")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
def test_an_edit_of_an_earlier_pipeline_comes_with_a_cell_that_makes_that_again(run):
    run(
        "import tensorflow as tf\n\ndef load(x, y):\n"
        "    nap = tf.numpy_function(lambda: time.sleep(0.005) or np.float32(0), [], tf.float32)\n"
        "    return x, y + tf.reshape(nap, [])"
    )
    run("\n%time data = tf.data.Dataset.from_tensor_slices(arrays(20))\ndata = data.map(load)")
    run("data = data.batch(BATCH)\nmodel = small_model()")
    tried = run(
        "%%gpuwatch try --only parallel_map --seconds 30\nmodel.fit(data, epochs=2, verbose=0)"
    )
    assert "+data = data.map(load, num_parallel_calls=" in tried.answer
    run(tried.added[0]["text"])
    run("assert steps() == 40 and data.element_spec[0].shape.rank == 2")


def test_what_cannot_be_tried_is_said_and_later_fits_train(run):
    run("model = small_model()\nonce = iter([arrays(1)] * 3)")
    for source, why in {
        "%%gpuwatch try\nx = 1": "ran to its end without a fit",
        "%%gpuwatch tyr\nx = 1": "Write: %%gpuwatch try [--seconds N]",
        "%%gpuwatch try --only cach\nx = 1": "no trial 'cach'",
        "%%gpuwatch try\nmissing.fit()": "'missing' is not defined",
        "%%gpuwatch try\ntry:\n    model.fit(b for b in once)\nexcept:\n    pass": "only once",
    }.items():
        cell = run(source, fails=True)
        assert why in cell.printed
        assert not cell.added
    run("model.fit(*arrays(8), verbose=0)\nassert steps() == 2 and len(list(once)) == 3")
