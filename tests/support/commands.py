"""Runs `keras-gpuwatch try` and `verify` on scripts, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.stack import script_env

# The first is what Linux does. The second is all that Windows and macOS have.
MODES = ["kernel", "hooks"] if sys.platform == "linux" else ["hooks"]
_WITHOUT_KERNEL = """
import sys
from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.tune.contain import kernel
kernel._install_filter = lambda: None
sys.exit(main())
"""


def start(*words, mode="kernel", command=None, user=(), **variables):
    program = ["-m", "keras_gpuwatch"] if mode == "kernel" else ["-c", _WITHOUT_KERNEL]
    return subprocess.Popen(
        [*user, sys.executable, *program, *words, "--", *(command or [sys.executable, "train.py"])],
        env=script_env(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, status=0):
    """Return its standard output and its standard error."""
    written, told = process.communicate(timeout=580)
    assert status is None or process.returncode == status, told + written
    return written, told


def run_json(*words, status=0, **options):
    return json.loads(finish(start(words[0], "--json", *words[1:], **options), status)[0])


def by_id(result):
    return {trial["id"]: trial for trial in result["trials"]}


def folder_state(root="."):
    """Every name below `root`, with its bytes, mode and time. Our reports are left out."""
    found = {}
    for path in Path(root).rglob("*"):
        if not {"logs", "__pycache__"} & set(path.relative_to(root).parts):
            status = path.lstat()
            if path.is_symlink():
                found[str(path)] = os.readlink(path)
            elif path.is_file():
                found[str(path)] = path.read_bytes(), status.st_mode, status.st_mtime_ns
            else:
                found[str(path)] = status.st_mode
    return found


def git(*words):
    identity = (
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "core.autocrlf=false",
    )
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout
