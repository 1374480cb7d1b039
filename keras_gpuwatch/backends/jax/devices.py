"""JAX's devices. `backends.devices.DeviceView` says what each function does."""

import importlib.util
import os
from typing import Any

import jax
from jax._src import xla_bridge

from keras_gpuwatch.backends.keras.layers import optimizer_variables
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.record.devices import Framework
from keras_gpuwatch.system.gpus import Accelerator
from keras_gpuwatch.system.nvml import MIB

_OLDEST_CAPABILITY = {13: 7.5, 12: 5.2}  # by the CUDA version of the plugin
_KINDS = {"CUDA": "GPU", "ROCM": "GPU", "METAL": "MPS"}
_MEMORY = {
    "allocator_used_mib": "bytes_in_use",
    "allocator_peak_mib": "peak_bytes_in_use",
    "allocator_limit_mib": "bytes_limit",
}


def _label(device: Any) -> str:
    # `id` counts across processes; `local_hardware_id` is CUDA's ordinal.
    number = device.local_hardware_id
    kind = _KINDS.get(device.platform.upper(), device.platform.upper())
    return f"{kind}:{device.id if number is None else number}"


def _local_devices() -> list[Any]:
    return list(jax.local_devices()) if xla_bridge.backends_are_initialized() else []


def locate(value: Any) -> tuple[str, ...]:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return ()
    # The sharding is known without waiting for the array, and even after it has been donated.
    devices = getattr(getattr(value, "sharding", None), "addressable_devices", ())
    return tuple(map(_label, devices))


def values_in_flight(model: Any) -> dict[int, Any]:
    state = private(model, "_jax_state")
    if not state or private(model, "_jax_state_synced") is not False:
        return {}
    groups = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_variables,
        "optimizer_variables": optimizer_variables(model),
    }
    return {
        id(variable): value
        for key, variables in groups.items()
        for variable, value in zip(variables, state.get(key) or (), strict=False)
    }


def step_devices(model: Any, weights_on: set[str]) -> set[str]:
    return weights_on


def devices_in_use() -> set[str]:
    devices = _local_devices()
    if devices and devices[0].platform == "cpu":
        return {"CPU:0"}
    return {_label(device) for device in devices if _memory(device).get("allocator_used_mib")}


def accelerator(label: str) -> Accelerator:
    for device in _local_devices():
        if _label(device) == label:
            is_cuda = "cuda" in device.client.platform_version.lower()
            ordinal = device.local_hardware_id if is_cuda else None
            return _accelerator(device, ordinal)
    return Accelerator(label)


def _accelerator(device: Any, ordinal: int | None) -> Accelerator:
    name = device.device_kind
    return Accelerator(_label(device), ordinal, name, allocator=lambda: _memory(device))


def _memory(device: Any) -> dict[str, float]:
    stats = device.memory_stats() or {}
    return {name: stats[key] / MIB for name, key in _MEMORY.items() if stats.get(key, -1) >= 0}


def cpu_scope() -> str | None:
    default = jax.config.jax_default_device
    on_cpu = getattr(default, "platform", default) == "cpu"
    return "jax.default_device" if on_cpu else None


def framework() -> Framework:
    plugins = [
        major for major in _OLDEST_CAPABILITY if importlib.util.find_spec(f"jax_cuda{major}_plugin")
    ]
    devices = _local_devices()
    kept_on_cpu_by = None
    if (jax.config.jax_platforms or "").split(",")[0] == "cpu":
        kept_on_cpu_by = "JAX_PLATFORMS=cpu"
    elif os.getenv("JAX_PLATFORM_NAME") == "cpu":
        kept_on_cpu_by = "JAX_PLATFORM_NAME=cpu"
    elif jax.config.values.get("jax_cuda_visible_devices") == "":
        kept_on_cpu_by = 'jax_cuda_visible_devices=""'
    return Framework(
        "jax",
        jax.__version__,
        built_for_cuda=bool(plugins),
        cuda_major=plugins[0] if plugins else None,
        oldest_capability=_OLDEST_CAPABILITY[plugins[0]] if plugins else None,
        gpus=sum("GPU" in _label(device) for device in devices) if devices else None,
        kept_on_cpu_by=kept_on_cpu_by,
    )


def list_gpus() -> list[str]:
    return [_label(device) for device in jax.local_devices() if device.platform != "cpu"]


def multiply() -> tuple[tuple[str, ...], float]:
    def product(ones: Any) -> Any:
        images = jax.lax.conv(ones[None, None], jax.numpy.ones((1, 1, 1, 1)), (1, 1), "SAME")
        return images[0, 0] @ jax.numpy.exp(ones - 1)

    result = jax.jit(product)(jax.numpy.ones((8, 8)))
    return locate(result), float(result.sum())
