"""The backends. Each is a folder with an `adapter.py` and a `devices.py`."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, cast

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.devices import DeviceView
from keras_gpuwatch.backends.private import check, why_off
from keras_gpuwatch.backends.private_names import Feature

BACKENDS = ("tensorflow", "jax", "torch")


def check_private_names(model: Any = None) -> None:
    """Turn off what needs a private name that the model's framework, or else Keras's, has lost."""
    check(_framework_of(model))


def adapter_for(model: Any, clock: Callable[[], float]) -> Adapter:
    """Return the adapter for the model's framework, or the plain one if we have none."""
    check_private_names(model)
    name = _framework_of(model)
    if name not in BACKENDS or why_off(Feature.BACKEND):
        return Adapter(model, clock)
    return cast(Adapter, _module(name, "adapter").ADAPTER(model, clock))


def devices_for(backend: str | None) -> DeviceView | None:
    """Return what tells where a backend's tensors are, or None where that cannot be told."""
    if backend not in BACKENDS or why_off(Feature.BACKEND) or why_off(Feature.PLACEMENT):
        return None
    return cast(DeviceView, _module(backend, "devices"))


def _module(backend: str | None, name: str) -> Any:
    return importlib.import_module(f"keras_gpuwatch.backends.{backend}.{name}")


def _framework_of(model: Any) -> str | None:
    """Return the framework of the model's base classes, or else Keras's. It imports nothing."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    for name in BACKENDS:
        if name in packages:
            return name
    keras = sys.modules.get("keras") or sys.modules.get("tf_keras")
    return str(keras.backend.backend()) if keras else None
