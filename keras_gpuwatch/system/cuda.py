"""The CUDA driver and CUDA's libraries, as far as they tell which card is which and what lacks."""

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path

NO_DRIVER = -1


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def device_uuid(ordinal: int) -> str | None:
    """Return a CUDA device's UUID, if the framework has started CUDA. This never starts it."""
    driver = _driver()
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", getattr(driver, "cuDeviceGetUuid", None))
    if driver is None or get_uuid is None:
        return None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
        return None
    return str(uuid.UUID(bytes=raw.raw))


def start() -> int:
    """Return `cuInit`'s code. It spoils later forks, so this is for a throwaway process."""
    driver = _driver()
    return NO_DRIVER if driver is None else int(driver.cuInit(0))


def missing_libraries(names: Iterable[str]) -> tuple[str, ...]:
    """Return those of `names` that begin no file name on the loader's paths. Loads nothing."""
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    folders = [Path(folder) for folder in os.getenv(variable, "").split(os.pathsep) if folder]
    folders.append(Path(sys.prefix, "lib"))
    for root in sys.path:  # pip's copies, which the frameworks find by their own search paths
        folders.extend(Path(root, "nvidia").glob("*/lib"))
    known = bytearray()
    with contextlib.suppress(OSError):
        known += Path("/etc/ld.so.cache").read_bytes()
    for folder in folders:
        with contextlib.suppress(OSError):
            known += b"\0".join(map(os.fsencode, os.listdir(folder))) + b"\0"
    return tuple(name for name in names if name.encode() not in known)
