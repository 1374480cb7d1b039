"""Finds the line in the user's own code at which a change can be made."""

import functools
import os
import sys
from types import FrameType

from keras_gpuwatch.console import ignoring

_PACKAGES = ("keras", "tf_keras", "tensorflow", "jax", "torch", "keras_gpuwatch")
_DEMO = os.path.join("commands", "demo.py")  # it plays the user


@functools.lru_cache(maxsize=1024)
def in_framework(filename: str) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _PACKAGES)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    is_inside = filename.startswith(folders) and not filename.endswith(_DEMO)
    return is_inside or "__autograph_generated_file" in filename


def place(filename: str, line: int) -> str | None:
    """Such as "train.py:12"; None for a line of a framework's."""
    if in_framework(filename):
        return None
    with ignoring(OSError):  # the working directory may have been deleted
        filename = filename.removeprefix(os.getcwd() + os.sep)
    return f"{filename}:{line}"


def users_frame(frame: FrameType) -> FrameType:
    """`frame`, or the nearest of its callers that is no framework's."""
    while in_framework(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    return frame
