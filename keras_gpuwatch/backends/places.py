"""Finds the line in the user's own code at which a change can be made."""

import functools
import os
import sys
import sysconfig
from types import FrameType

from keras_gpuwatch.backends.cells import cell_line, joined_place
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.origins import Origin

_PACKAGES = ("keras", "tf_keras", "tensorflow", "jax", "torch", "keras_gpuwatch")
_HOME = os.path.dirname(os.path.dirname(__file__))
_HOOKS = os.path.join(_HOME, "tune", "contain")
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib") + os.sep)  # "Lib" may be "lib"


def plugged_backend() -> str:
    """Return the package that holds Keras's backend if that is a plug-in, such as `keras_mlx`."""
    backend = getattr(sys.modules.get("keras.src.backend.config"), "backend", str)
    return f"keras_{backend()}"


@functools.lru_cache(maxsize=1024)
def in_framework(filename: str) -> bool:
    """Whether a file is Keras's, a framework's or ours."""
    packages = (*_PACKAGES, plugged_backend())
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    return filename.startswith(folders) or "__autograph_generated_file" in filename


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether a file is neither Python's, nor a framework's, nor of any installed package."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep))
    is_pythons = os.path.normcase(filename).startswith((_STANDARD_LIBRARY, "<frozen", "<string"))
    return not (is_installed or is_pythons or in_framework(filename))


def place(filename: str, line: int) -> str | None:
    """Such as "train.py:12" or "cell [3], line 12"; None for a line of a framework's."""
    if in_framework(filename):
        return None
    if in_cell := joined_place(filename, line) or cell_line(filename, line):
        return str(in_cell)
    with ignoring(OSError):  # the working directory may have been deleted
        filename = filename.removeprefix(os.getcwd() + os.sep)
    return f"{filename}:{line}"


def users_frame(frame: FrameType) -> FrameType:
    """`frame`, or the nearest of its callers that is no framework's."""
    while in_framework(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def calling_place() -> str | None:
    """The user's line that led here. None where a framework is acting on its own account."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(filename := frame.f_code.co_filename):
        if in_framework(filename) and not filename.startswith(_HOOKS):
            return None
        frame = frame.f_back
    return frame and place(frame.f_code.co_filename, frame.f_lineno)


def with_place(scope: str, origin: Origin) -> Origin:
    """Return a captured op's origin with the user's line that made it, if there is one."""
    places = (place(file, line) for file, line in origin.lines if is_users(file))
    return origin._replace(place=next(places, None), lines=())
