"""Puts back all that a journal has noted.

Each step can be taken twice, so a process that is killed at any point leaves a job that another can
finish. No step deletes anything that the script did not make.
"""

import collections
import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from keras_gpuwatch.tune.contain import metadata, vault
from keras_gpuwatch.tune.contain.journal import Entry, Journal, stamp_of
from keras_gpuwatch.tune.contain.paths import is_in


@dataclass
class Restored:
    """What putting back did.

    Attributes:
        superseded: By path, where the earlier version is of a file that another program wrote.
        not_empty: The script's folders that stay, since they hold what it was not seen to make.
    """

    put_back: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    superseded: dict[str, str] = field(default_factory=dict)
    not_empty: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def restore(journal: Journal, keep_in: str) -> Restored:
    """Put everything back, once the script has ended.

    Args:
        keep_in: The folder for originals whose name another program has taken.
    """
    return _Restoring(journal, keep_in).run()


class _Restoring:
    """One pass of putting back, which notes each failure and goes on."""

    def __init__(self, journal: Journal, keep_in: str) -> None:
        self._journal = journal
        self._keep_in = keep_in
        self._result = Restored()

    def run(self) -> Restored:
        journal = self._journal
        journal.enter_claimed()
        entries = sorted(journal.entries.values(), key=lambda entry: entry.path)
        # In this order a folder comes before its files.
        self._for_each(entries, self._unlock)
        self._for_each(reversed(entries), self._clear)
        self._for_each(entries, self._put_back)
        if not self._result.failed:
            self._empty_vault([*journal.superseded, *entries])
        self._for_each(reversed(entries), self._give_back_folder)
        if os.name == "posix":  # on Windows that time is the file's creation
            self._restore_order(entries)
        if not self._result.failed:
            journal.clear()
        return self._result

    def _for_each(self, entries: Iterable[Entry], step: Callable[[Entry], None]) -> None:
        for entry in entries:
            with self._noting_failure(entry.path):
                step(entry)

    def _give_back_folder(self, entry: Entry) -> None:
        """Give a folder its earlier owner, mode and time."""
        if entry.was and entry.was.is_folder and _is_folder(entry.path):
            metadata.give_back(entry.path, entry.was)

    def _unlock(self, entry: Entry) -> None:
        if _is_folder(entry.path):
            metadata.unlock(entry.path)

    def _clear(self, entry: Entry) -> None:
        """Remove what the script made, unless the original will simply replace it."""
        path, journal = entry.path, self._journal
        if not _is_reachable(path) or not os.path.lexists(path):
            return
        if _is_folder(path):
            if entry.was and entry.was.is_folder:
                return
            if os.listdir(path):
                self._result.not_empty.append(path)
                return
            os.rmdir(path)
        elif entry.saved is None and journal.is_scripts(entry):
            vault.remove(path)
        if entry.was is None and not os.path.lexists(path):
            self._result.removed.append(path)

    def _put_back(self, entry: Entry) -> None:
        """Give the name back to its original, unless another program has written it since."""
        path, journal = entry.path, self._journal
        if entry.was is None or not _is_reachable(path):
            return
        if entry.was.is_folder:
            script_left_it = entry.is_settled and entry.left == []
            if not os.path.lexists(path) and not script_left_it:
                os.makedirs(path)
            return
        saved = journal.vault.find(entry.saved)
        if saved is None:  # it was never set aside, or is back already
            return
        metadata.give_back(saved, entry.was)
        if journal.is_original(entry):
            vault.remove(saved)
            metadata.give_back(path, entry.was)  # Windows removes no name of a read-only file
        elif stamp_of(path) != [] and journal.is_scripts(entry):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.name == "nt" and os.path.lexists(path):
                vault.remove(path)
            os.replace(saved, path)
            self._result.put_back.append(path)

    def _empty_vault(self, entries: list[Entry]) -> None:
        """Move the remaining originals to where the user can find them.

        What is still there could not go back, or lost its line of the log in a power cut.
        """
        paths = {entry.saved: entry.path for entry in entries}
        folders = self._journal.vault.folders
        for folder in filter(os.path.isdir, list(folders)):
            with self._noting_failure(folder):
                for name in os.listdir(folder):
                    if name == vault.COPY:
                        vault.remove(os.path.join(folder, name))
                        continue
                    os.makedirs(self._keep_in, exist_ok=True)
                    kept = os.path.join(self._keep_in, name)
                    shutil.move(os.path.join(folder, name), kept)
                    self._result.superseded[paths.get(name, name.partition("-")[2])] = kept
                os.rmdir(folder)
        folders[:] = filter(os.path.isdir, folders)

    def _restore_order(self, entries: list[Entry]) -> None:
        """Have each folder's files in their earlier order by time of change.

        Folders that everybody shares hold no series of the user's, and are left alone.
        """
        by_folder: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for entry in entries:
            if entry.was and not is_in(self._journal.folder, entry.path):
                with contextlib.suppress(OSError):
                    has_moved = os.lstat(entry.path).st_ctime_ns != entry.was.changed_ns
                    if has_moved and not entry.was.mode & stat.S_ISVTX:
                        by_folder[os.path.dirname(entry.path)][entry.path] = entry.was.changed_ns
        for folder, changed_ns in by_folder.items():
            with contextlib.suppress(OSError):
                if not os.stat(folder).st_mode & stat.S_ISVTX:
                    metadata.restore_order(folder, changed_ns)

    @contextlib.contextmanager
    def _noting_failure(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._result.failed.append(f"{path} ({error.strerror})")


def _is_reachable(path: str) -> bool:
    """Return whether the path still means what it meant: no folder above it is a link by now."""
    folder = os.path.dirname(path)
    return os.path.normcase(os.path.realpath(folder)) == os.path.normcase(folder)


def _is_folder(path: str) -> bool:
    """Return whether it is a real folder, and reached through no link."""
    return os.path.isdir(path) and not os.path.islink(path) and _is_reachable(path)
