"""Sets a file aside before a script changes it, and puts it back afterwards.

The original is kept as a hard link, which costs no copy, and the script gets a file of its own
under that name. A real run that holds the original open thus goes on writing to the original.
Every step is logged before it is taken, so that a later process can finish the job.
"""

import contextlib
import errno
import fnmatch
import glob
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

COPY_LIMIT = 2**30  # bytes, for a file that is updated in place or lies on another disk

_LOG = "journal"
_SURELY_BEGUN_S = 1.0  # after this, a change that was announced has been made, or has failed
_LAST_WRITES_NS = 200_000_000  # how long a script may outlive the command that was killed

Stamp = list[int] | None  # a file's inode, size and time. Empty for a folder, None for nothing


class CannotSetAside(Exception):
    """The message says why, in a clause."""


@dataclass
class _Entry:
    path: str
    was: Stamp
    mode: int = 0
    saved: str | None = None  # the original's name in the journal's folder
    touched: bool = False  # whether the original's own mode or time was changed
    # Once the script has closed the file, any further change to it is someone else's.
    is_settled: bool = False
    left: Stamp = None


@dataclass
class Restored:
    """What putting back did."""

    put_back: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    # By path, the earlier version of a file that another program has written since.
    superseded: dict[str, str] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)


def stamp_of(path: str | Path) -> Stamp:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Journal:
    """Not safe for several threads. Paths are absolute, with no link among their folders.

    Args:
        folder: Holds the log and the originals. A log that is there already is read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder, folder / _LOG
        self._entries: dict[str, _Entry] = {}
        self._linked: set[int] = set()  # the inodes of the originals that are kept as links
        self._claims: list[str] = []
        self._superseded: list[_Entry] = []
        self._unsettled: dict[str, tuple[float, Stamp, bool]] = {}  # since, seen, was seen closed
        self._died_ns: int | None = None
        if self._log.exists():
            self._died_ns = self._log.stat().st_mtime_ns
            self._read_log()
        self._log.touch()

    def beat(self) -> None:
        """Record that the script may still be writing now. Any thread may call this."""
        os.utime(self._log)

    def is_scripts_own(self, path: str) -> bool:
        entry = self._entries.get(path)
        return entry is not None and not self._is_original(entry) and self._is_ours(entry)

    def before_replacing(self, path: str) -> None:
        """The name is about to be made, removed, or given to another file."""
        self._announce(self._entry(path))

    def before_writing(self, path: str, truncates: bool) -> None:
        """The file is about to be changed in place."""
        is_own = self.is_scripts_own(path)
        if os.path.isfile(path) and not (is_own and os.stat(path).st_nlink == 1):
            if not truncates:
                self._check_size(path)
            self._announce(self._entry(path))
            twin = self._folder / "twin"
            twin.touch() if truncates else shutil.copyfile(path, twin)
            shutil.copystat(path, twin)
            _move(twin, path)
        self._announce(self._entry(path))

    def before_touching(self, path: str) -> None:
        """Its mode or its time is about to change. Its other names share those."""
        status = os.lstat(path)
        if self.is_scripts_own(path) or (
            os.path.isfile(path) and status.st_nlink > 1 + (status.st_ino in self._linked)
        ):
            self.before_writing(path, truncates=False)
        else:
            entry = self._entry(path)
            entry.touched = True
            self._record(entry)
            self._announce(entry)

    def before_renaming(self, source: str, destination: str) -> None:
        for path in _tree(source):
            self.before_replacing(path)
            self.before_replacing(destination + path[len(source) :])

    def claim(self, pattern: str) -> None:
        """Native code may change the files that match, and whatever else comes to match is its."""
        for path in _matching(pattern):
            self.before_writing(path, truncates=False)
        if pattern not in self._claims:
            self._claims.append(pattern)
            self._write({"claimed": pattern})

    def may_have_open(self) -> bool:
        """Whether `settle` needs to know the script's open files."""
        return any(map(stamp_of, self._unsettled))

    def settle(self, still_open: set[str]) -> None:
        """Note how the script has left the files that it is done with. Call this often.

        A file must be closed at two calls in a row, so `still_open` may be a moment old.
        """
        for path, (since, seen, was_closed) in list(self._unsettled.items()):
            now = stamp_of(path)
            has_begun = was_closed or now != seen or time.monotonic() > since + _SURELY_BEGUN_S
            if path in still_open:
                self._unsettled[path] = since, seen, False
            elif was_closed and now == seen:
                entry = self._entries[path]
                entry.is_settled, entry.left = True, now
                self._record(entry)
                del self._unsettled[path]
            elif has_begun:
                self._unsettled[path] = since, now, True

    def release(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Let new files and folders stay, and return them."""
        new = [one for one in self._entries.values() if one.was is None]
        kept = [one.path for one in new if os.path.lexists(one.path) and is_wanted(one.path)]
        for path in kept:
            self._forget(path)
        return kept

    def restore_now(self, paths: set[str]) -> None:
        """The script keeps its own versions of these files, though they no longer have a name."""
        for entry in [self._entries[path] for path in paths if self.is_scripts_own(path)]:
            self._clear(entry, Restored())
            self._put_back(entry, Restored())
            self._forget(entry.path)

    def restore(self, keep_in: Path, held_by_others: Iterable[str] = ()) -> Restored:
        """Call once the script has ended. Versions that cannot go back are moved to `keep_in`."""
        result, held = Restored(), set(held_by_others)
        for path in (path for pattern in self._claims for path in _matching(pattern)):
            self._entries.setdefault(path, _Entry(path, None)).is_settled = False
        entries = sorted(self._entries.values(), key=lambda entry: entry.path)
        theirs = {e.path for e in entries if e.path in held or not self._is_ours(e)}
        for entry in reversed(entries):  # a folder's files go before it does
            with _noting(result, entry):
                if entry.path not in theirs:
                    self._clear(entry, result)
        for entry in entries:
            with _noting(result, entry):
                self._put_back(entry, result)
        for entry in (one for one in self._superseded if one.saved):
            with _noting(result, entry):
                keep_in.mkdir(parents=True, exist_ok=True)
                kept = keep_in / f"{entry.saved}-{os.path.basename(entry.path)}"
                _move(self._folder / str(entry.saved), kept)
                result.superseded.setdefault(entry.path, str(kept))
        if not result.failed:
            self._entries, self._claims, self._superseded, self._unsettled = {}, [], [], {}
            self._linked.clear()
            self._log.write_bytes(b"")
            for leftover in self._folder.glob("[0-9]*"):
                _remove(leftover)
        return result

    def _clear(self, entry: _Entry, result: Restored) -> None:
        """Remove what the script made, unless the original will simply replace it."""
        now = stamp_of(entry.path)
        if now == [] and entry.was != [] and not os.listdir(entry.path):
            os.rmdir(entry.path)
        elif now and not entry.was:
            _remove(entry.path)
        if now is not None and entry.was is None and not os.path.lexists(entry.path):
            result.removed.append(entry.path)

    def _put_back(self, entry: _Entry, result: Restored) -> None:
        path, now = entry.path, stamp_of(entry.path)
        if entry.was == [] and not now:
            os.makedirs(path, exist_ok=True)
            if stat.S_IMODE(os.stat(path).st_mode) != entry.mode:
                os.chmod(path, entry.mode)
        if not entry.was or not os.path.lexists(saved := self._folder / str(entry.saved)):
            return
        if not self._is_original(entry):
            if now == [] or not self._is_ours(entry):
                self._superseded.append(entry)
                return
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _move(saved, path)
            result.put_back.append(path)
        if entry.touched and not os.path.islink(path):
            os.chmod(path, entry.mode)
            os.utime(path, ns=(entry.was[2], entry.was[2]))

    def _is_original(self, entry: _Entry) -> bool:
        """A real run may have added to it since, through a descriptor that it holds."""
        now, saved = stamp_of(entry.path), entry.saved and stamp_of(self._folder / entry.saved)
        return now == entry.was or bool(now and now[0] and now == saved)

    def _is_ours(self, entry: _Entry) -> bool:
        """Whether nobody else has written what now has that name."""
        now = stamp_of(entry.path)
        if not now or (now[0] in self._linked and not self._is_original(entry)):
            return True  # nothing, or another original, to which the script gave this name
        if entry.is_settled:
            return now == entry.left
        died_ns = self._died_ns
        return died_ns is None or _changed_ns(entry.path) <= died_ns + _LAST_WRITES_NS

    def _entry(self, path: str) -> _Entry:
        """The path's entry. What another program has put there since is the new original."""
        entry, now = self._entries.get(path), stamp_of(path)
        if entry is not None and (self._is_ours(entry) or self._is_original(entry)):
            return entry
        patterns = (f"{one}{end}" for one in self._claims for end in ("", f"{os.sep}*"))
        if entry is None and any(fnmatch.fnmatch(path, pattern) for pattern in patterns):
            now = None  # the script's native code made it
        fresh = _Entry(path, now, 0 if now is None else stat.S_IMODE(os.lstat(path).st_mode))
        if now:
            fresh.saved = str(time.time_ns()) + os.urandom(2).hex()
            try:
                os.link(path, self._folder / fresh.saved, **_NOT_FOLLOWING)
            except OSError:  # another disk, or one that has no hard links
                self._check_size(path)
                shutil.copy2(path, self._folder / fresh.saved, follow_symlinks=False)
        self._add(fresh)
        return fresh

    def _add(self, entry: _Entry) -> None:
        earlier = self._entries.get(entry.path)
        if earlier is not None and earlier.saved != entry.saved:
            self._superseded.append(earlier)
        saved = entry.saved and stamp_of(self._folder / entry.saved)
        if saved and entry.was and saved[0] == entry.was[0] != 0:
            self._linked.add(entry.was[0])
        self._entries[entry.path] = entry

    def _announce(self, entry: _Entry) -> None:
        if entry.path not in self._unsettled:
            entry.is_settled = False
            self._record(entry)
        self._unsettled[entry.path] = time.monotonic(), stamp_of(entry.path), False

    def _forget(self, path: str) -> None:
        self._unsettled.pop(path, None)
        del self._entries[path]
        self._write({"released": path})

    def _check_size(self, path: str) -> None:
        size = os.lstat(path).st_size
        if size > min(COPY_LIMIT, shutil.disk_usage(self._folder).free / 2):
            raise CannotSetAside(f"at {size / 2**20:,.0f} MiB it is too large to set aside")

    def _record(self, entry: _Entry) -> None:
        self._write(vars(entry))

    def _write(self, values: dict[str, object]) -> None:
        with self._log.open("a", encoding="ascii") as log:
            log.write(json.dumps(values) + "\n")

    def _read_log(self) -> None:
        for line in self._log.read_text(encoding="ascii").split("\n")[:-1]:
            values = json.loads(line)
            if "released" in values:
                self._entries.pop(values["released"], None)
            elif "claimed" in values:
                self._claims.append(values["claimed"])
            else:
                self._add(_Entry(**values))


_NOT_FOLLOWING: dict[str, bool] = (
    {"follow_symlinks": False} if os.link in os.supports_follow_symlinks else {}
)


@contextlib.contextmanager
def _noting(result: Restored, entry: _Entry) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        result.failed.append(f"{entry.path} ({error.strerror})")


def _changed_ns(path: str) -> int:
    status = os.lstat(path)
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


def _matching(pattern: str) -> list[str]:
    return [path for match in glob.glob(pattern) for path in _tree(match)]


def _tree(path: str) -> Iterator[str]:
    yield path
    for folder, folders, files in () if os.path.islink(path) else os.walk(path):
        yield from (os.path.join(folder, name) for name in (*folders, *files))


def _remove(path: str | Path) -> None:
    try:
        os.unlink(path)
    except PermissionError:  # Windows does not remove a read-only file
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def _move(source: Path, destination: str | Path) -> None:
    """Give `destination` that file, and leave alone any file that it names now."""
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with contextlib.suppress(FileNotFoundError):
            _remove(destination)
        shutil.copy2(source, destination, follow_symlinks=False)
        _remove(source)
