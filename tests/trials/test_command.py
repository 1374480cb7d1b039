"""`keras-gpuwatch try`, on real scripts."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.stack import script_env
from tests.support.waiting import within

START = """
import atexit, os, time
from tests.support.stack import *
print("before the fit")
Path("pid").write_text(str(os.getpid()))
atexit.register(Path("at exit").touch)
model = small_model()
"""


def start(script, *options, beginning=START):
    Path("train.py").write_text(beginning + script)
    command = [sys.executable, "-m", "keras_gpuwatch", "try", *options, "--"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, sys.executable, "train.py"], env=script_env(), **pipes)


def outcomes(process, status=0):
    written, told = process.communicate(timeout=240)
    assert process.returncode == status, told
    return {trial["id"]: trial for trial in json.loads(written)["trials"]}


def names_here():
    return {path.name for path in Path().iterdir()} - {"train.py", "pid", "logs"}


@pytest.mark.fit
def test_a_costly_callback_is_timed_and_nothing_of_the_users_is_written():
    script = """
class Nap(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.03)

class Diary(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        Path("diary").write_text("")

model.fit(Batches(3), verbose=0)
saving = keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)
try:
    model.fit(Batches(8), epochs=9, callbacks=[Nap(), Diary(), saving])
finally:
    Path("after").touch()
"""
    options = "--json", "--fit", "2", "--seconds", "9", "--only", "without_callback"
    trial = outcomes(start(script, *options))["without_callback"]
    assert (trial["outcome"], "`Nap`" in trial["change"]) == ("faster", True)
    assert trial["changes_training"]
    assert names_here() == set()


def test_a_hand_written_loop_has_its_batches_tried():
    script = """
from keras_gpuwatch import GPUWatch
data, step = Batches(100, 0.02), model.train_on_batch
if BACKEND == "tensorflow":  # tracing writes temporary files
    import tensorflow as tf
    step = tf.function(lambda x, y: model(x))
with GPUWatch().training(model) as run:
    for x, y in run.batches(data):
        step(x, y)
Path("after").touch()
"""
    trials = outcomes(start(script, "--json", "--seconds=9", "--only=ready_batches,jit_compile"))
    assert [trial["outcome"] for trial in trials.values()] == ["faster", "skipped"]
    assert names_here() == set()


def test_a_loop_that_would_write_is_refused_before_it_does():
    script = """
from keras_gpuwatch import GPUWatch
with GPUWatch().training(model) as run:
    for x, y in run.batches(Batches(100)):
        Path("last step").write_text("")
"""
    process = start(script)
    told = process.communicate(timeout=240)[1]
    assert (process.returncode, "last step, which a trial must not do" in told) == (2, True)
    assert names_here() == set()


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
def test_a_trial_that_crashes_fails_alone_and_ctrl_c_prints_what_is_known():
    script = """
class Fragile(keras.layers.Layer):
    def call(self, x):
        if self.compute_dtype != "float32":
            os.kill(os.getpid(), 9)
        return x

layers = [keras.layers.Dense(8), Fragile(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("sgd", "mse")
model.fit(*arrays(50), batch_size=8)
"""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    process = start(script, "--json", "--only", "mixed_precision,batch_size")
    signal.signal(signal.SIGINT, earlier)
    assert any("trial 2 of 2" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    crashed, interrupted = outcomes(process, status=130).values()
    assert (crashed["outcome"], "signal 9" in crashed["note"]) == ("failed", True)
    assert (interrupted["outcome"], interrupted["note"]) == ("skipped", "Interrupted.")
    assert within(5, lambda: not psutil.pid_exists(int(Path("pid").read_text())))


@pytest.mark.parametrize(
    ("beginning", "script", "words"),
    [
        ("", "raise KeyError('planted')", ["KeyError: 'planted'", "before it reached its fit"]),
        ("", "pass", ["without reaching a fit"]),
        (START, "model.fit(np.ones((8, 5)), np.ones(8))", ["ValueError", "fit failed as it is"]),
    ],
    ids=["fails", "no fit", "its fit fails"],
)
def test_a_command_that_gives_no_baseline(beginning, script, words):
    process = start(script, beginning=beginning)
    written, told = process.communicate(timeout=240)
    assert (process.returncode, written) == (2, "")
    assert all(part in told for part in words)
