"""Keeps the images that an `ImageDataGenerator`'s iterator loads, before it transforms them.

Keras passes each of the iterator's `filepaths` to `load_img`, which takes a file in memory too. So
while a batch is made, that list holds each image already resized, in a format with no compression.
No pixel and no random draw changes, and everyone else still sees the paths.
"""

import contextvars
import functools
import io
import sys
from typing import Any

from keras_gpuwatch.keeping.functions import file_stamp
from keras_gpuwatch.keeping.store import Store

_SETTINGS = ("color_mode", "target_size", "interpolation", "keep_aspect_ratio")
_STORE = "gpuwatch_store"
_is_making_batch = contextvars.ContextVar("is_making_batch", default=False)


def keras_of_iterator(value: Any) -> Any:
    """Return the Keras whose iterator over image files this is, or else None."""
    for kind in type(value).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("keras", "tf_keras") and "filepaths" in vars(kind):
            return sys.modules[package]
    return None


def is_kept(iterator: Any) -> bool:
    return _STORE in vars(iterator)


def kept(iterator: Any, folder: str | None) -> Any:
    """Have the iterator keep its images from now on, and return it."""
    if is_kept(iterator):
        return iterator
    iterator.__class__, store = _keeping_class(iterator.__class__), Store(folder)
    vars(iterator)[_STORE] = lambda: store  # so that what copies or compares the iterator skips it
    return iterator


def resized(iterator: Any, path: str) -> bytes:
    """Return the image as the iterator loads it, as the bytes of a file."""
    image = keras_of_iterator(iterator).utils.load_img(path, **_settings_of(iterator))
    file = io.BytesIO()
    image.save(file, "PPM" if image.mode in ("L", "RGB") else "TIFF")
    return file.getvalue()


def _settings_of(iterator: Any) -> dict[str, Any]:
    return {name: getattr(iterator, name) for name in _SETTINGS}


class _KeptFiles:
    """Stands for the list of paths while a batch is made."""

    def __init__(self, iterator: Any, paths: list[str]) -> None:
        self._iterator, self._paths = iterator, paths

    def __getitem__(self, index: int) -> io.BytesIO:
        path, store = self._paths[index], vars(self._iterator)[_STORE]()
        name, stamp = f"{path}{_settings_of(self._iterator)}", repr(file_stamp(path))
        image = store.get(name, stamp)
        if image is None:
            image = resized(self._iterator, path)
            store.put(name, stamp, image)
        return io.BytesIO(image)


@functools.cache
def _keeping_class(base: Any) -> type:
    def making_batch(make: Any, *args: Any) -> Any:
        token = _is_making_batch.set(True)
        try:
            return make(*args)
        finally:
            _is_making_batch.reset(token)

    class Keeping(base):  # type: ignore[misc]
        @property
        def filepaths(self) -> Any:
            paths = super().filepaths
            return _KeptFiles(self, paths) if _is_making_batch.get() else paths

        def __getitem__(self, index: int) -> Any:
            return making_batch(super().__getitem__, index)

        def __next__(self) -> Any:
            return making_batch(super().__next__)

    Keeping.__name__ = Keeping.__qualname__ = base.__name__
    Keeping.__module__ = base.__module__  # `verify` puts back the state of Keras's objects
    return Keeping
