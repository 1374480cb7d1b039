"""Runs scripts under the guard alone, with no engine and no Keras, which takes half a second."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from keras_gpuwatch.tune.contain.neighbours import KEEPER_MARK
from tests.support.stack import script_env

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or programs")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's part")
IS_ROOT = sys.platform != "win32" and os.geteuid() == 0
# Without its capabilities, root is bound by modes as any user is.
AS_ORDINARY_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if IS_ROOT else []
WAIT = "\nimport sys; print('waiting', flush=True); sys.stdin.readline()\n"

_DRIVER = """
import json, sys, time
from keras_gpuwatch.tune.contain import guard, kernel
mode, allow_network, *words = sys.argv[1:]
if mode == "hooks":
    kernel._install_filter = lambda: None
try:
    with guard.guarding(allow_network == "True") as guarded:
        with guarded.launch(words, lambda pid: script.reached_keras(pid), shows_output=True) as script:
            while script.poll() is None:
                time.sleep(0.02)
    print(json.dumps({"status": script.poll(), "notes": " ".join(guarded.notes())}))
except guard.CannotContain as refusal:
    print(json.dumps({"refusal": str(refusal)}))
"""
# In place of the engine, a Python of the script only enters the guard.
_NO_ENGINE = """
import os, sys, types
if os.environ.get("KERAS_GPUWATCH_TRY") and not os.environ.get("LACKS_THE_PACKAGE"):
    from keras_gpuwatch.tune.contain.inside import enter
    enter()
"""


def guarded(script, mode="kernel", *, command=None, allow_network=False, user=(), **variables):
    """Start `script` as train.py in the working folder."""
    if script is not None:
        Path("train.py").write_text(script, encoding="utf-8")
    words = command or [sys.executable, "train.py"]
    return subprocess.Popen(
        [*user, sys.executable, "-c", _DRIVER, mode, str(allow_network), *words],
        env=script_env(PYTHONUNBUFFERED="1", **variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def outcome(process):
    """Let a script that waits go on. Return its status and notes or the refusal, and `told`."""
    written, told = process.communicate("\n", timeout=120)
    assert process.returncode == 0, told
    return {**json.loads(written), "told": told}


def wait_for(process, words="waiting"):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if words in line:
            return line
    raise AssertionError("".join(seen) + process.stdout.read())


def keeper_of(process):
    children = psutil.Process(process.pid).children()
    return next(child for child in children if KEEPER_MARK in child.cmdline())


def received(server):
    """Return what each connection so far has sent."""
    found = []
    while True:
        try:
            with server.accept()[0] as connection:
                found.append(connection.recv(100))
        except TimeoutError:
            return found
