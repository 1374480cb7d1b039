"""Stops the user's code before it writes a file. For the child process: it cannot be undone."""

import contextlib
import functools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import psutil

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.mkdir", "sqlite3.connect")
# These write from native code, where Python sees no file opened.
_NATIVE_WRITERS = {
    "keras": ("Model.save", "Model.save_weights", "Model.export"),
    "tf_keras": ("Model.save", "Model.save_weights", "Model.export"),
    "tensorflow": (
        *("train.Checkpoint.save", "train.Checkpoint.write", "train.CheckpointManager.save"),
        *("saved_model.save", "io.write_file", "io.gfile.GFile.write"),
    ),
    "torch": ("save",),
    "h5py": ("Group.create_dataset",),
    "cv2": ("imwrite",),
}
# Compiling writes these.
_TEMPORARY = ("tmp", "__autograph")
_CACHES = re.compile(r"__pycache__|torchinductor_|\.triton")
_thread = threading.local()


class WouldWrite(BaseException):
    """No `Exception`, so that the user's own handlers let it through."""


@contextlib.contextmanager
def no_writing() -> Iterator[None]:
    _thread.guarded = True
    try:
        yield
    finally:
        _thread.guarded = False


def install() -> None:
    """Also cut off the files that are open for writing: the script never goes on to need them."""
    sys.addaudithook(functools.partial(_audit, tempfile.gettempdir()))
    for package, paths in _NATIVE_WRITERS.items():
        for path in paths:
            *owners, name = path.split(".")
            owner: Any = sys.modules.get(package)
            for part in owners:
                owner = getattr(owner, part, None)
            if hasattr(owner, name):
                setattr(owner, name, _guarded(getattr(owner, name), path))
    nothing = os.open(os.devnull, os.O_WRONLY)
    for file in psutil.Process().open_files():
        if getattr(file, "mode", "r") in ("w", "a") and file.fd > 2:
            os.dup2(nothing, file.fd)


def _guarded(function: Any, name: str) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "guarded", False):
            raise WouldWrite(f"calls `{name}`")
        return function(*args, **kwargs)

    return guarded


def _audit(temporary: str, event: str, arguments: tuple[Any, ...]) -> None:
    writes = event in _CHANGES or (event == "open" and arguments[2] & _WRITES)
    if writes and getattr(_thread, "guarded", False) and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        folder, name = os.path.split(path)
        # A script may work in the temporary folder too, so there it goes by the name.
        is_scratch = path == temporary or (folder == temporary and name.startswith(_TEMPORARY))
        if not (is_scratch or _CACHES.search(path) or path.startswith(("/dev/", "/proc/"))):
            raise WouldWrite(f"writes {path}")
