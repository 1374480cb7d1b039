"""The calls by which native libraries change files, where Python itself sees no file opened.

Only needed where the kernel cannot announce those changes, as on Windows and macOS.
"""

import functools
import glob
import os
import pathlib
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.after_import import after_import

Announce = Callable[..., None]  # takes an action, a path, a destination and `os.open`'s flags

_REPLACES, _UPDATES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR | os.O_CREAT


def _write(announce: Announce, path: str, *_: Any) -> None:
    announce("write", path, flags=_REPLACES)


def _open(announce: Announce, path: str, mode: Any = "r", *_: Any) -> None:
    """Announce the opening of a file, unless it is only for reading."""
    if (mode := os.fsdecode(mode)) != "r":
        announce("write", path, flags=_REPLACES if "w" in mode else _UPDATES)


def _copy(announce: Announce, _: str, destination: Any, *__: Any) -> None:
    _write(announce, os.fsdecode(destination))


def _rename(announce: Announce, path: str, destination: Any, *_: Any) -> None:
    announce("rename", path, os.fsdecode(destination))


def _remove(announce: Announce, path: str, *_: Any) -> None:
    for inner in (path, *pathlib.Path(path).rglob("*")):
        announce("remove", str(inner))


def _make_folders(announce: Announce, path: str, *_: Any) -> None:
    for folder in (*reversed(pathlib.Path(path).absolute().parents), path):
        announce("create", str(folder))


def _prefix(
    announce: Announce, path: str, *_: Any, pattern: str = "[._]*", flags: int = _UPDATES
) -> None:
    """Announce that files will be made whose names are `path` and then `pattern`."""
    _make_folders(announce, os.path.dirname(path) or ".")
    announce("claim", glob.escape(os.path.abspath(path)) + pattern, flags=flags)


def _events(announce: Announce, path: str, *_: Any) -> None:
    """Announce this process's event files in that folder."""
    _prefix(announce, os.path.join(path, "events.out.tfevents"), pattern=f".*.{os.getpid()}.*")


def claim_folder(announce: Announce, path: str, *_: Any) -> None:
    """Announce that tf.data may add files anywhere in that folder."""
    _prefix(announce, path, pattern="", flags=0)


_TF = "tensorflow.python"
# By module and name: the keyword of the path, which is also the first argument, and the effect.
_CALLS: dict[str, dict[str, tuple[str, Callable[..., None]]]] = {
    "h5py._hl.files": {"make_fid": ("name", _open)},
    "cv2": {"imwrite": ("filename", _write)},
    "torch.serialization": {"_open_zipfile_writer": ("name_or_buffer", _write)},
    "pyarrow.parquet": {"ParquetWriter.__init__": ("where", _write)},
    f"{_TF}.lib.io._pywrap_file_io": {
        **dict.fromkeys(("DeleteFile", "DeleteRecursively"), ("filename", _remove)),
        **dict.fromkeys(("CreateDir", "RecursivelyCreateDir"), ("dirname", _make_folders)),
        "WritableFile": ("filename", _open),
        "CopyFile": ("src", _copy),
        "RenameFile": ("src", _rename),
    },
    f"{_TF}.lib.io.tf_record": {"TFRecordWriter.__init__": ("path", _write)},
    f"{_TF}.checkpoint.checkpoint": {"TrackableSaver.save": ("file_prefix", _prefix)},
    f"{_TF}.ops.gen_summary_ops": {"create_summary_file_writer": ("logdir", _events)},
    "tensorflow": {
        "io.write_file": ("filename", _write),
        "data.Dataset.cache": ("filename", _prefix),
        "data.Dataset.save": ("path", claim_folder),
        "data.Dataset.snapshot": ("path", claim_folder),
    },
}


def announce_native_writes(announce: Announce) -> None:
    """Wrap each of those calls once its library is imported."""

    def wrapper(keyword: str, effect: Any, call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if keyword in kwargs:
            path, rest = kwargs[keyword], args
        elif args:
            path, rest = args[0], args[1:]
        else:
            return call(*args, **kwargs)
        if hasattr(path, "numpy"):  # a tensor
            path = path.numpy()
        if isinstance(path, (str, bytes, os.PathLike)) and path and "://" not in str(path):
            effect(announce, os.fsdecode(path), *rest)
        return call(*args, **kwargs)

    def wrap_all(name: str, module: Any) -> None:
        from wrapt import wrap_function_wrapper  # not on the path yet as Python starts

        for attribute, how in _CALLS[name].items():
            wrap_function_wrapper(module, attribute, functools.partial(wrapper, *how))

    for name in _CALLS:
        after_import(name, functools.partial(wrap_all, name))
