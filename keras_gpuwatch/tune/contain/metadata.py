"""Notes and gives back what a file or a folder has besides its content."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_ORDERED_EXACTLY = 100  # the latest of a series. Each may wait for the next tick of a coarse clock
_LONGEST_TICK_S = 0.02


class Metadata(NamedTuple):
    """What a file or a folder has besides its content.

    `content` tells whether another program has added something, and so owns the time.
    """

    mode: int  # with the bits for the type
    owner: int
    group: int
    modified_ns: int
    changed_ns: int
    attributes: dict[str, str]  # the extended ones, which hold access control lists
    content: str

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def read(path: str) -> Metadata:
    """Return the metadata of the path itself, and not of what it links to."""
    status = os.lstat(path)
    return Metadata(
        status.st_mode,
        status.st_uid,
        status.st_gid,
        status.st_mtime_ns,
        status.st_ctime_ns,
        _attributes(path),
        _content(path, status),
    )


def give_back(path: str, was: Metadata) -> None:
    """Give the path its earlier metadata, where that differs.

    What we may not change, the script could not change either.
    """
    now = read(path)
    is_link = stat.S_ISLNK(now.mode)
    if (now.owner, now.group) != (was.owner, was.group):
        with contextlib.suppress(OSError):
            os.lchown(path, was.owner, was.group)
    if now.attributes != was.attributes:
        _set_attributes(path, now.attributes, was.attributes)
    if now.modified_ns != was.modified_ns and now.content == was.content:
        with contextlib.suppress(OSError, NotImplementedError):
            times = os.lstat(path).st_atime_ns, was.modified_ns
            os.utime(path, ns=times, follow_symlinks=not is_link)
    if not is_link and os.lstat(path).st_mode != was.mode:
        with contextlib.suppress(OSError):
            os.chmod(path, stat.S_IMODE(was.mode))


def unlock(folder: str) -> None:
    """Let ourselves list and change a write-protected folder, if it is ours."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        with contextlib.suppress(OSError):
            os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)


@contextlib.contextmanager
def unlocked(folder: str) -> Iterator[None]:
    """Unlock a folder for the length of the block."""
    mode = os.stat(folder).st_mode
    unlock(folder)
    try:
        yield
    finally:
        if os.stat(folder).st_mode != mode:
            os.chmod(folder, stat.S_IMODE(mode))


def restore_order(folder: str, changed_ns: Mapping[str, int]) -> None:
    """Put a folder's files back in their order by time of change, as `getctime` reads it.

    That time cannot be set, and putting a file back makes it the latest. So the files of its kind
    that were later than it are marked as changed too, one after another.

    Args:
        changed_ns: By path, the earlier time of each file in `folder` that was put back.
    """
    kinds = {_kind(path) for path in changed_ns}
    times = {}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if not name.startswith(".") and not os.path.islink(path) and _kind(path) in kinds:
            times[path] = changed_ns.get(path) or os.lstat(path).st_ctime_ns
    earliest = min(changed_ns.values())
    later = sorted((path for path in times if times[path] >= earliest), key=times.__getitem__)
    previous_ns = 0
    for position, path in enumerate(later):
        is_exact = position >= len(later) - _ORDERED_EXACTLY
        deadline = time.monotonic() + _LONGEST_TICK_S
        with contextlib.suppress(OSError):
            while (status := os.lstat(path)).st_ctime_ns <= previous_ns:
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
                if not is_exact or time.monotonic() > deadline:
                    break
            previous_ns = os.lstat(path).st_ctime_ns


def _kind(path: str) -> str:
    """Return what the members of a series share, such as ".h5". A number is no ending."""
    if os.path.isdir(path):
        return os.sep
    ending = os.path.splitext(path)[1]
    return ending if ending[1:2].isalpha() else ""


def _content(path: str, status: os.stat_result) -> str:
    """Return a file's size, or a digest of a folder's names."""
    if not stat.S_ISDIR(status.st_mode):
        return str(status.st_size)
    try:
        names = sorted(os.listdir(os.fsencode(path)))
    except OSError:
        return ""
    return hashlib.sha256(b"/".join(names)).hexdigest()[:16]


def _attributes(path: str) -> dict[str, str]:
    """Return the extended attributes, with their values in hexadecimal."""
    with contextlib.suppress(OSError, AttributeError):  # only Linux has them, on some disks
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    return {}


def _set_attributes(path: str, now: dict[str, str], was: dict[str, str]) -> None:
    for name in now.keys() | was.keys():
        with contextlib.suppress(OSError):
            if name in was:
                os.setxattr(path, name, bytes.fromhex(was[name]), follow_symlinks=False)
            else:
                os.removexattr(path, name, follow_symlinks=False)
