"""File access for a log folder, which is a local path or a URL for TensorBoard's file layer."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.console import ignoring

_REPLACE_PAUSES_S = (0.01, 0.05, 0.2, 0.5)


def is_remote(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def resolve(path: "str | os.PathLike[str]") -> str:
    """Return `path` in a form that stays valid if the working directory changes."""
    text = os.fspath(path)
    if is_remote(text):
        return text
    return os.path.abspath(os.path.expanduser(text))


def join(path: str, *parts: str) -> str:
    if is_remote(path):
        return "/".join([path.removesuffix("/"), *parts])
    return os.path.join(path, *parts)


def split(path: str) -> tuple[str, str]:
    """Return the parent and the last name."""
    if is_remote(path):
        parent, _, name = path.rpartition("/")
        return parent, name
    return os.path.split(path)


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _gfile() as gfile:
        return bool(gfile.exists(path))


def names_in(folder: str) -> list[str]:
    """Return the sorted names in `folder`, or none if it does not exist."""
    if not exists(folder):
        return []
    if not is_remote(folder):
        return sorted(os.listdir(folder))
    with _gfile() as gfile:
        return sorted(name.strip("/") for name in gfile.listdir(folder))


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder under `folder` with its files' names. Links to folders are not followed."""
    if not is_remote(folder):
        yield from ((parent, names) for parent, _, names in os.walk(folder))
        return
    with _gfile() as gfile:
        yield from ((parent.rstrip("/"), list(names)) for parent, _, names in gfile.walk(folder))


def make_folder(path: str) -> bool:
    """Create a folder and its parents. Return False if it was already there."""
    if is_remote(path):
        if exists(path):
            return False
        with _gfile() as gfile:
            gfile.makedirs(path)
        return True
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


def read(path: str, limit: int) -> bytes:
    """Return at most `limit` bytes from the start of a file."""
    with _open(path, "rb") as file:
        return bytes(file.read(limit))


def remove(path: str) -> None:
    if not is_remote(path):
        os.remove(path)
        return
    with _gfile() as gfile:
        if hasattr(gfile, "remove"):  # TensorBoard's own layer cannot
            gfile.remove(path)


def replace(path: str, data: bytes) -> None:
    """Write a file so that a reader sees the old content or the new, never a part."""
    if is_remote(path):  # object stores publish a file whole, when it is closed
        with _open(path, "wb") as file:
            file.write(data)
        return
    partial = f"{path}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(data)
        # Windows refuses while anyone, such as the tab or a virus scanner, has the file open.
        for pause_s in _REPLACE_PAUSES_S:
            with ignoring(PermissionError):
                return os.replace(partial, path)
            time.sleep(pause_s)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def copy_in(local_file: str, path: str) -> None:
    with open(local_file, "rb") as source, _open(path, "wb") as target:
        shutil.copyfileobj(source, target, 1 << 24)


@contextlib.contextmanager
def _open(path: str, mode: str) -> Iterator[Any]:
    if is_remote(path):
        with _gfile() as gfile, gfile.GFile(path, mode) as file:
            yield file
    else:
        with open(path, mode) as file:
            yield file


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """Lend TensorBoard's file layer (TensorFlow's, where installed), raising only `OSError`."""
    from tensorboard.compat import tf

    try:
        yield tf.io.gfile
    except (tf.errors.OpError, ValueError, ImportError) as error:
        raise OSError(str(error)) from error
