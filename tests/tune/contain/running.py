"""Runs `try` on scripts that never import Keras, which takes about a second."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from keras_gpuwatch.tune.contain.neighbours import KEEPER_MARK
from tests.support.commands import start

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or programs")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's part")
IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
# Without its capabilities, root is bound by modes as any user is.
AS_ORDINARY_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if IS_ROOT else []
WAIT = "\nimport os, sys; print('waiting', os.getpid(), flush=True); sys.stdin.readline()\n"


def trying(script, *words, **options):
    """Start `try` on `script`, as train.py in the working folder. None keeps the one there."""
    if script is not None:
        Path("train.py").write_text(script, encoding="utf-8")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        return start("try", *words, PYTHONUNBUFFERED="1", **options)
    finally:
        signal.signal(signal.SIGINT, earlier)


def told_by(process):
    """Let a script that waits go on, and return the rest of the standard error."""
    told = process.communicate("\n", timeout=120)[1]
    assert process.returncode == 2, told  # it reached no fit
    assert "keeper.py" not in told
    return told


def recover(**options):
    """Run the next `try` here, on a script that does nothing."""
    return told_by(start("try", command=[sys.executable, "-c", "pass"], **options))


def wait_for(process, words="waiting"):
    """Return the first line of standard error that has those words."""
    seen = []
    for line in process.stderr:
        seen.append(line)
        if words in line:
            return line
    raise AssertionError("".join(seen))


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
