"""A plan's edits as new versions of the user's files, their diff, and writing them."""

import contextlib
import difflib
import functools
import io
import itertools
import linecache
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Sites
from keras_gpuwatch.tune.contain import metadata
from keras_gpuwatch.tune.notebook.file import carried_over, diff_by_cell, is_notebook
from keras_gpuwatch.tune.patch.edits import write_change
from keras_gpuwatch.tune.patch.script import Fit, Script
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile

Read = Callable[[str], bytes]  # a file's source, or `ByHand`


class FitEdits(NamedTuple):
    sites: Sites
    report: Report
    edits: Sequence[tuple[str, tuple[Change, ...]]]  # each with its words and its changes


@dataclass(frozen=True)
class Patch:
    files: dict[str, tuple[bytes, bytes]]  # by path, as it is and as it would be
    made: tuple[str, ...]  # the words of the edits that are in it
    by_hand: tuple[str, ...]  # those of the others, each with the reason

    @property
    def diff(self) -> bytes:
        """The edits for `git apply` in the working folder. A notebook's go by cell."""
        parts = []
        for path, (old, new) in self.files.items():
            if is_notebook(path):
                parts.append(diff_by_cell(shown(path), old, new).encode("utf-8", "replace"))
            else:
                parts.append(_unified_diff(shown(path), old, new))
        return b"".join(parts)

    @property
    def text(self) -> str | None:
        return self.diff.decode("utf-8", "surrogateescape") or None

    def as_saved_now(self) -> "Patch":
        """Return the same edits for notebooks that an editor has saved since, with new outputs."""
        files = dict(self.files)
        for path in filter(is_notebook, files):
            now = Path(path).read_bytes()
            if edited := carried_over(*files[path], now):
                files[path] = now, edited
        return Patch(files, self.made, self.by_hand)


def make_patch(fits: Sequence[FitEdits], others: Sequence[Sites], read: Read) -> Patch:
    """Make the edits of all fits. Each is made whole or not at all, and those that coincide once.

    Args:
        others: The sites of the script's other calls of `fit`, `evaluate` and `predict`.
        read: Returns a source by its name, be that a file or a notebook's cell.
    """
    calls = [*(fit.sites for fit in fits), *others]
    read = functools.cache(read)
    kept: list[tuple[FitEdits, tuple[Change, ...]]] = []
    files: dict[str, tuple[bytes, bytes]] = {}
    made, by_hand = [], []
    for fit in fits:
        for words, changes in fit.edits:
            try:
                files = _edited([*kept, (fit, changes)], Script(calls, read))
            except ByHand as why:
                by_hand.append(f"{words} This was not written for you, since {why}.")
            else:
                kept.append((fit, changes))
                made.append(words)
    return Patch(files, tuple(dict.fromkeys(made)), tuple(dict.fromkeys(by_hand)))


def _edited(
    edits: list[tuple[FitEdits, tuple[Change, ...]]], script: Script
) -> dict[str, tuple[bytes, bytes]]:
    """Return each file that the edits change, as it is and as it would be."""
    # In the order of the source, since a later fit needs no line that an earlier one has.
    for fit, changes in sorted(edits, key=lambda edit: _line_of(edit[0].sites)):
        for change in changes:
            write_change(Fit(script, fit.sites, fit.report, changes), change)
    versions = {}
    for path, file in script.files.items():
        if (new := file.edited()) != file.data:
            versions[path] = file.data, new
            if isinstance(file, SourceFile):
                type(file)(new)  # it must still be Python
    return versions


def _line_of(sites: Sites) -> int:
    return sites.fit.line if sites.fit else 0


def reader(since_ns: int) -> Read:
    """Return what reads the user's own files, unless they were changed since that time."""

    def read(path: str) -> bytes:
        if not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts):
            raise ByHand(f"{os.path.basename(path)} is part of an installed package")
        try:
            is_changed = 0 < since_ns <= os.stat(path).st_mtime_ns <= time.time_ns()
            if is_changed and not is_notebook(path):  # an open notebook is saved all the time
                raise ByHand(f"{shown(path)} was changed while the trials ran")
            return Path(path).read_bytes()
        except OSError as error:
            raise ByHand(f"{shown(path)} cannot be read ({error.strerror})") from None

    return read


def read_cell(path: str) -> bytes:
    """Read a source as Python has it, which works for a notebook's cells too."""
    return "".join(linecache.getlines(path)).encode()


def write(patch: Patch, has_copy: Callable[[str], bool]) -> list[str]:
    """Write all files or none, and return the backups of those that had no copy elsewhere."""
    for path, (old, _) in patch.files.items():
        if Path(path).read_bytes() != old:
            raise ByHand(f"{shown(path)} was changed while the patch was being verified")
        if not os.access(path, os.W_OK):
            raise ByHand(f"{shown(path)} is read-only")
    backups, ready = [], {}
    with contextlib.ExitStack() as stack:
        for path, (_, new) in patch.files.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.path.dirname(path)))
            ready[path] = os.path.join(folder, "new")
            Path(ready[path]).write_bytes(new)
            metadata.give_back(ready[path], metadata.read(path)._replace(content=""))
            if not has_copy(path):
                backups.append(_back_up(path))
        for path, file in ready.items():
            was, made = os.stat(path), os.stat(file)
            if was.st_nlink > 1 or (was.st_uid, was.st_gid) != (made.st_uid, made.st_gid):
                shutil.copyfile(file, path)  # a new file would lose its other names, or its owner
            else:
                os.replace(file, path)
    return backups


def _back_up(path: str) -> str:
    names = (f"{path}.orig{number or ''}" for number in itertools.count())
    backup = next(name for name in names if not os.path.lexists(name))
    shutil.copy2(path, backup)
    metadata.give_back(backup, metadata.read(path))
    return backup


def shown(path: str) -> str:
    """Return a source's name for the user: its path from the working folder, or "cell"."""
    if not os.path.exists(path):
        return "cell"
    with contextlib.suppress(ValueError):  # it is on another drive
        return os.path.relpath(path, os.path.realpath(os.getcwd()))
    return path


def _lines(data: bytes) -> list[bytes]:
    """Cut a file into lines as git does, at line feeds alone."""
    return io.BytesIO(data).readlines()


def _unified_diff(name: str, old: bytes, new: bytes) -> bytes:
    path = os.fsencode(name.replace(os.sep, "/"))
    if b" " in path:
        path += b"\t"
    lines = []
    headers = b"a/" + path, b"b/" + path
    for line in difflib.diff_bytes(difflib.unified_diff, _lines(old), _lines(new), *headers):
        lines.append(line)
        if not line.endswith(b"\n"):
            lines.append(b"\n\\ No newline at end of file\n")
    return b"".join(lines)
