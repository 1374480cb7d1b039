"""Notes what had each name before a script changed it, and what the script left there.

Every step is logged before it is taken, so that another process can put the files back from the
log alone (`restore.py`).
"""

import contextlib
import fnmatch
import glob
import json
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.store.set_aside import JOURNAL
from keras_gpuwatch.tune.contain import metadata
from keras_gpuwatch.tune.contain.effects import CannotUndo
from keras_gpuwatch.tune.contain.metadata import Metadata
from keras_gpuwatch.tune.contain.paths import tree
from keras_gpuwatch.tune.contain.vault import Vault

_LOOKS_UNTIL_FAILED = 30  # an announced change that is not seen in so many looks has failed
_LAST_WRITES_NS = 10**9  # how long a script may write after its keeper's last sign of life

Stamp = list[int] | None  # a file's inode, size and time. Empty for a folder, None for nothing


@dataclass
class Entry:
    """One name.

    Attributes:
        was: Of what had the name before. None if nothing had.
        saved: The original file's name in the vault.
        is_settled: Whether the script is done with it, so that any further change is another's.
        left: What the script left there.
    """

    path: str
    was: Metadata | None
    saved: str | None = None
    is_settled: bool = False
    left: Stamp = None


@dataclass
class _Change:
    """A change that was announced, and that the script may not have finished."""

    seen: Stamp
    looks: int = 0
    was_closed: bool = False


def stamp_of(path: str) -> Stamp:
    """Return what shows whether the path's content has changed."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Journal:
    """The log of one script's changes, and the vault with the originals.

    It is not safe for several threads. Paths are absolute, with no link among their folders.

    Args:
        folder: Holds the log. A log that is there already is read.
        check_is_free: Raises `CannotUndo` for a path that another journal has.

    Attributes:
        superseded: Entries whose name another program has written since.
    """

    def __init__(self, folder: str, check_is_free: Callable[[str], None]) -> None:
        self.folder = folder
        self._check_is_free = check_is_free
        self.vault = Vault(os.path.join(folder, "originals"), self._before_making_vault)
        self.entries: dict[str, Entry] = {}
        self.superseded: list[Entry] = []
        self._claims: list[str] = []
        self._changes: dict[str, _Change] = {}
        self._by_inode: dict[tuple[int, int], Metadata] = {}
        self._shared: set[int] = set()  # inodes that the script may reach under several names
        self._died_ns: int | None = None
        self._is_flushed = True
        self._log = open(os.path.join(folder, JOURNAL), "a+b", buffering=0)  # noqa: SIM115
        self._read_log()

    def before_replacing(self, path: str, needs_content: bool = False) -> None:
        """Prepare for the name to be made, removed, or given to another file."""
        self._note_folder(os.path.dirname(path))
        entry = self._entry(path, needs_content)
        if entry.was and entry.was.is_folder and not _could_make(entry.was):
            raise CannotUndo("the folder belongs to another user")
        self._announce(entry)

    def before_writing(self, path: str, truncates: bool) -> None:
        """Prepare for the file to be changed in place."""
        entry = self._entry(path, needs_content=not truncates)
        self._announce(entry)
        if os.path.isfile(path) and os.stat(path).st_nlink > 1:
            self.vault.replace_with_copy(path, needs_content=not truncates)
            self._announce(entry)

    def before_touching(self, path: str) -> None:
        """Prepare for the file's metadata to change, or for it to get another name."""
        self._announce(self._entry(path, needs_content=True))
        self._shared.add(os.lstat(path).st_ino)

    def before_renaming(self, source: str, destination: str) -> None:
        """Prepare both names, and for a folder those of all that is in it."""
        for path in tree(source):
            self.before_replacing(path, needs_content=True)
            self.before_replacing(destination + path[len(source) :])

    def claim(self, pattern: str, writes_in_place: bool) -> None:
        """Prepare for native code to change the files that match, and to make more of them."""
        self._note_folder(os.path.dirname(pattern))
        for path in _matching(pattern):
            if writes_in_place:
                self.before_writing(path, truncates=False)
            else:
                self.before_touching(path)
        if pattern not in self._claims:
            self._claims.append(pattern)
            self._write({"claimed": pattern})

    def enter_claimed(self) -> None:
        """Give an entry to each file that native code has made."""
        for pattern in self._claims:
            for path in _matching(pattern):
                self.entries.setdefault(path, Entry(path, None))

    def is_new(self, path: str) -> bool:
        """Return whether the script made what has this name, where nothing was before."""
        entry = self.entries.get(path)
        return entry is not None and entry.was is None and self.is_scripts(entry)

    def is_original(self, entry: Entry) -> bool:
        """Return whether the original file still has its name."""
        saved = self.vault.find(entry.saved)
        if saved is None or not os.path.lexists(entry.path):
            return False
        status = os.lstat(saved)
        return status.st_nlink > 1 and os.path.samestat(status, os.lstat(entry.path))

    def is_scripts(self, entry: Entry) -> bool:
        """Return whether no other program has written what now has that name."""
        now = stamp_of(entry.path)
        if not now:
            return True
        if entry.is_settled and not self._is_claimed(entry.path):
            if not entry.left:
                return False
            return now[: len(entry.left)] == entry.left  # which may be the inode alone
        if self._died_ns is None:
            return True
        status = os.lstat(entry.path)  # its time of change moves whenever it gains or loses a name
        return status.st_mtime_ns <= self._died_ns + _LAST_WRITES_NS

    def may_have_open(self) -> bool:
        """Return whether `settle` needs to know the script's open files."""
        return any(map(os.path.isfile, self._changes))

    def settle(self, still_open: set[str]) -> None:
        """Note how the script has left the files that it is done with. Call this often.

        A file must be closed at two calls in a row, so `still_open` may be a moment old.
        """
        for path, change in list(self._changes.items()):
            with contextlib.suppress(OSError):  # the script has locked its folder
                now = stamp_of(path)
                change.looks += 1
                if path in still_open:
                    change.was_closed = False
                elif change.was_closed and now == change.seen:
                    self._settle(self.entries[path], now)
                elif now != change.seen or change.looks > _LOOKS_UNTIL_FAILED:
                    change.seen, change.was_closed = now, True

    def release(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Let new files and folders stay, and return them."""
        self.enter_claimed()
        new = [entry.path for entry in self.entries.values() if entry.was is None]
        kept = [path for path in new if os.path.lexists(path) and is_wanted(path)]
        for path in kept:
            self._write({"released": path})
            self._changes.pop(path, None)
            del self.entries[path]
        return kept

    def note_death(self, last_alive_ns: int) -> None:
        """Note when the log's keeper was last alive. What was written later is not its script's."""
        if self._died_ns is None and self.entries:
            self._died_ns = last_alive_ns
            self._write({"died_ns": last_alive_ns})

    def flush(self) -> None:
        """Have the log survive a power cut. Any thread may call this."""
        if not self._is_flushed:
            self._is_flushed = True
            os.fsync(self._log.fileno())

    def clear(self) -> None:
        """Start anew, once all is back."""
        self._log.truncate(0)
        self.entries = {}
        self.superseded = []
        self._claims = []
        self._changes = {}
        self._by_inode = {}
        self._shared = set()
        self._died_ns = None
        self._is_flushed = False

    def close(self) -> None:
        self._log.close()

    def _entry(self, path: str, needs_content: bool) -> Entry:
        """Return the path's entry. What another program has put there is the new original."""
        entry = self.entries.get(path)
        if entry is not None and (self.is_scripts(entry) or self.is_original(entry)):
            return entry
        self._write({"wanted": path})  # first, so that of two journals at least one sees the other
        self._check_is_free(path)
        self._note_folder(os.path.dirname(path))
        fresh = Entry(path, None)
        if os.path.lexists(path) and (entry is not None or not self._is_claimed(path)):
            fresh.was = self._first_metadata(path)
        if fresh.was and not fresh.was.is_folder:
            fresh.saved = f"{os.urandom(4).hex()}-{os.path.basename(path)[-50:]}"
        self._write(vars(fresh))
        if fresh.saved:
            self.vault.keep(path, fresh.saved, needs_content)
        self._add(fresh)
        return fresh

    def _note_folder(self, folder: str) -> None:
        """Note a folder's metadata, since its time moves with each name that comes or goes."""
        if folder not in self.entries and os.path.isdir(folder) and not self._is_claimed(folder):
            entry = Entry(folder, metadata.read(folder), is_settled=True, left=[])
            self._write(vars(entry))
            self._add(entry)

    def _first_metadata(self, path: str) -> Metadata:
        """Return the file's metadata as it was first seen.

        The script may have changed a file's metadata already, through another of its names.
        """
        status, now = os.lstat(path), metadata.read(path)
        inode = status.st_dev, status.st_ino
        if now.is_folder or status.st_nlink == 1 or inode not in self._by_inode:
            self._by_inode[inode] = now
        return self._by_inode[inode]

    def _before_making_vault(self, folder: str) -> None:
        if os.path.dirname(folder) != self.folder:
            self._note_folder(os.path.dirname(folder))
        self._write({"vault": folder})

    def _add(self, entry: Entry) -> None:
        """Give the entry its name. An earlier one that has an original is then superseded."""
        earlier = self.entries.get(entry.path)
        if earlier is not None and earlier.saved and earlier.saved != entry.saved:
            self.superseded.append(earlier)
        self.entries[entry.path] = entry

    def _announce(self, entry: Entry) -> None:
        """Note that the script is about to change what has this name."""
        if entry.is_settled:
            entry.is_settled = False
            self._write(vars(entry))
        self._changes[entry.path] = _Change(stamp_of(entry.path))

    def _settle(self, entry: Entry, now: Stamp) -> None:
        """Note that the script is done with this name, and how it has left it."""
        if now and (now[0] in self._shared or os.lstat(entry.path).st_nlink > 1):
            now = now[:1]  # it may yet change under another name
        entry.is_settled, entry.left = True, now
        self._write(vars(entry))
        del self._changes[entry.path]

    def _is_claimed(self, path: str) -> bool:
        return any(
            fnmatch.fnmatch(path, pattern) or fnmatch.fnmatch(path, f"{pattern}{os.sep}*")
            for pattern in self._claims
        )

    def _write(self, values: dict[str, Any]) -> None:
        """Add a line to the log.

        A line begins with its line end, so that one that was cut short spoils no other.
        """
        line = b"\n" + json.dumps(values).encode("ascii")
        self._is_flushed = False
        if self._log.write(line) != len(line):
            raise CannotUndo("the disk is full")

    def _read_log(self) -> None:
        """Take up the state that an earlier keeper has logged."""
        self._log.seek(0)
        for line in self._log.read().splitlines():
            try:
                values = json.loads(line)
            except ValueError:  # it was cut short, so its step was never taken
                continue
            if "path" in values:
                was = values.pop("was")
                self._add(Entry(was=was and Metadata(*was), **values))
            elif "released" in values:
                self.entries.pop(values["released"], None)
            elif "claimed" in values:
                self._claims.append(values["claimed"])
            elif "vault" in values:
                self.vault.folders.append(values["vault"])
            elif "died_ns" in values:
                self._died_ns = values["died_ns"]


def is_wanted_by(folder: str, path: str) -> bool:
    """Return whether the journal in another project's folder has that path."""
    try:
        with open(os.path.join(folder, JOURNAL), "rb") as log:
            return json.dumps({"wanted": path}).encode("ascii") in log.read()
    except OSError:
        return False


def _could_make(folder: Metadata) -> bool:
    """Return whether we could make the folder again with its owner."""
    return os.name == "nt" or os.geteuid() in (0, folder.owner)


def _matching(pattern: str) -> list[str]:
    """Return the paths that match, and all below them."""
    return [path for match in glob.glob(pattern) for path in tree(match)]
