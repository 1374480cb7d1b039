"""Where a model is, on any framework. Looking never starts or reserves a device."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any, Protocol

from keras_gpuwatch.backends.keras import layers
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.devices import Framework, LayerPlacement, Placement
from keras_gpuwatch.system.gpus import Accelerator

CPU = "CPU:0"

_MAX_LAYERS = 300
_MAX_NAME = 120
_MAX_BATCH_PARTS = 64


class DeviceView(Protocol):
    """The functions of `backends/<framework>/devices.py`. A device is a label like "GPU:0"."""

    def locate(self, value: Any) -> tuple[str, ...]:
        """The local devices that hold a tensor or variable; none if it is not one."""

    def values_in_flight(self, model: Any) -> dict[int, Any]:
        """By the variable's id, the values that a running fit keeps outside the model."""

    def step_devices(self, model: Any, weights_on: set[str]) -> set[str]:
        """Where the step runs. Call it on the training thread."""

    def devices_in_use(self) -> set[str]:
        """With no model to go by: the devices that the framework has worked on, if known."""

    def accelerator(self, label: str) -> Accelerator:
        """Describe a GPU that is already in use."""

    def cpu_scope(self) -> str | None:
        """The setting, if any, that holds the calling thread's work on the CPU."""

    def framework(self) -> Framework:
        """What the installation offers, without starting CUDA."""

    def list_gpus(self) -> list[str]:
        """For `doctor`: start the framework, and return its GPUs."""

    def multiply(self) -> tuple[tuple[str, ...], float]:
        """For `doctor`: convolve and square an 8 x 8 matrix of ones, compiled as Keras would.

        That takes cuDNN and the compiler, which can fail apart. Returns where it ran, and the sum.
        """


def is_gpu(label: str) -> bool:
    return label.startswith(("GPU", "MPS", "XPU"))


def look(devices: DeviceView, model: Any, stepped: bool) -> Placement | None:
    """Return where `model` is, or None if that cannot be told yet."""
    in_flight = devices.values_in_flight(model)

    def locate(variable: Any) -> tuple[str, ...]:
        return devices.locate(in_flight.get(id(variable), layers.stored_value(variable)))

    rows = []
    parameters = parameters_on_gpu = 0
    for name, kind, weights in layers.weights_by_layer(model):
        placed = [(_size(weight), where) for weight in weights if (where := locate(weight))]
        if not placed:
            continue
        in_layer = sum(size for size, _ in placed)
        parameters += in_layer
        parameters_on_gpu += sum(size for size, where in placed if any(map(is_gpu, where)))
        labels = _ordered(label for _, where in placed for label in where)
        rows.append(LayerPlacement(name[:_MAX_NAME], kind, in_layer, labels))
    if rows:
        step = devices.step_devices(model, {label for row in rows for label in row.devices})
    elif stepped:
        step = devices.devices_in_use()
    else:
        return None
    if not step:
        return None
    on_gpu = any(map(is_gpu, step))
    return Placement(
        on_gpu=on_gpu,
        weights_on_gpu_pct=100 * parameters_on_gpu / parameters if parameters else None,
        layers=_bounded(rows, on_gpu),
        layers_omitted=max(len(rows) - _MAX_LAYERS, 0),
        optimizer_devices=_ordered(
            label for variable in layers.optimizer_variables(model) for label in locate(variable)
        ),
        step_devices=_ordered(step),
    )


def batch_devices(devices: DeviceView, batch: Any) -> tuple[str, ...]:
    found: set[str] = set()
    for part in islice(leaves(batch), _MAX_BATCH_PARTS):
        if type(part).__module__ == "numpy":
            found.add(CPU)
        else:
            found.update(devices.locate(part))
    return _ordered(found)


def _size(weight: Any) -> int:
    return math.prod(int(length or 0) for length in weight.shape)


def _ordered(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(labels), key=lambda label: (label[:3], len(label), label)))


def _bounded(rows: list[LayerPlacement], on_gpu: bool) -> tuple[LayerPlacement, ...]:
    """Return the rows that fit, in order. Those that are where they should be are cut first."""
    expected = [all(is_gpu(label) == on_gpu for label in row.devices) for row in rows]
    kept = sorted(range(len(rows)), key=expected.__getitem__)[:_MAX_LAYERS]
    return tuple(rows[position] for position in sorted(kept))
