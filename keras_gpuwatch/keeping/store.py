"""Where decoded samples are kept. Nothing outlives its run, so no later run meets a stale one."""

import atexit
import contextlib
import functools
import hashlib
import multiprocessing
import os
import pickle
import re
import shutil
import socket
import tempfile
import threading

import psutil

from keras_gpuwatch.system.cgroup import free_memory_mib

_MIB = 2**20
_SPARED_SHARE = 0.25  # of the room that was free at first, which is left to others
_ASK_EVERY_MIB = 16


class Store:
    """Bytes by name, each with a stamp of what it was made from. It stops growing if room is short.

    A worker process would lose its memory with each epoch, so workers share files in the temporary
    folder in its place.

    Attributes:
        lookups: In all stores of this process, by which `try` tells that a loader uses one.
    """

    lookups = 0

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._in_memory: dict[str, tuple[str, bytes]] = {}
        self._spared_mib: float | None = None
        self._allowed_mib = 0.0  # until the room is measured again
        remove_at_exit(folder or tempfile.gettempdir())

    def get(self, name: str, stamp: str) -> bytes | None:
        """Return what is kept under that name, unless it was made from something else."""
        Store.lookups += 1
        kept_stamp, value = self._in_memory.get(name, (None, None))
        if kept_stamp != stamp and (folder := self._disk_folder()):
            try:
                with open(os.path.join(folder, _file_name(name)), "rb") as file:
                    kept_stamp, value = pickle.load(file)
            except (OSError, EOFError, pickle.UnpicklingError):
                return None
        return value if kept_stamp == stamp else None

    def put(self, name: str, stamp: str, value: bytes) -> None:
        """Keep a value if there is room. A full disk only means that it is decoded again."""
        folder = self._disk_folder()
        with contextlib.suppress(OSError):
            if folder is not None:
                make_run_folder(folder)
            if not self._takes(len(value) / _MIB, folder):
                return
            if folder is None:
                self._in_memory[name] = stamp, value
                return
            path = os.path.join(folder, _file_name(name))
            unfinished = f"{path}.{os.getpid()}.{threading.get_ident()}"
            with open(unfinished, "wb") as file:
                pickle.dump((stamp, value), file)
            os.replace(unfinished, path)

    def _disk_folder(self) -> str | None:
        if self._folder is None and multiprocessing.parent_process() is None:
            return None
        return run_folder(self._folder or tempfile.gettempdir())

    def _takes(self, mib: float, folder: str | None) -> bool:
        """Whether there is room for that much more."""
        if mib > self._allowed_mib:
            free_mib = shutil.disk_usage(folder).free / _MIB if folder else free_memory_mib()
            if self._spared_mib is None:
                self._spared_mib = _SPARED_SHARE * free_mib
            self._allowed_mib = min(free_mib - self._spared_mib, mib + _ASK_EVERY_MIB)
        if mib > self._allowed_mib:
            return False
        self._allowed_mib -= mib
        return True


def run_folder(parent: str) -> str:
    """Return this run's own folder. Its workers get the same, and nobody else can guess it."""
    main = multiprocessing.parent_process() or multiprocessing.current_process()
    secret = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
    return os.path.join(parent, f"{_prefix()}{main.pid}-{secret}")


def make_run_folder(folder: str) -> None:
    """Make the run's folder, and remove those that killed runs on this host left beside it."""
    if os.path.isdir(folder):
        return
    os.makedirs(folder, mode=0o700, exist_ok=True)
    parent = os.path.dirname(folder)
    for name in os.listdir(parent):
        left = re.fullmatch(rf"{re.escape(_prefix())}(\d+)-[0-9a-f]{{16}}", name)
        if left and not psutil.pid_exists(int(left[1])):
            shutil.rmtree(os.path.join(parent, name), ignore_errors=True)


@functools.cache
def remove_at_exit(parent: str) -> None:
    def remove() -> None:
        if multiprocessing.parent_process() is None:
            shutil.rmtree(run_folder(parent), ignore_errors=True)

    atexit.register(remove)


@functools.cache
def _prefix() -> str:
    return f"gpuwatch-decoded-{socket.gethostname()}-"


def _file_name(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:32]
