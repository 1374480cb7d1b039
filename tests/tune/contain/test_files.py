"""What the guard does with particular files, and beside other programs."""

import glob
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from keras_gpuwatch.store import set_aside
from keras_gpuwatch.tune.contain.neighbours import Neighbours
from keras_gpuwatch.tune.contain.vault import COPY_LIMIT
from tests.support.commands import MODES, finish, folder_state, start
from tests.support.waiting import within
from tests.tune.contain.made_up import TOP, made_up, make_project
from tests.tune.contain.running import (
    AS_ORDINARY_USER,
    WAIT,
    keeper_of,
    on_linux,
    on_posix,
    recover,
    told_by,
    trying,
    wait_for,
)

OVERWRITES = "open('model', 'w').write('trial')"


@pytest.mark.fit
@pytest.mark.parametrize("mode", MODES)
def test_a_fit_that_writes_from_everywhere_is_measured_and_leaves_nothing(mode):
    """Before the fit, in an earlier fit, in a callback, in a loader, and in `finally`."""
    draw = random.Random(mode)
    parts = (
        "; ".join(
            line for line in made_up(draw, "hooks", 12) if not re.search("subprocess|system", line)
        )
        for _ in range(4)
    )
    make_project()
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
        time.sleep(0.3)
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
    assert "`Writes` failed" not in written, written
    assert "Take `Writes` out" in written, written
    assert folder_state() == before


def real_run(*words, **options):
    """Start a Python that waits for a line."""
    process = subprocess.Popen([sys.executable, *words], stdin=-1, stdout=-1, **options)
    process.stdout.readline()
    return process


def kill_all(command):
    """As a power cut would."""
    every = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in every:
            action(process)
    command.communicate()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_what_another_program_writes_meanwhile_stays(mode, is_cut_off):
    for name in ("model", "untouched"):
        Path(name).write_text("old")
    script = """
import os
os.mkdir("out")
for name in ("model", "untouched", "out/trial"):
    with open(name, "w") as file:
        file.write("trial")
"""
    command = trying(script + WAIT, mode=mode)
    wait_for(command)
    journal = Path(set_aside.FOLDER, set_aside.JOURNAL)
    assert within(20, lambda: len(re.findall(r'"left": \[\d', journal.read_text())) == 3)
    if is_cut_off:
        kill_all(command)
        assert "may be a trial's" in set_aside.warning()
    for name in ("model", "out/real"):
        Path(name).write_text("a real run's")
    told = recover(mode=mode) if is_cut_off else told_by(command)
    assert (Path("model").read_text(), Path("untouched").read_text()) == ("a real run's", "old")
    assert os.listdir("out") == ["real"]
    assert "another program wrote model meanwhile" in told
    assert "left out, which the script made" in told
    assert ("an earlier run here was killed. Put back untouched." in told) == is_cut_off
    assert [path.read_text() for path in Path("logs/gpuwatch/set-aside").iterdir()] == ["old"]


@on_posix
def test_after_a_power_cut_a_later_model_stays_and_a_copy_of_the_folder_changes_nothing(
    tmp_path_factory, monkeypatch
):
    Path("model").write_text("old")
    command = trying("file = open('model', 'w')" + WAIT)
    wait_for(command)
    kill_all(command)
    Path("model").write_text("trained since")
    os.utime("model", (time.time() + 3600,) * 2)
    copy = tmp_path_factory.mktemp("copy")
    subprocess.run(["cp", "-a", ".", copy], check=True)
    with monkeypatch.context() as patch:
        patch.chdir(copy)
        assert "If this folder is only a copy" in recover()
    assert "another program wrote model" in recover()
    assert Path("model").read_text() == "trained since"


@pytest.mark.parametrize("mode", MODES)
def test_nothing_is_changed_beside_a_real_run(mode):
    Path("model").write_text("the real run's")
    Path("real.py").write_text("print(flush=True); input()")
    with real_run("real.py") as real:
        script = f"import tempfile; tempfile.mkstemp(); print('has a temporary file'); {OVERWRITES}"
        told = told_by(trying(script, mode=mode))
        real.communicate(b"\n")
    assert "has a temporary file" in told
    assert re.search(r"Stopped a change to model.*real.py`\) runs in this folder", told)
    assert Path("model").read_text() == "the real run's"


def test_a_real_run_that_begins_gets_its_files_back_and_a_tool_does_not_count():
    Path("model").write_text("the user's")
    Path("real.py").write_text("print(flush=True); input()")
    with real_run("-c", "print(flush=True); input()") as tool:
        command = trying(OVERWRITES + WAIT)
        wait_for(command)
        assert Path("model").read_text() == "trial"
        with real_run("real.py") as real:
            told = wait_for(command, "began to run in this folder")
            assert Path("model").read_text() == "the user's"
            real.communicate(b"\n")
        tool.communicate(b"\n")
    assert "real.py" in told
    command.communicate()


def test_a_notebooks_kernel_counts_as_a_run_only_while_it_is_busy(monkeypatch):
    Path("ipykernel_launcher.py").write_text("print(flush=True); input()")
    used_s = [0.0]
    monkeypatch.setattr("keras_gpuwatch.tune.contain.processes.cpu_seconds", lambda _: used_s[0])
    with (
        real_run("-c", "print(flush=True); input()") as command,
        real_run("-m", "ipykernel_launcher") as kernel,
    ):
        neighbours = Neighbours(os.path.realpath("."), psutil.Process(command.pid))
        assert not within(0.5, neighbours.real_run)
        used_s[0] = 1000.0
        assert within(10, neighbours.real_run)
        for process in (command, kernel):
            process.communicate(b"\n")


def test_two_commands_share_neither_a_folder_nor_a_file(monkeypatch, tmp_path):
    Path("shared").write_text("the user's")
    script = "open('../shared', 'w').write('trial')"
    for name in "ab":
        os.mkdir(name)
    monkeypatch.chdir("a")
    first = trying(script + WAIT)
    wait_for(first)
    assert "is running in this folder" in recover()
    monkeypatch.chdir("../b")
    assert f"in {tmp_path.resolve() / 'a'} has changed it for now" in told_by(trying(script))
    told_by(first)
    assert Path("../shared").read_text() == "the user's"


def test_a_keeper_on_another_machine_is_not_taken_for_dead_until_it_has_long_been_silent():
    owner = Path(set_aside.FOLDER, "owner")
    owner.parent.mkdir()
    owner.write_text(json.dumps({"host": "node7", "pid": 1, "born": 0}))
    assert "is running in this folder, on node7" in recover()
    os.utime(owner, (time.time() - 600,) * 2)
    assert "is running" not in recover()
    assert not owner.parent.exists()


@on_posix
@pytest.mark.parametrize("mode", MODES)
def test_the_latest_checkpoint_and_the_latest_run_stay_the_latest(mode):
    for name in ("runs/old/model", "runs/new/model", *(f"saved/{n}.h5" for n in (3, 1, 4, 0, 2))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
        time.sleep(0.02)

    def orders():
        times = os.path.getctime, os.path.getmtime
        return [
            sorted(glob.glob(f"{top}/*"), key=key) for top in ("runs", "saved") for key in times
        ]

    before = orders()
    script = "for name in ('saved/0.h5', 'saved/1.h5', 'runs/old/note'): open(name, 'w')"
    assert "Error" not in told_by(trying(script, mode=mode))
    assert orders() == before


@on_posix
@pytest.mark.parametrize("mode", MODES)
def test_an_ordinary_user_may_copy_and_write_in_protected_folders(mode):
    make_project()
    script = """
import shutil
shutil.copytree("locked", "local/locked")
open("locked/data.txt", "w").write("trial")
print("it all worked")
"""
    Path("train.py").write_text(script)
    before = folder_state()
    assert "it all worked" in told_by(trying(None, mode=mode, user=AS_ORDINARY_USER))
    assert folder_state() == before


@on_posix
@pytest.mark.parametrize("mode", MODES)
def test_a_large_file_may_be_read_through_a_map_and_removed_but_not_updated(mode, far):
    path = Path(far or ".", "tokens.bin")
    with path.open("wb") as file:
        file.write(b"abc")
        file.truncate(COPY_LIMIT + 1)
    script = f"""
import numpy as np, os
path = {str(path)!r}
tokens = np.memmap(path, "uint8")
print("read", tokens[0])
for write in ("tokens[0] = 0", "os.write(os.open(path, os.O_RDWR), b'X')"):
    try:
        exec(write)
    except (OSError, ValueError):
        print("refused")
os.remove(path)
raise SystemExit("removed")
"""
    told = told_by(trying(script, mode=mode))
    assert "read 97\nrefused\nrefused\nremoved" in told
    assert "open it in a read-only mode" in told
    with path.open("rb") as file:
        assert (file.read(3), path.stat().st_size) == (b"abc", COPY_LIMIT + 1)


@on_linux
def test_a_database_that_another_program_has_open_is_left_to_it():
    Path("runs.db").write_text("shared")
    with open("runs.db", "r+"):
        told = told_by(trying("open('runs.db', 'r+').write('X')"))
    assert "runs.db, since another program is updating it" in told
    assert Path("runs.db").read_text() == "shared"


@on_linux
@pytest.mark.parametrize("mode", MODES)
def test_shared_memory_and_compiled_code_are_not_journalled(mode, tmp_path_factory):
    cache, segment = tmp_path_factory.mktemp("cuda"), f"/dev/shm/test-{os.urandom(8).hex()}"
    compiled = [str(cache / "kernel"), f"jax/jit_step-{'0' * 64}-cache"]
    os.mkdir("jax")
    script = f"for name in {[segment, *compiled]}: open(name, 'w').close()"
    command = trying(script + WAIT, mode=mode, CUDA_CACHE_PATH=str(cache))
    wait_for(command)
    journal = Path(set_aside.FOLDER, set_aside.JOURNAL).read_text()
    assert os.path.exists(segment)
    told_by(command)
    assert journal == ""
    assert [os.path.exists(name) for name in (segment, *compiled)] == [False, True, True]


@pytest.mark.parametrize("mode", MODES)
def test_no_package_is_installed_or_removed(mode):
    Path("env/site-packages/old").mkdir(parents=True)
    script = """
import subprocess, sys
for change in ("mkdir('env/site-packages/new')", "rename('env/site-packages/old', 'env/gone')"):
    print("status", subprocess.call([sys.executable, "-c", f"import os; os.{change}"]))
raise SystemExit(1)
"""
    told = told_by(trying(script, mode=mode))
    assert told.count("status 1\n") == 2
    assert "other programs use the installed packages too" in told


@on_linux
def test_signals_interrupt_no_change_and_a_long_temporary_folder_works():
    script = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
for _ in range(300):
    os.mkdir("made")
    os.rmdir("made")
signal.setitimer(signal.ITIMER_REAL, 0)
print("it all worked")
"""
    os.mkdir(long := "t" * 100)
    assert "it all worked" in told_by(trying(script, TMPDIR=os.path.abspath(long)))
    assert os.listdir(long) == []


@on_posix
def test_a_keeper_that_is_told_to_end_goes_on_until_the_files_are_back():
    Path("model").write_text("the user's")
    command = trying(OVERWRITES + WAIT)
    wait_for(command)
    keeper_of(command).terminate()
    assert "was killed" not in told_by(command)
    assert Path("model").read_text() == "the user's"
