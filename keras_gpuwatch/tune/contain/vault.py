"""Holds the user's originals while a script has their names.

An original is never copied and never leaves its mount. It stays the same file, with its owner, and
a program that holds it open goes on writing to it. Putting it back is one rename, which cannot
stop halfway.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from keras_gpuwatch.store.set_aside import FOLDER
from keras_gpuwatch.tune.contain import metadata
from keras_gpuwatch.tune.contain.effects import CannotUndo

COPY_LIMIT = 2**30  # bytes, for the script's own copy of a file that it changes in place
COPY = "copy"  # the name of such a copy while it is being made


class Vault:
    """One hidden folder on each mount that needs one.

    Args:
        first: The folder for the mount that the project is on.
        before_making: Is told of each folder before it is made.
    """

    def __init__(self, first: str, before_making: Callable[[str], None]) -> None:
        self.folders: list[str] = []
        self._first, self._before_making = first, before_making

    def find(self, name: str | None) -> str | None:
        """Return the path of the original that is kept under that name."""
        if name is None:
            return None
        paths = (os.path.join(folder, name) for folder in self.folders)
        return next(filter(os.path.lexists, paths), None)

    def keep(self, path: str, name: str, needs_content: bool) -> None:
        """Keep the original under `name`. Afterwards `path` is a hard link to it, or a copy."""
        kept = os.path.join(self._folder_for(path), name)
        if _link(path, kept):
            return
        copy = self._copy(path, needs_content)
        with metadata.unlocked(os.path.dirname(path)):
            os.rename(path, kept)
            os.rename(copy, path)

    def replace_with_copy(self, path: str, needs_content: bool) -> None:
        """Give that name to a new file, so that a write does not reach the file's other names."""
        copy = self._copy(path, needs_content)
        with metadata.unlocked(os.path.dirname(path)):
            os.replace(copy, path)

    def _copy(self, path: str, needs_content: bool) -> str:
        """Make a copy, or an empty file with the same mode, on that mount. Return its path."""
        folder = self._folder_for(path)
        copy = os.path.join(folder, COPY)
        with contextlib.suppress(FileNotFoundError):
            remove(copy)
        if needs_content:
            size = os.lstat(path).st_size
            if size > min(COPY_LIMIT, shutil.disk_usage(folder).free / 2):
                raise CannotUndo(f"at {size / 2**20:,.0f} MiB it is too large to copy")
            shutil.copyfile(path, copy, follow_symlinks=False)
        else:
            Path(copy).touch()
        with contextlib.suppress(OSError):  # some disks keep no modes
            shutil.copystat(path, copy, follow_symlinks=not os.path.islink(copy))
        return copy

    def _folder_for(self, path: str) -> str:
        """Return a folder on that mount, as far from the script's own folders as we may write."""
        beside = os.path.dirname(path)
        for folder in self.folders:
            if _on_one_mount(beside, folder):
                return folder
        if _on_one_mount(beside, os.path.dirname(self._first)):
            return self._make(self._first)
        for above in map(str, reversed(Path(path).parents)):
            if os.access(above, os.W_OK) and _on_one_mount(beside, above):
                with contextlib.suppress(OSError):
                    return self._make(os.path.join(above, f"{FOLDER}-{os.urandom(4).hex()}"))
        raise CannotUndo("its disk has no folder in which the original could be kept")

    def _make(self, folder: str) -> str:
        self._before_making(folder)
        os.makedirs(folder, 0o700, exist_ok=True)
        self.folders.append(folder)
        return folder


def remove(path: str) -> None:
    """Remove a file, even one that Windows holds to be read-only."""
    try:
        os.unlink(path)
    except PermissionError:
        if os.name != "nt":
            raise
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def _link(path: str, kept: str) -> bool:
    """Make a hard link, if this disk has them and shows them as such."""
    try:
        os.link(path, kept, follow_symlinks=os.link not in os.supports_follow_symlinks)
    except OSError:
        return False
    status = os.lstat(path)
    if status.st_nlink > 1 and os.path.samestat(status, os.lstat(kept)):
        return True
    remove(kept)
    return False


def _on_one_mount(folder: str, other: str) -> bool:
    """Return whether a file could be renamed from one folder to the other.

    Two mounts of one disk share a device, but Linux refuses a rename before it looks for it.
    """
    if os.stat(folder).st_dev != os.stat(other).st_dev:
        return False
    nothing = os.urandom(8).hex()
    try:
        os.rename(os.path.join(folder, nothing), os.path.join(other, nothing))
    except OSError as error:
        return error.errno != errno.EXDEV
    return True
