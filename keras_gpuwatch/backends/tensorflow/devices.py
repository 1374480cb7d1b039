"""TensorFlow's devices. `backends.devices.DeviceView` says what each function does."""

import contextlib
import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from keras_gpuwatch.backends.private import private, private_module
from keras_gpuwatch.record.devices import Framework
from keras_gpuwatch.system import cuda
from keras_gpuwatch.system.gpus import Accelerator
from keras_gpuwatch.system.nvml import MIB

_DEVICE = re.compile(r"([A-Z]+):(\d+|\*)$")


def _labels(*names: str | None) -> tuple[str, ...]:
    matches = (_DEVICE.search(name or "") for name in names)
    return tuple(match[0].replace("*", "0") for match in matches if match)


def has_started() -> bool:
    """Whether TensorFlow has set up its devices.

    Until then, listing logical devices would freeze the user's device configuration.
    """
    return private(context.context_safe(), "_context_handle") is not None


def _logical_gpus() -> tuple[str, ...]:
    return _labels(*(device.name for device in tf.config.list_logical_devices("GPU")))


def locate(value: Any) -> tuple[str, ...]:
    if isinstance(value, tf.distribute.DistributedValues):
        return tuple(label for part in private(value, "_values") or () for label in locate(part))
    if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
        return locate(value.values)
    if isinstance(value, (tf.Tensor, tf.Variable)):
        return _labels(getattr(value, "device", None))
    return ()


def values_in_flight(model: Any) -> dict[int, Any]:
    return {}


def step_devices(model: Any, weights_on: set[str]) -> set[str]:
    # Unlike JAX and torch, TensorFlow runs ops where they are asked for and copies weights there.
    strategy = private(model, "_distribute_strategy", "_distribution_strategy")
    if strategy is not None:
        with contextlib.suppress(RuntimeError, NotImplementedError):  # the default strategy
            return set(_labels(*strategy.extended.worker_devices))
    if not has_started():
        return weights_on
    if cpu_scope():
        return {"CPU:0"}
    asked_for = _labels(context.context().device_name) or _logical_gpus()[:1]
    return {*asked_for, *(label for label in weights_on if "CPU" not in label)} or weights_on


def devices_in_use() -> set[str]:
    if not has_started() or tf.config.list_logical_devices("TPU"):
        return set()
    if cpu_scope() or not _logical_gpus():
        return {"CPU:0"}
    return {label for label in _logical_gpus() if _memory(label, None).get("allocator_peak_mib")}


def accelerator(label: str) -> Accelerator:
    # Logical GPUs count through the visible cards in physical order; a card may be split.
    visible = tf.config.get_visible_devices("GPU")
    slots = [
        (device, part.memory_limit)
        for device in tf.config.list_physical_devices("GPU")
        if device in visible
        for part in tf.config.get_logical_device_configuration(device)
        or [tf.config.LogicalDeviceConfiguration()]
    ]
    position = int(label.rpartition(":")[2])
    if position >= len(slots):
        return Accelerator(label)
    device, limit_mib = slots[position]
    limit_mib = _limit_mib(label) or limit_mib
    details = tf.config.experimental.get_device_details(device)
    ordinal = int(device.name.rpartition(":")[2]) if tf.test.is_built_with_cuda() else None
    name = details.get("device_name")
    return Accelerator(label, ordinal, name, allocator=lambda: _memory(label, limit_mib))


def _limit_mib(label: str) -> float | None:
    """Return the memory that TensorFlow settled on at its start: what was free, less a reserve."""
    eager = private_module("tensorflow.python.pywrap_tfe")
    lists = private_module("tensorflow.python.client.pywrap_tf_session")
    memory_bytes = private(lists, "TF_DeviceListMemoryBytes")
    if not (eager and memory_bytes and has_started()):
        return None
    devices = eager.TFE_ContextListDevices(private(context.context(), "_context_handle"))
    try:
        names = (
            lists.TF_DeviceListName(devices, i) for i in range(lists.TF_DeviceListCount(devices))
        )
        limits = [memory_bytes(devices, i) for i, name in enumerate(names) if name.endswith(label)]
    finally:
        eager.TF_DeleteDeviceList(devices)
    return limits[0] / MIB if limits else None


def _memory(label: str, limit_mib: float | None) -> dict[str, float]:
    try:
        info = tf.config.experimental.get_memory_info(label)
    except ValueError:  # an allocator that keeps no statistics
        return {}
    values = {"allocator_used_mib": info["current"] / MIB, "allocator_peak_mib": info["peak"] / MIB}
    if limit_mib:
        values["allocator_limit_mib"] = limit_mib
    return values


def cpu_scope() -> str | None:
    in_scope = has_started() and "CPU" in context.context().device_name
    return 'tf.device("/CPU:0")' if in_scope else None


def framework() -> Framework:
    facts = Framework("tensorflow", tf.__version__, built_for_cuda=tf.test.is_built_with_cuda())
    if has_started():
        present = len(tf.config.list_physical_devices("GPU"))
        hidden = present and not tf.config.get_visible_devices("GPU")
        facts = dataclasses.replace(
            facts,
            gpus=present,
            kept_on_cpu_by='tf.config.set_visible_devices([], "GPU")' if hidden else None,
        )
    if not facts.built_for_cuda:
        return facts
    build = _build_info()
    cuda_major, cudnn_major = (_major(build.get(f"{key}_version")) for key in ("cuda", "cudnn"))
    compiled_for = re.findall(r"\d+", str(build.get("cuda_compute_capabilities", "")))
    capabilities = [int(number) / 10 for number in compiled_for]
    if sys.platform == "win32":
        libraries = _dlls(build)
    else:
        libraries = _shared_objects(cuda_major, cudnn_major)
    return dataclasses.replace(
        facts,
        cuda_major=cuda_major,
        oldest_capability=min(capabilities, default=None),
        newest_capability=max(capabilities, default=None),
        missing_libraries=() if facts.gpus else cuda.missing_libraries(libraries),
    )


def _shared_objects(cuda_major: int | None, cudnn_major: int | None) -> list[str]:
    """Return how the names of the libraries begin that TensorFlow needs on Linux."""
    names = [f"lib{name}.so.{cuda_major or ''}" for name in ("cudart", "cublas", "cublasLt")]
    names += ["libcufft.so", "libcusolver.so", "libcusparse.so"]
    return [*names, f"libcudnn.so.{cudnn_major or ''}"]


def _dlls(build: dict[str, Any]) -> list[str]:
    """Return the libraries that TensorFlow needs on Windows.

    The build's own `cudart_dll_name` is of a file that CUDA 11 does not have.
    """
    names = ("cudart", "cublas", "cublasLt", "cufft", "curand", "cusolver", "cusparse", "cudnn")
    versions = {name: build.get(f"{name.removesuffix('Lt')}_version") for name in names}
    return [name + version.strip('"') + ".dll" for name, version in versions.items() if version]


def _build_info() -> dict[str, Any]:
    """Return what TensorFlow was built with.

    Recent wheels keep their CUDA versions only in a header.
    """
    found = {}
    for header in Path(tf.sysconfig.get_include()).glob("external/*/cuda/cuda/cuda_config.h"):
        with contextlib.suppress(OSError):
            defines = re.findall(r"#define TF_(\w+) +(.+)", header.read_text(encoding="utf-8"))
            found.update({name.lower(): value for name, value in defines})
    return {**found, **tf.sysconfig.get_build_info()}


def _major(version: object) -> int | None:
    match = re.match(r'"?(?:64_(\d\d)\d|(\d+))', str(version))  # "64_112" is 11.2 on Windows
    return int(match[1] or match[2]) if match else None


def list_gpus() -> list[str]:
    return list(_logical_gpus())


def multiply() -> tuple[tuple[str, ...], float]:
    def product(ones: Any) -> Any:
        images = tf.nn.conv2d(ones[None, :, :, None], tf.ones((1, 1, 1, 1)), 1, "SAME")
        return tf.matmul(images[0, :, :, 0], tf.exp(ones - 1))

    # Keras 3 compiles with XLA on a GPU, and Keras 2 does not.
    with_xla = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 16) and bool(list_gpus())
    result = tf.function(product, jit_compile=with_xla)(tf.ones((8, 8)))
    return locate(result), float(tf.reduce_sum(result))
