"""`keras-gpuwatch try` on real scripts: its plan, its patch and its refusals."""

import subprocess
import sys
from pathlib import Path

import pytest

from keras_gpuwatch import load_report
from tests.support.commands import by_id, finish, folder_state, git, run_json, start
from tests.support.stack import BACKEND, KERAS2, script_env

START = """\
import time
from tests.support.stack import *
model = small_model()
"""
SLOW_LOADER = f"""{START}
def fetch():
    time.sleep(0.04)  # the slow line

class Remote(Batches):
    def __getitem__(self, index):
        fetch()
        return super().__getitem__(index)

data = Remote(40)
# Train.
model.fit(data, epochs=200, verbose=0)
"""


@pytest.mark.fit
def test_fix_writes_a_verified_patch_and_then_finds_nothing_more():
    Path("train.py").write_bytes(original := SLOW_LOADER.replace("\n", "\r\n").encode())
    result = run_json("try", "--fix", "--only=loader_workers", "--seconds=40")
    verified, edited = result["verified"], Path("train.py").read_bytes()
    assert {result["best"]["training"], verified["training"]} <= {"identical", "equivalent"}
    assert verified["before_s"] > 320 > 1.5 * verified["after_s"]
    assert b"workers" in edited
    assert edited.count(b"\n") == edited.count(b"\r\n")
    assert (result["written"], Path("train.py.orig").read_bytes()) == (["train.py"], original)
    slowest = result["slow_lines"][0]
    assert (slowest["file"], slowest["line"]) == ("train.py", 6)
    assert slowest["text"] == "time.sleep(0.04)  # the slow line"
    assert load_report("logs").trials.patch == result["patch"]
    again = run_json("try", "--fix", "--only=loader_workers", "--seconds=8")
    assert (again["patch"], Path("train.py").read_bytes()) == (None, edited)


@pytest.mark.fit
@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
def test_diff_prints_only_a_patch_that_git_applies():
    script = """\
import tensorflow as tf

def load(x, y):
    nap = tf.numpy_function(lambda: time.sleep(0.004) or np.float32(0), [], tf.float32)
    return x, y + tf.reshape(nap, [])

def augment(x, y):
    return x + tf.random.normal(tf.shape(x), stddev=0.01), y

data = (
    tf.data.Dataset.from_tensor_slices(arrays(30))
    .shuffle(240)
    .map(load)
    .map(augment)
    .batch(BATCH)
)
model.fit(data, epochs=300, verbose=0)
"""
    Path("train.py").write_text(START + script)
    before = folder_state()
    patch, told = finish(start("try", "--diff", "--only=cache", "--seconds=40"))
    assert (folder_state(), "It trains the same (" in told) == (before, True)
    Path("patch").write_text(patch)
    git("apply", "patch")
    assert (
        "    .map(load)\n    .cache().shuffle(240)\n    .map(augment)\n"
        in Path("train.py").read_text()
    )


def test_a_hand_written_loop_has_its_batches_tried_across_its_breaks():
    script = """
from keras_gpuwatch import GPUWatch
data = Batches(100, 0.02)
with GPUWatch().training(model) as run:
    for epoch in range(10**6):
        for step, (x, y) in enumerate(run.batches(data)):
            model(x)
            if step == 30:
                break
        Path("checkpoint").touch()
"""
    Path("train.py").write_text(START + script)
    trials = by_id(run_json("try", "--seconds=12", "--only=ready_batches,jit_compile"))
    assert [trial["outcome"] for trial in trials.values()] == ["faster", "skipped"]
    assert not Path("checkpoint").exists()


@pytest.mark.fit
def test_on_cpu_runs_the_script_again_with_the_gpu_hidden():
    """This machine's stand-in for a GPU is a loader that is slow only once that is hidden."""
    script = """
from keras_gpuwatch.diagnosis.changes import model as changes
changes.is_on_gpu = lambda report: True
model.fit(Batches(10, 0.05 if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1" else 0.01), epochs=4)
"""
    Path("train.py").write_text(START + script)
    launcher = "from keras_gpuwatch.diagnosis.changes import model; model.is_on_gpu = bool; "
    launcher += "from keras_gpuwatch.commands.cli import main; main()"
    words = ["try", "--only=on_cpu", "--seconds=20", "--", sys.executable, "train.py"]
    done = subprocess.run(
        [sys.executable, "-c", launcher, *words], env=script_env(), capture_output=True, text=True
    )
    assert "on_cpu slower" in " ".join(done.stdout.split()), done.stderr
    assert "times as fast as the CPU" in done.stdout


@pytest.mark.fit
@pytest.mark.skipif(not KERAS2, reason="needs tf_keras")
def test_a_script_that_imports_tf_keras_beside_keras_3(monkeypatch):
    script = """
import keras as keras3, numpy as np, tf_keras as keras
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((3200, 8)), np.ones((3200, 1)), epochs=2, verbose=0)
"""
    Path("train.py").write_text(script)
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    trials = by_id(run_json("try", "--seconds=15", "--only=steps_per_execution,mixed_precision"))
    assert trials["steps_per_execution"]["outcome"] == "faster"
    assert trials["mixed_precision"]["speedup"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raise KeyError('planted')", ["KeyError: 'planted'", "before it reached its fit"]),
        ("pass", ["without reaching a fit"]),
        (
            f"{START}model.fit(np.ones((8, 5)), np.ones(8))",
            ["ValueError", "the fit in"],
        ),
    ],
    ids=["fails", "no fit", "its fit fails"],
)
def test_a_command_that_gives_no_baseline(script, words):
    Path("train.py").write_text(script)
    written, told = finish(start("try"), 2)
    assert written == ""
    assert all(part in told for part in words)
