"""The one adapter to NVML. Any call here can hang on a sick GPU: keep it off the main thread."""

import os
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.record.devices import Gpu

try:
    import pynvml
except (ImportError, Warning):  # the deprecated `pynvml` distribution warns, which -W error raises
    pynvml = None

MIB = 2**20

UNINITIALIZED = 1
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
VERSION_MISMATCH = 18
UNKNOWN = 999
UNSUPPORTED = {2, 3, 4, FUNCTION_NOT_FOUND, 25}  # also a bad argument, permission or struct version
NO_DATA_YET = {6, 7, 21, 27}
LOST = {15, 16}

_WHY_NOT = {
    LIBRARY_NOT_FOUND: "no NVIDIA driver was found",
    DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    VERSION_MISMATCH: "the NVIDIA driver and its library differ in version",
}

_initialised_in: int | None = None  # a process id, since NVML does not survive a fork


class NvmlError(Exception):
    """Stands in for the binding's errors, which cannot be hashed or compared."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(_WHY_NOT.get(code, text))
        self.code = code


@dataclass(frozen=True, eq=False)
class Card:
    gpu: Gpu
    handle: Any
    instance: Any = None  # the handle of the MIG instance in use


def call(function: str, *arguments: Any) -> Any:
    """Call the binding's `nvml<function>`, or raise `NvmlError`."""
    if pynvml is None:
        raise NvmlError(UNKNOWN, "the package nvidia-ml-py cannot be imported")
    try:
        return binding(f"nvml{function}")(*arguments)
    except pynvml.NVMLError as error:
        raise NvmlError(error.value, f"NVML says {error}") from None
    except (UnicodeDecodeError, getattr(pynvml, "NVMLLibraryMismatchError", UnicodeDecodeError)):
        raise NvmlError(FUNCTION_NOT_FOUND, f"this driver cannot answer {function}") from None


def binding(name: str) -> Any:
    """Return a name from the binding, which an old release may lack."""
    if not hasattr(pynvml, name):
        raise NvmlError(FUNCTION_NOT_FOUND, f"this nvidia-ml-py has no {name}")
    return getattr(pynvml, name)


def optional(function: str, *arguments: Any) -> Any:
    """Like `call`, with None for a failure."""
    try:
        result = call(function, *arguments)
    except NvmlError:
        return None
    return result.decode(errors="replace") if isinstance(result, bytes) else result


def initialise() -> None:
    """Initialise NVML for good: the count is the process's, and shutting down gains nothing."""
    global _initialised_in
    call("Init")
    _initialised_in = os.getpid()


def cards() -> list[Card]:
    """Return every card that this process may look at, or raise `NvmlError`."""
    if _initialised_in != os.getpid() or optional("DeviceGetCount") is None:
        initialise()
    count = call("DeviceGetCount")
    handles = [optional("DeviceGetHandleByIndex", index) for index in range(count)]
    return [_card(index, handle) for index, handle in enumerate(handles) if handle is not None]


def mig_card(uuid: str, among: list[Card]) -> Card | None:
    """Return the card that holds the MIG instance `uuid`, narrowed to that instance."""
    instance = optional("DeviceGetHandleByUUID", uuid)
    if instance is None:
        return None
    parent = optional("DeviceGetDeviceHandleFromMigDeviceHandle", instance)
    parent_uuid = None if parent is None else optional("DeviceGetUUID", parent)
    for card in among:
        if parent_uuid and card.gpu.uuid == parent_uuid:
            return _card(card.gpu.index, card.handle, instance)
    return None


def _card(index: int, handle: Any, instance: Any = None) -> Card:
    memory = optional("DeviceGetMemoryInfo", handle if instance is None else instance)
    capability = optional("DeviceGetCudaComputeCapability", handle)
    gpu = Gpu(
        index,
        name=optional("DeviceGetName", handle),
        uuid=optional("DeviceGetUUID", handle),
        memory_total_mib=memory.total / MIB if memory is not None and memory.total else None,
        compute_capability=float("{}.{}".format(*capability)) if capability else None,
        max_sm_clock_mhz=optional("DeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
    )
    return Card(gpu, handle, instance)
