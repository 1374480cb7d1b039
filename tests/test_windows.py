"""What a user on Windows does. `bash .ci/stack windows` runs these under Wine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from keras_gpuwatch import load_report, try_changes
from tests.support.commands import by_id, finish, folder_state, run_json, start
from tests.support.stack import arrays, small_model

pytestmark = [pytest.mark.fit, pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")]

# It has no `__main__` guard, clears its output folder, and keeps a log open.
SCRIPT = """\
import shutil, time
import numpy as np
from tensorflow import keras

shutil.rmtree("out")
log = open("run.log", "a")
print("the top ran", file=log, flush=True)
x = np.random.default_rng(0).random((160, 4), "float32")

class Photos(keras.utils.Sequence):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        time.sleep(0.05)
        rows = x[8 * index : 8 * index + 8]
        return rows, rows[:, :1]

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(Photos(), epochs=200, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("best.h5")])
model.save("final.h5")
""".replace("\n", "\r\n")


@pytest.fixture
def folder():
    Path("out").mkdir()
    for name in ("out/é.txt", "run.log", "best.h5", "final.h5"):
        Path(name).write_text("a week of training")
    Path("train.py").write_bytes(SCRIPT.encode())
    return folder_state()


def test_the_flag_names_a_slow_loader(folder, monkeypatch):
    Path("train.py").write_text(SCRIPT.replace("epochs=200", "epochs=3"))
    monkeypatch.setenv("KERAS_GPUWATCH", "1")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True)
    assert (done.returncode, b"== keras-gpuwatch" in done.stdout + done.stderr) == (0, True)
    report = load_report("logs")
    assert (report.verdict, report.steps) == ("input_bound", 60)
    assert not any("sleeps" in finding.summary for finding in report.findings)


def test_doctor_says_why_there_is_no_gpu():
    words = [sys.executable, "-m", "keras_gpuwatch", "doctor", "--json"]
    done = subprocess.run(words, capture_output=True)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["will_use_gpu"]) == (0, False)
    assert "2.10" in json.dumps(answer["facts"])


def test_fix_writes_a_verified_patch_and_touches_nothing_else(folder):
    result = run_json("try", "--fix", "--only=loader_workers", "--seconds=45")
    trials, edited = by_id(result), Path("train.py").read_bytes()
    assert trials["loader_workers"]["outcome"] == "faster"
    assert result["verified"]["training"] in ("identical", "equivalent"), result["notes"]
    assert b"workers=" in edited
    assert b"use_multiprocessing" not in edited
    assert edited.count(b"\n") == edited.count(b"\r\n")
    now = folder_state()
    assert now.pop("train.py.orig")[0] == folder["train.py"][0]
    assert {**now, "train.py": None} == {**folder, "train.py": None}


def test_xla_can_be_tried_on_keras_2_10():
    results = try_changes(small_model(), *arrays(20), only="jit_compile", seconds=30)
    (trial,) = results.trials.trials
    assert trial.outcome != "failed", trial.note
    assert "jit_compile=True" in trial.change


def test_verify_finds_another_learning_rate(folder):
    Path("new.py").write_text(SCRIPT.replace('"sgd"', "keras.optimizers.SGD(0.5)"))
    before = folder_state()
    words = "verify", "--before", "train.py", "--seconds=8"
    written, _ = finish(start(*words, command=[sys.executable, "new.py"]), 1)
    assert "The learning rate is 0.5, where it was 0.01." in written
    assert folder_state() == before
