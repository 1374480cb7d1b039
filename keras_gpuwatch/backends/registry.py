"""The backends. Each is a folder with an `adapter.py` and a `devices.py`."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, cast

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.devices import DeviceView

BACKENDS = ("tensorflow", "jax", "torch")


def adapter_for(model: Any, clock: Callable[[], float]) -> Adapter:
    name = _framework_of(model)
    kind = _module(name, "adapter").ADAPTER if name in BACKENDS else Adapter
    return cast(Adapter, kind(model, clock))


def devices_for(backend: str | None) -> DeviceView | None:
    return cast(DeviceView, _module(backend, "devices")) if backend in BACKENDS else None


def _module(backend: str | None, name: str) -> Any:
    return importlib.import_module(f"keras_gpuwatch.backends.{backend}.{name}")


def _framework_of(model: Any) -> str | None:
    """Go by the model's base classes, and otherwise by Keras's backend. Imports nothing."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    for name in BACKENDS:
        if name in packages:
            return name
    keras = sys.modules.get("keras") or sys.modules.get("tf_keras")
    return str(keras.backend.backend()) if keras else None
