"""No code of the user's runs unguarded, and none reaches a server unless that is allowed."""

import json
import os
import socket
import subprocess
import sys
import threading
import venv
from pathlib import Path

import pytest

from keras_gpuwatch.tune.contain import kernel
from keras_gpuwatch.tune.contain.python_command import up_to_python
from tests.support.commands import MODES
from tests.tune.contain.running import on_linux, on_posix, received, told_by, trying

RUNS = "print('the script ran'); open('model', 'w').write('trial')"
# It hands its words and its environment to a service, as `srun` does, and waits for the task.
LAUNCHER = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", {port})) as connection:
    connection.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\\n")
    connection.recv(1)
"""


@on_posix
@pytest.mark.parametrize("mode", MODES)
def test_a_python_without_the_package_runs_nothing(mode):
    venv.create("other")
    told = told_by(trying(RUNS, mode=mode, command=["other/bin/python", "train.py"]))
    assert "Install keras-gpuwatch in that Python" in told
    assert "the script ran" not in told
    assert told.count("only Python's own hooks") == (mode == "hooks")


@on_posix
def test_with_hooks_alone_no_other_program_runs():
    Path("model").write_text("the user's")
    told = told_by(trying(None, mode="hooks", command=["sh", "-c", "rm model"]))
    assert "must begin with a Python" in told
    script = """
import concurrent.futures, os, platform, subprocess, sys
platform.processor()
removes = [sys.executable, "-S", "-c", "import os; os.remove('model')"]
with concurrent.futures.ThreadPoolExecutor() as pool:
    for done in (pool.submit(os.system, "rm model"), pool.submit(subprocess.run, removes)):
        print(type(done.exception()).__name__)
raise SystemExit(1)
"""
    told = told_by(trying(script, mode="hooks"))
    assert told.count("PermissionError") == 2
    assert "Stopped the program `rm model`" in told
    assert "uname" not in told
    assert Path("model").read_text() == "the user's"


@on_linux
@pytest.mark.parametrize("command", [["./srun", sys.executable, "train.py"], ["sh", "run.sh"]])
def test_a_script_that_a_service_would_start_is_not_run(command, server):
    Path("srun.py").write_text(LAUNCHER.format(port=server.getsockname()[1]))
    Path("srun").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S srun.py "$@"\n')
    Path("srun").chmod(0o755)
    Path("run.sh").write_text(f'./srun "{sys.executable}" train.py\n')
    server.settimeout(60)
    tasks = []

    def serve():
        with server.accept()[0] as connection, connection.makefile() as lines:
            words, environment = json.loads(lines.readline())
            tasks.append(subprocess.run(words, env=environment, capture_output=True))

    service = threading.Thread(target=serve)
    service.start()
    told = told_by(trying(RUNS, "--allow-network", command=command))
    service.join()
    assert "srun keras-gpuwatch try" in told
    assert [(task.returncode, task.stdout) for task in tasks] == [(1, b"")]
    assert not os.path.exists("model")


@on_linux
def test_only_a_guarded_python_may_reach_a_service_on_this_machine():
    """`docker run` in a shell script would start the script where nothing of ours runs."""
    connects = "import socket; socket.socket(socket.AF_UNIX).connect('service'); print('reached')"
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("service")
        service.listen()
        unguarded = ["sh", "-c", f'"{sys.executable}" -S train.py']
        told = told_by(trying(connects, "--allow-network", command=unguarded))
        assert "reached\n" not in told
        assert "Put a launcher in front" in told
        assert "reached\n" in told_by(trying(connects, "--allow-network"))


@pytest.mark.parametrize("mode", MODES)
def test_the_network_is_closed_from_the_start_but_for_the_scripts_own_servers(mode, server):
    script = f"""
import os, socket
print("switches", os.environ["WANDB_MODE"], os.environ.get("HF_HUB_OFFLINE"))
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
    print("reached its own")
socket.create_connection({server.getsockname()}).sendall(b"delete")
"""
    told = told_by(trying(script, mode=mode, HF_HUB_OFFLINE="0"))
    assert "switches disabled 1\nreached its own" in told
    assert (
        f"{server.getsockname()[1]} (train.py:7). If that only reads data, add `--allow-network`"
        in told
    )
    assert received(server) == []
    told = told_by(trying(script, "--allow-network", mode=mode, HF_HUB_OFFLINE="0"))
    assert "switches disabled 0" in told
    assert received(server) == [b"delete"]


@on_linux
def test_a_filter_whose_calls_cannot_be_read_is_not_used(monkeypatch):
    def forbidden(*_):
        raise PermissionError

    assert kernel.is_available()
    monkeypatch.setattr(kernel, "_effects_of", forbidden)
    assert not kernel.is_available()


@on_linux
@pytest.mark.parametrize("has_device", [False, True])
def test_the_gpus_driver_is_loaded_before_the_filter_would_stop_that(has_device, monkeypatch):
    Path("nvidia-modprobe").write_text('#!/bin/sh\necho "$@" > called\n')
    Path("nvidia-modprobe").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setattr(kernel, "_GPU_DRIVER", ".")
    monkeypatch.setattr(kernel, "_GPU_DEVICE", "." if has_device else "missing")
    kernel.load_gpu_driver()
    assert os.path.exists("called") != has_device


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3.11 -u -X dev train.py -S", ([], ["python3.11", "-u", "-X", "dev"])),
        ("python -Sum package.train", ([], ["python", "-S", "-u"])),
        ("uv run --python python3 python t.py", (["uv", "run", "--python", "python3"], ["python"])),
        ("make train", None),
    ],
)
def test_the_python_in_a_command_is_found(line, expected):
    assert up_to_python(line.split()) == expected
