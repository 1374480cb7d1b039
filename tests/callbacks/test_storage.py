"""Log folders that are odd, broken or remote, and a process that is killed."""

import contextlib
import errno
import io
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from keras_gpuwatch import GPUWatch, load_report
from keras_gpuwatch.store import files
from keras_gpuwatch.store.folder import RunFolder
from tests.support.fits import at_step, watched
from tests.support.stack import BACKEND, Batches, scalars, script_env
from tests.support.waiting import within

pytestmark = pytest.mark.fit


def test_home_spaces_and_other_letters(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    report = watched(Batches(3), watch=GPUWatch(Path("~/mes données 日本"), profile_steps=2))
    assert load_report(tmp_path / "mes données 日本") == report
    assert Path(report.captures[0].path).is_relative_to(tmp_path)


@pytest.mark.parametrize("fault", ["not a folder", "deleted", errno.ENOSPC, errno.EROFS])
def test_a_broken_folder_costs_one_warning(fault, monkeypatch, caplog):
    def refuse(*args):
        raise OSError(fault, "planted")

    def strike():
        assert within(2, lambda: list(Path("logs").rglob("*tfevents*")))
        if fault == "deleted":
            shutil.rmtree("logs")
        else:
            monkeypatch.setattr(RunFolder, "write_events", refuse)
            monkeypatch.setattr(files, "replace", refuse)

    if fault == "not a folder":
        Path("logs").touch()
    callbacks = [] if fault == "not a folder" else [at_step(2, strike)]
    report = watched(Batches(12), callbacks=callbacks)
    assert (report.steps, report.complete) == (12, True)
    (warning,) = caplog.messages
    assert "Logging to" in warning


def test_a_folder_that_hangs_does_not_stall_the_fit(monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(RunFolder, "write_events", lambda *args: release.wait(30))
    report = watched(Batches(12))
    release.set()
    assert report.steps == 12
    assert report.time_s.watcher < 6
    assert ["slow to write" in message for message in caplog.messages] == [True]


def test_a_remote_folder_goes_through_tensorboards_file_layer(tmp_path, caplog):
    if BACKEND != "tensorflow":
        pytest.importorskip("fsspec")
    url = f"{'ram' if BACKEND == 'tensorflow' else 'memory'}://bucket/{tmp_path.name}"
    report = watched(Batches(4), watch=GPUWatch(url, profile_steps=2, update_freq=1))
    assert caplog.messages == []
    assert not list(tmp_path.iterdir())
    assert load_report(url) == report
    assert files.names_in(report.captures[0].path)
    for name in (name for name in files.names_in(report.run_dir) if "tfevents" in name):
        Path(name).write_bytes(files.read(files.join(report.run_dir, name), 2**20))
    assert len(scalars(".")["step_time/total_ms"]) == 4


class ObjectStore:
    """Like TensorBoard's file layer on a bucket: a file is replaced whole when it is closed."""

    def __init__(self):
        self.files, self.folders, self.uploads = {}, set(), []

    def exists(self, path):
        return path in self.files or path in self.folders

    def makedirs(self, path):
        self.folders.add(path)

    @contextlib.contextmanager
    def GFile(self, path, mode):
        assert mode == "wb"
        yield (buffer := io.BytesIO())
        self.files[path] = buffer.getvalue()
        self.uploads.append(path)


def test_an_object_store_gets_whole_files_seldom_and_loses_no_step(monkeypatch, caplog):
    store = ObjectStore()
    monkeypatch.setattr(files, "_gfile", lambda: contextlib.nullcontext(store))
    watched(Batches(40, 0.1), watch=GPUWatch("made-up://bucket", update_freq=1, profile_steps=0))
    assert caplog.messages == []
    events = [path for path in store.uploads if "tfevents" in path]
    assert len(set(events)) == len(events) <= 3
    assert len(store.uploads) <= 6
    for path in events:
        Path(files.split(path)[1]).write_bytes(store.files[path])
    assert [step for step, _ in scalars(".")["step_time/total_ms"]] == list(range(1, 41))


def test_a_killed_process_leaves_a_recent_report(tmp_path):
    code = """
from tests.support.stack import *
from keras_gpuwatch import GPUWatch
tell = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: print(epoch, flush=True))
small_model().fit(Batches(20, 0.03), epochs=99, callbacks=[GPUWatch(verbose=0), tell], verbose=0)
"""
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=script_env(), stdout=subprocess.PIPE, text=True) as child:
        reached = "5\n" in child.stdout
        child.kill()
    assert reached
    report = load_report("logs")
    assert (report.complete, report.verdict) == (False, "input_bound")
    assert time.time() - next(tmp_path.rglob("report-0001.json")).stat().st_mtime < 10
    assert len(scalars("logs")["step_time/total_ms"]) > 20
