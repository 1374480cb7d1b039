"""Whatever a script does to files under `try`, and however that ends, the folder is as it was."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from keras_gpuwatch.tune.contain import journal
from keras_gpuwatch.tune.contain.effects import Answer, Effect
from keras_gpuwatch.tune.contain.keeper import keeping
from tests.support.commands import MODES, finish, folder_state, start
from tests.support.waiting import within

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or programs")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's part")

NAMES = ["a.txt", "b.bin", "new", "out", "out/old.txt", "out/deep", "out/deep/é z.txt", "out/new"]
NAMES += ["link", "twin", "runs.zip", "runs.db", "out/deep/more"]
WAYS = [
    "open({0}, 'w').write('new')",
    "held.append(open({0}, 'a')); held[-1].write('more'); held[-1].flush()",
    "file = open({0}, 'r+b'); file.write(b'X'); file.close()",
    "file = open({0}, 'r+b'); mmap.mmap(file.fileno(), 0)[:1] = b'M'",
    "os.write(os.open({0}, os.O_WRONLY | os.O_CREAT | os.O_EXCL), b'lock')",
    "os.truncate({0}, 1)",
    "os.remove({0})",
    "os.replace({0}, {1})",
    "os.renames({0}, {1})",
    "os.makedirs({0})",
    "os.link({0}, {1})",
    "os.symlink({0}, {1})",
    "os.chmod({0}, 0o700)",
    "pathlib.Path({0}).touch()",
    "shutil.rmtree({0})",
    "shutil.copy2({0}, {1})",
    "shutil.copytree({0}, {1}, dirs_exist_ok=True)",
    "shutil.move({0}, {1})",
    "held.append(zipfile.ZipFile('runs.zip', 'a')); held[-1].writestr({0}, 'x')",
    "db = sqlite3.connect('runs.db', 0); db.execute('insert into runs values (2)'); db.commit()",
    "held.append(sqlite3.connect('runs.db', 0)); held[-1].execute('delete from runs')",
    "thread = threading.Thread(target=pathlib.Path({0}).unlink); thread.start(); thread.join()",
    "subprocess.run([sys.executable, '-c', 'import shutil; shutil.rmtree(\"out\")'])",
]
WAYS_PAST_PYTHON = [
    "ctypes.CDLL(None).unlink({0}.encode())",
    "subprocess.run(['rm', '-rf', {0}])",
    "subprocess.run(['cp', '-r', {0}, {1}])",
    "os.system('echo x >> a.txt; mv out moved')",
]
TOP = """
import ctypes, mmap, os, pathlib, shutil, sqlite3, subprocess, sys, threading, time, zipfile
held = []
def attempt(code):
    try:
        exec(code)
    except (OSError, ValueError, RecursionError, sqlite3.Error, zipfile.BadZipFile):
        pass
"""
WAIT = "print('waiting', flush=True); time.sleep(100)"
ENDINGS = {
    "returns": "pass",
    "raises": "raise KeyError",
    "exits": "os._exit(3)",
    "crashes": "os.abort()",
    "is interrupted": WAIT,
    "is killed": WAIT,
}


def make_folder():
    Path("out/deep").mkdir(parents=True)
    for name in ("a.txt", "b.bin", "out/old.txt", "out/deep/é z.txt"):
        Path(name).write_text(f"the user's {name}", encoding="utf-8")
    os.link("a.txt", "twin")
    if sys.platform != "win32":
        os.symlink("b.bin", "link")
    with zipfile.ZipFile("runs.zip", "w") as archive:
        archive.writestr("run1", "0.5")
    database = sqlite3.connect("runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()


def made_up(draw, mode, count):
    ways = WAYS + (WAYS_PAST_PYTHON if mode == "kernel" else [])
    steps = (draw.choice(ways).format(*map(ascii, draw.sample(NAMES, 2))) for _ in range(count))
    return [f"attempt({step!r})" for step in steps]


def wait_for(process, words="waiting"):
    assert any(words in line for line in process.stderr)


def recover(mode="kernel"):
    """Start the next `try` here, on a script that does nothing."""
    return finish(start("try", mode=mode, command=[sys.executable, "-c", "pass"]), 2)[1]


@on_posix
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(12))
def test_a_made_up_script_leaves_the_folder_as_it_was(seed, mode):
    draw, ending = random.Random(seed), list(ENDINGS)[seed % len(ENDINGS)]
    make_folder()
    lines = [TOP, *made_up(draw, mode, 40), "pathlib.Path('it ran').touch()", "print('it ran')"]
    Path("train.py").write_text("\n".join([*lines, ENDINGS[ending]]))
    before = folder_state()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    process = start("try", mode=mode, PYTHONUNBUFFERED="1")
    signal.signal(signal.SIGINT, earlier)
    wait_for(process, "it ran")
    if ENDINGS[ending] == WAIT:
        assert folder_state() != before
        process.send_signal(signal.SIGINT if ending == "is interrupted" else signal.SIGKILL)
    finish(process, status=-9 if ending == "is killed" else 2)
    if ending == "is killed":
        assert "an earlier run here was killed" in recover(mode)
    assert folder_state() == before


@pytest.mark.fit
@pytest.mark.parametrize("mode", MODES)
def test_a_fit_that_writes_from_everywhere_is_measured_and_leaves_nothing(mode):
    """Before the fit, in an earlier fit, in a callback, in a loader, and in `finally`."""
    draw = random.Random(mode)
    parts = (
        "; ".join(one for one in made_up(draw, "hooks", 12) if "subprocess" not in one)
        for _ in range(4)
    )
    make_folder()
    Path("train.py").write_text(
        TOP
        + """
from tests.support.stack import *
import h5py
{}
def native(name):
    with h5py.File("kept.h5", "a") as file:
        file[os.urandom(4).hex()] = [1]
    model.save_weights("kept.weights.h5")
    if BACKEND == "tensorflow":
        import tensorflow as tf
        tf.io.gfile.makedirs("made/by/tf")
        tf.io.write_file("kept.txt", "new")
        tf.io.gfile.copy("kept.txt", "made/copy", overwrite=True)
        tf.io.gfile.rename("made/copy", "kept.record", overwrite=True)
        with tf.io.TFRecordWriter("kept.record") as writer:
            writer.write(b"x")
        tf.train.Checkpoint(step=tf.Variable(1)).save("checkpoints/ckpt")
        with tf.summary.create_file_writer("board").as_default():
            tf.summary.scalar("x", 1.0, step=0)
        list(tf.data.Dataset.range(3).cache("cached"))
        tf.io.gfile.rmtree("made")
    if BACKEND == "torch":
        import torch
        torch.save(torch.ones(1), "kept.txt")
class Writes(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        {}
        native("during")
class Loader(Batches):
    def on_epoch_end(self):
        {}
model = small_model()
native("before")
model.fit(Batches(2), verbose=0, callbacks=[keras.callbacks.CSVLogger("kept.txt")])
try:
    model.fit(Loader(8), epochs=3, callbacks=[Writes(), keras.callbacks.CSVLogger("kept.txt")])
finally:
    {}
""".format(*parts)
    )
    Path("checkpoints").mkdir()
    for name in ("kept.txt", "kept.record", "kept.weights.h5", "checkpoints/ckpt-1.index"):
        Path(name).write_text("a week of training")
    before = folder_state()
    written, _ = finish(
        start("try", "--fit=2", "--seconds=12", "--only=without_callback", mode=mode)
    )
    assert "without_callback       faster" in written
    assert "Take `Writes` out" in written
    assert folder_state() == before


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_killed", [False, True])
def test_what_a_real_run_writes_meanwhile_stays(mode, is_killed):
    for name in ("model", "untouched", "history"):
        Path(name).write_text("old")
    script = """
import os, time
os.mkdir("out")
for name in ("model", "untouched", "out/trial"):
    with open(name, "w") as file:
        file.write("trial")
os.remove("history")
time.sleep(1)
print("waiting", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
"""
    Path("train.py").write_text(script)
    with open("history" if sys.platform != "win32" else "other", "a") as real_log:
        process = start("try", mode=mode)
        wait_for(process)
        if is_killed:
            process.kill()
            finish(process, None)
        real_log.write(" and real")
    for name in ("model", "out/real", "go"):
        Path(name).write_text("real")
    told = recover(mode) if is_killed else finish(process, 2)[1]
    texts = {name: Path(name).read_text() for name in ("model", "untouched", "out/real")}
    assert texts == {"model": "real", "untouched": "old", "out/real": "real"}
    assert Path("history").read_text() == ("old" if sys.platform == "win32" else "old and real")
    assert os.listdir("out") == ["real"]
    assert "another program wrote model meanwhile" in told
    assert [path.read_text() for path in Path("logs/gpuwatch/set-aside").iterdir()] == ["old"]


@on_linux
def test_the_script_ends_with_a_command_that_is_killed():
    Path("train.py").write_text(
        "import os, time; print('waiting', os.getpid(), flush=True); time.sleep(99)"
    )
    process = start("try")
    pid = next(line for line in process.stderr if "waiting" in line).split()[1]
    process.kill()
    finish(process, None)
    assert within(10, lambda: not os.path.exists(f"/proc/{pid}/cwd"))


def test_two_commands_do_not_share_a_folder():
    Path("train.py").write_text("import time; print('waiting', flush=True); time.sleep(99)")
    first = start("try")
    wait_for(first)
    assert "is running in this folder" in recover()
    first.terminate()
    finish(first, None)


def test_a_file_too_large_to_set_aside_is_not_opened_for_update(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "COPY_LIMIT", 3)
    Path("huge.h5").write_text("too large")
    path = str(Path("huge.h5").resolve())
    with keeping(str(tmp_path / "scratch"), allow_network=False) as keeper:
        assert (
            keeper.decide(Effect("write", path, flags=os.O_RDWR, place="a.py:3")) is Answer.REFUSE
        )
        assert keeper.decide(Effect("remove", path)) is Answer.ALLOW
        os.remove(path)
    assert Path(path).read_text() == "too large"
    assert "huge.h5" in keeper.notes()[0]
    assert "too large to set aside (a.py:3)" in keeper.notes()[0]


@on_linux
def test_a_database_that_a_real_run_has_open_is_left_to_it():
    Path("runs.db").write_text("shared")
    Path("train.py").write_text("open('runs.db', 'r+').write('X')")
    holder = "file = open('runs.db', 'r+'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=-1, stdout=-1) as real_run:
        real_run.stdout.readline()
        told = finish(start("try"), 2)[1]
        real_run.communicate(b"\n")
    assert "runs.db, which cannot be undone: another program is updating it" in told
    assert Path("runs.db").read_text() == "shared"
