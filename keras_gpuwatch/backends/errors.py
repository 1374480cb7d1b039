"""Recognises an out-of-memory error of any framework, and reads what its message tells."""

import re
from typing import Literal

from keras_gpuwatch.measure.step import size_mib

_COPY = "Dst tensor is not initialized"  # TensorFlow found no room for a copy
_LIBRARY = re.compile(r"CU[A-Z]+_STATUS_ALLOC_FAILED")
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|\bOOM\b|(can't|cannot|failed to) allocate|not enough memory|std::bad_alloc"
    rf"|Invalid buffer size: [\d.]+ [GM]i?B|{_COPY}|{_LIBRARY.pattern}",
    re.I,
)
_ON_HOST = re.compile(r"CPUAllocator|device:CPU|allocator \w*cpu|host memory|std::bad_alloc", re.I)
_SOURCE = re.compile(r"tensor from \S+")
_SIZE = re.compile(
    r"(?:allocat(?:e|ing) (?:request for )?|buffer size: )([\d.]+) ?(b|[kmgtpe]i?b)", re.I
)
_TENSOR = re.compile(r"tensor with shape ?\[([\d,]+)\] and type (\w+)")
_NODE = re.compile(r"\{\{node ([^\s}]+)")
_DTYPES = {"float": "float32", "double": "float64", "half": "float16"}


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def is_on_host(error: BaseException) -> bool:
    message = _SOURCE.sub("", str(error))  # a copy runs out where it goes to
    return isinstance(error, MemoryError) or _ON_HOST.search(message) is not None


def purpose(error: BaseException) -> Literal["arrays", "library"] | None:
    """What the memory was for, if it was not for one of the model's tensors."""
    if _COPY in str(error) and "_EagerConst" in str(error):
        return "arrays"
    return "library" if _LIBRARY.search(str(error)) else None


def asked_mib(error: BaseException) -> float | None:
    """Return the size of the request that failed, if the message tells it."""
    if size := _SIZE.search(str(error)):
        power = "bkmgtpe".index(size[2][0].lower())
        return float(size[1]) * 1024.0 ** (power - 2)
    if tensor := _TENSOR.search(str(error)):
        return size_mib(asked_shape(error), _DTYPES.get(tensor[2], tensor[2]))
    return None


def asked_shape(error: BaseException) -> tuple[int, ...]:
    """Return the shape of the tensor that failed. Only TensorFlow without XLA tells it."""
    tensor = _TENSOR.search(str(error))
    return tuple(map(int, tensor[1].split(","))) if tensor else ()


def scopes(error: BaseException) -> list[str]:
    """The names around the op that failed, outermost first."""
    node = _NODE.search(str(error))
    return node[1].split("/")[:-1] if node else []
