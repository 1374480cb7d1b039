"""The fits that the tab can show: those under TensorBoard's log folders, and no others."""

import contextlib
import hashlib
import os
import re
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import Listed, StoredFit, find_fits, list_fits
from keras_gpuwatch.views import overview


@dataclass(frozen=True)
class Entry:
    listed: Listed = field(hash=False)
    root: str
    label: str  # of its run
    turn: str = ""  # among the like calls of its log folder

    @property
    def fit(self) -> StoredFit:
        return self.listed.fit

    @property
    def name(self) -> str:
        return overview.fit_name(self.fit, self.label, self.turn)

    @property
    def run_key(self) -> str:
        """What the browser sends back, so that no request ever carries a path."""
        return hashlib.sha256(os.fsencode(self.label)).hexdigest()[:12]

    @property
    def key(self) -> str:
        return f"{self.run_key}.{self.fit.number}"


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
    """Lists fits on a thread of its own, since a large or remote folder can take long to walk."""

    def __init__(self, folders: list[tuple[str, str]]) -> None:
        self._folders = folders
        self._entries: list[Entry] | None = None
        self.has_fits = False  # known before their reports have been read
        self._fresh_until = 0.0
        self._scan: threading.Thread | None = None
        self._lock = threading.Lock()

    def entries(self, wait_s: float) -> list[Entry] | None:
        """Return the fits, newest first, or None if the first search is still going."""
        with self._lock:
            idle = self._scan is None or not self._scan.is_alive()
            if self._scan is None or (idle and time.monotonic() >= self._fresh_until):
                self._scan = threading.Thread(target=self._search, name="gpuwatch-tab", daemon=True)
                self._scan.start()
            scan = self._scan
        scan.join(wait_s)
        return self._entries

    def _search(self) -> None:
        """Walk the log folders and read their fits, and set when that is next due."""
        start = time.monotonic()
        places: dict[StoredFit, tuple[str, str]] = {}
        for name, root in self._folders:
            with contextlib.suppress(OSError):  # a remote folder that is not there yet
                places |= {fit: (root, _label(fit, name, root)) for fit in _fits_under(root)}
        self.has_fits = bool(places)
        is_first = self._entries is None  # and so has read every report
        rows = list_fits(list(places))
        self._entries = [
            Entry(row, *places[row.fit], turn)
            for row, turn in zip(rows, overview.turns(rows), strict=True)
        ]
        rest_s = 0.0 if is_first else 20 * (time.monotonic() - start)  # a fit may share the machine
        self._fresh_until = time.monotonic() + rest_s


def _fits_under(root: str) -> list[StoredFit]:
    """Return the fits under `root`, without any report that is a link out of it."""
    inside = (
        replace(fit, paths=tuple(path for path in fit.paths if is_inside(path, root)))
        for fit in find_fits(root)
    )
    return [fit for fit in inside if fit.paths]


def _label(fit: StoredFit, name: str, root: str) -> str:
    """Return the name of a fit's run: its path from the log folder on, or else its own folder."""
    path = "/".join(filter(None, [name, relative(fit.run_dir, root)]))
    return path or files.split(fit.run_dir)[1]


def is_inside(path: str, root: str) -> bool:
    """Whether `path`, found under `root`, is not a link that leads out of it."""
    if files.is_remote(path) or not os.path.islink(path):
        return True
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
