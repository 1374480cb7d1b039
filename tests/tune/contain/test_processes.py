"""Nothing after the fit runs in any process, and nothing leaves the machine during the trials."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import MODES, by_id, finish, folder_state, run_json, start
from tests.support.waiting import within
from tests.tune.contain.running import on_linux, on_posix, received

pytestmark = pytest.mark.fit

START = """
import atexit, os, socket, subprocess, time
from tests.support.stack import *
model = small_model()
"""


@on_linux
def test_a_launcher_never_goes_on_even_after_a_crash(server):
    """What it did next would be undone, so it reports to a server."""
    script = """
class Fragile(keras.layers.Layer):
    def call(self, x):
        if x.shape[0] == 32:
            os.kill(os.getpid(), 9)
        return x
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), Fragile()])
model.compile("sgd", "mse", run_eagerly=True)
model.fit(*arrays(8), batch_size=8)
"""
    Path("train.py").write_text(START + script)
    publish = f"import socket; socket.create_connection({server.getsockname()}).send(b'published')"
    Path("run.sh").write_text(
        f'"{sys.executable}" train.py\n"{sys.executable}" -I -c "{publish}"\n'
    )
    words = "try", "--only=batch_size,prefetch", "--allow-network"
    result = run_json(*words, command=["sh", "run.sh"])
    assert by_id(result)["batch_size"]["note"].startswith("It crashed")
    assert received(server) == []


@pytest.mark.parametrize("mode", MODES)
def test_a_callback_that_reaches_outside_is_stopped_and_named(mode, server):
    script = f"""
class Posts(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        socket.create_connection({server.getsockname()}).sendall(b"loss")
class Runs(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        subprocess.run(["publish", "now"])
model.fit(Batches(8, 0.01), epochs=3, callbacks=[Posts(), Runs()])
"""
    Path("train.py").write_text(START + script)
    result = run_json("try", "--only=ready_batches", "--seconds=10", mode=mode)
    notes = " ".join(result["notes"])
    assert by_id(result)["ready_batches"]["outcome"] == "faster"
    assert received(server) == []
    assert f"Stopped a connection to 127.0.0.1:{server.getsockname()[1]} (train.py:8)" in notes
    assert "Stopped the program `publish now` (train.py:11)" in notes
    assert all(f"`{name}` failed" in notes for name in ("Posts", "Runs"))


def test_a_loader_may_use_the_network_only_if_that_is_allowed(server):
    script = f"""
class Remote(Batches):
    def __getitem__(self, index):
        socket.socket(type=socket.SOCK_DGRAM).connect({server.getsockname()})
        return super().__getitem__(index)
model.fit(Remote(8))
"""
    Path("train.py").write_text(START + script)
    assert "`--allow-network`" in finish(start("try"), 2)[1]
    assert run_json("try", "--allow-network", "--only=prefetch", "--seconds=3")["baseline"][
        "step_ms"
    ]


def test_workers_are_not_spawned_from_a_script_with_no_guard():
    script = """
import multiprocessing
multiprocessing.set_start_method("spawn", force=True)
class HoldsTheGil(Batches):
    def __getitem__(self, index):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            sum(range(500))
        return super().__getitem__(index)
print("the top ran", flush=True)
model.fit(HoldsTheGil(30), epochs=2)
model.save_weights("best.weights.h5")
"""
    Path("train.py").write_text(START + script)
    before = folder_state()
    written, told = finish(start("try", "--json", "--only=loader_workers", "--seconds=20"))
    trial = by_id(json.loads(written))["loader_workers"]
    assert trial["outcome"] != "failed"
    assert "use_multiprocessing" not in trial["change"]
    assert (told.count("the top ran"), folder_state()) == (1, before)


@on_posix
def test_ctrl_c_prints_what_is_known_and_ends_the_script():
    script = """
print("pid", os.getpid(), flush=True)
atexit.register(print, "at exit")
model.fit(Batches(50, 0.02), epochs=2)
"""
    Path("train.py").write_text(START + script)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    process = start("try", "--json", "--only=loader_workers")
    signal.signal(signal.SIGINT, earlier)
    pid = int(next(line for line in process.stderr if line.startswith("pid")).split()[1])
    assert any("trial 1 of 1" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    written, told = finish(process, 130)
    assert by_id(json.loads(written))["loader_workers"]["note"] == "Interrupted."
    assert "at exit" not in told
    assert within(5, lambda: not psutil.pid_exists(pid))


def test_a_download_is_kept_and_listed(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    script = f"""
Path({str(cache / "data.npz")!r}).write_text("downloaded")
Path("run.lock").touch()
model.fit(Batches(8))
"""
    Path("train.py").write_text(START + script)
    result = run_json("try", "--only=prefetch", "--seconds=2", XDG_CACHE_HOME=str(cache))
    assert (cache / "data.npz").read_text() == "downloaded"
    assert "data.npz" in " ".join(result["notes"])
    assert not Path("run.lock").exists()
