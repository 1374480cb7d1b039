"""Recognises an out-of-memory error of any framework, and reads its size from the message."""

import re

_OUT_OF_MEMORY = re.compile(r"out of memory|\bOOM\b|(can't|cannot|failed to) allocate", re.I)
_ON_HOST = re.compile(r"CPUAllocator|device:CPU|allocator \w*cpu|host memory", re.I)
_SIZE = re.compile(r"allocat(?:e|ing) (?:request for )?([\d.]+) ?(b|[kmgtpe]i?b)", re.I)
_TENSOR = re.compile(r"tensor with shape ?\[([\d,]+)\] and type (\w+)")
_BYTES = {"float": 4, "double": 8, "half": 2, "bfloat16": 2, "int32": 4, "int64": 8, "bool": 1}


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def is_on_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _ON_HOST.search(str(error)) is not None


def asked_mib(error: BaseException) -> float | None:
    if size := _SIZE.search(str(error)):
        return float(size[1]) * 1024.0 ** ("bkmgtpe".index(size[2][0].lower()) - 2)
    if (tensor := _TENSOR.search(str(error))) and tensor[2] in _BYTES:
        mib = _BYTES[tensor[2]] / 2**20
        for length in tensor[1].split(","):
            mib *= int(length)
        return mib
    return None
