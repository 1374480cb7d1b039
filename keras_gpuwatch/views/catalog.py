"""The runs that the tab can show: those under TensorBoard's log folders, and no others."""

import contextlib
import hashlib
import os
import re
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import StoredFit, find_fits


@dataclass(frozen=True)
class Run:
    key: str  # what the browser sends back, so that no request ever carries a path
    label: str
    root: str
    fits: tuple[StoredFit, ...]


def log_folders(logdir: str, logdir_spec: str) -> list[tuple[str, str]]:
    """Return (name, folder) for `--logdir`, or for each `name:path` of `--logdir_spec`."""
    if logdir:
        return [("", files.resolve(logdir))]
    folders = []
    for part in filter(None, logdir_spec.split(",")):
        named = re.fullmatch(r"([^:/\\]+):(?!//)(.+)", part)
        if named and not os.path.splitdrive(part)[0]:
            folders.append((named[1], files.resolve(named[2])))
        else:
            folders.append((part, files.resolve(part)))
    return folders


def relative(path: str, root: str) -> str:
    """Return the part of `path` below `root`, with forward slashes."""
    return path[len(root.rstrip("/")) :].replace(os.sep, "/").strip("/")


class Catalog:
    """Lists runs on a thread of its own, since a large or remote folder can take long to walk."""

    def __init__(self, folders: list[tuple[str, str]]) -> None:
        self._folders = folders
        self._runs: list[Run] | None = None
        self._fresh_until = 0.0
        self._scan: threading.Thread | None = None
        self._lock = threading.Lock()

    def runs(self, wait_s: float) -> list[Run] | None:
        """Return the runs, newest first, or None if the first search is still going."""
        with self._lock:
            idle = self._scan is None or not self._scan.is_alive()
            if self._scan is None or (idle and time.monotonic() >= self._fresh_until):
                self._scan = threading.Thread(target=self._search, name="gpuwatch-tab", daemon=True)
                self._scan.start()
            scan = self._scan
        scan.join(wait_s)
        return self._runs

    def _search(self) -> None:
        start, runs = time.monotonic(), []
        for name, root in self._folders:
            with contextlib.suppress(OSError):  # a remote folder that is not there yet
                runs += _runs_under(name, root)
        # A run's own name begins with its start time.
        runs.sort(key=lambda run: files.split(run.fits[0].run_dir)[1], reverse=True)
        self._runs = runs
        now = time.monotonic()
        self._fresh_until = now + 20 * (now - start)  # the fit may share this machine


def _runs_under(name: str, root: str) -> list[Run]:
    fits: dict[str, list[StoredFit]] = {}
    for fit in find_fits(root):
        paths = tuple(path for path in fit.paths if is_inside(path, root))
        if paths:
            fits.setdefault(fit.run_dir, []).append(replace(fit, paths=paths))
    return [
        Run(
            key=hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:16],
            label="/".join(filter(None, [name, relative(run_dir, root)]))
            or files.split(run_dir)[1],
            root=root,
            fits=tuple(found),
        )
        for run_dir, found in fits.items()
    ]


def is_inside(path: str, root: str) -> bool:
    """Whether `path`, found under `root`, is not a link that leads out of it."""
    if files.is_remote(path) or not os.path.islink(path):
        return True
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
