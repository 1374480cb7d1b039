"""torch's devices. `backends.devices.DeviceView` says what each function does."""

import os
import re
import sys
from typing import Any

import torch

from keras_gpuwatch.record.devices import Framework
from keras_gpuwatch.system.gpus import Accelerator
from keras_gpuwatch.system.nvml import MIB

_MEMORY = {
    "allocator_used_mib": "allocated_bytes.all.current",
    "allocator_peak_mib": "allocated_bytes.all.peak",
    "allocator_reserved_mib": "reserved_bytes.all.current",
}


def locate(value: Any) -> tuple[str, ...]:
    if not isinstance(value, torch.Tensor) or value.is_meta or torch.nn.parameter.is_lazy(value):
        return ()
    kind = "GPU" if value.device.type == "cuda" else value.device.type.upper()
    return (f"{kind}:{value.device.index or 0}",)


def values_in_flight(model: Any) -> dict[int, Any]:
    return {}


def step_devices(model: Any, weights_on: set[str]) -> set[str]:
    return weights_on


def devices_in_use() -> set[str]:
    if torch.cuda.is_initialized():
        ordinals = range(torch.cuda.device_count())
        return {f"GPU:{ordinal}" for ordinal in ordinals if torch.cuda.memory_allocated(ordinal)}
    other_makers = torch.backends.mps.is_built() or getattr(torch.version, "xpu", None)
    return set() if other_makers else {"CPU:0"}


def accelerator(label: str) -> Accelerator:
    kind, _, number = label.partition(":")
    if kind == "MPS":
        used = torch.mps.current_allocated_memory
        return Accelerator(
            label, name="Apple GPU", allocator=lambda: {"allocator_used_mib": used() / MIB}
        )
    if kind != "GPU":
        return Accelerator(label)
    ordinal = int(number)
    properties = torch.cuda.get_device_properties(ordinal)
    retries_before = torch.cuda.memory_stats(ordinal).get("num_alloc_retries", 0)

    def allocator() -> dict[str, float]:
        stats = torch.cuda.memory_stats(ordinal)
        values = {name: stats[key] / MIB for name, key in _MEMORY.items() if key in stats}
        if "num_alloc_retries" in stats:
            values["allocator_retries"] = float(stats["num_alloc_retries"] - retries_before)
        return values

    uuid = str(properties.uuid) if hasattr(properties, "uuid") else None
    is_cuda = torch.version.cuda is not None  # ROCm builds also say "cuda"
    return Accelerator(label, ordinal if is_cuda else None, properties.name, uuid, allocator)


def cpu_scope() -> str | None:
    return None


def framework() -> Framework:
    started = torch.cuda.is_initialized()
    compiled_for = re.findall(r"\d+", " ".join(torch.cuda.get_arch_list())) if started else []
    capabilities = [int(number) / 10 for number in compiled_for]
    on_cpu = os.getenv("KERAS_TORCH_DEVICE", "").lower().startswith("cpu")
    # Keras has asked whether CUDA starts. Asking first would spoil later forks.
    failed = "keras" in sys.modules and not on_cpu and not torch.cuda.is_available()
    gpus = None
    if started:
        gpus = torch.cuda.device_count()
    elif failed:
        gpus = 0
    return Framework(
        "torch",
        str(torch.__version__),
        built_for_cuda=torch.version.cuda is not None,
        cuda_major=int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None,
        oldest_capability=min(capabilities, default=None),
        newest_capability=max(capabilities, default=None),
        gpus=gpus,
        kept_on_cpu_by="KERAS_TORCH_DEVICE=cpu" if on_cpu else None,
    )


def list_gpus() -> list[str]:
    if torch.backends.mps.is_available():
        return ["MPS:0"]
    if torch.cuda.is_available():
        return [f"GPU:{ordinal}" for ordinal in range(torch.cuda.device_count())]
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return ["XPU:0"]
    return []


def multiply() -> tuple[tuple[str, ...], float]:
    default = next(iter(list_gpus()), "CPU:0").replace("GPU", "cuda").lower()  # as Keras chooses
    ones = torch.ones((8, 8), device=os.getenv("KERAS_TORCH_DEVICE") or default)
    product = torch.nn.functional.conv2d(ones[None], ones[None, None, :1, :1])[0] @ ones
    return locate(product), float(product.sum())
