"""The child process of `doctor`. It tells each fact as it learns it, in case it then crashes."""

import contextlib
import dataclasses
import importlib
import json
import sys
from pathlib import Path

from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.backends.private import missing_names
from keras_gpuwatch.backends.registry import devices_for
from keras_gpuwatch.commands.doctor.facts import MARK, ListedGpu
from keras_gpuwatch.console import Console
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.system import cuda
from keras_gpuwatch.system.gpus import GpuSet
from keras_gpuwatch.system.machine import describe_machine

_MAKERS = {"0x10de": "NVIDIA", "0x8086": "Intel", "0x1002": "AMD"}
_DISPLAY_CLASS = "0x03"
_EXPECTED_SUM = 8**3


def display_adapters(bus: Path = Path("/sys/bus/pci/devices")) -> tuple[str, ...]:
    """Return the makers of the GPUs on the PCI bus, driver or not. Only Linux tells."""
    makers = []
    for device in sorted(bus.glob("*")):
        with contextlib.suppress(OSError, KeyError):
            if (device / "class").read_text().startswith(_DISPLAY_CLASS):
                makers.append(_MAKERS[(device / "vendor").read_text().strip()])
    return tuple(makers)


def _tell(**facts: object) -> None:
    """Print facts for the parent, on a line that it can tell from a framework's own output."""
    print(MARK + json.dumps(encode(facts)), flush=True)


def _cards() -> GpuSet:
    gpus = GpuSet(Console())
    gpus.open()
    return gpus


def _machine() -> None:
    """Tell what the driver and the PCI bus say, and then whether CUDA starts."""
    gpus = _cards()
    machine = describe_machine(gpus.cards, gpus.error_code)
    machine = dataclasses.replace(machine, adapters=display_adapters())
    _tell(machine=machine)
    _tell(machine=dataclasses.replace(machine, cuda_error=cuda.start()))


def _keras(backend: str) -> None:
    """Load Keras, and look up the private names that we need of it and of the backend."""
    importlib.import_module(backend)
    try:
        _tell(keras_version=import_keras().__version__)
    except Exception as error:  # noqa: BLE001
        _tell(keras_failure=_in_one_line(error.__cause__ or error))
    _tell(missing_names=missing_names(backend))


def _in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _framework(backend: str) -> None:
    """Tell how the framework was built, which GPUs it lists, and where a small product runs."""
    devices = devices_for(backend)
    assert devices is not None
    _tell(framework=devices.framework())
    accelerators = [devices.accelerator(label) for label in devices.list_gpus()]
    _tell(framework=dataclasses.replace(devices.framework(), gpus=len(accelerators)))
    if accelerators:
        gpus = _cards()
        listed = []
        for gpu in accelerators:
            card = gpus.identify(gpu)
            listed.append(ListedGpu(gpu.label, gpu.name, card.gpu.index if card else None))
        _tell(listed=listed)
    where, total = devices.multiply()
    if total != _EXPECTED_SUM:
        raise ArithmeticError(f"the result summed to {total}, not {_EXPECTED_SUM}")
    _tell(product_on=where[0])


def main(subject: str) -> None:
    try:
        if subject == "machine":
            _machine()
        else:
            _keras(subject)
            _framework(subject)
    except Exception as error:
        _tell(error=_in_one_line(error))
        raise


if __name__ == "__main__":
    main(sys.argv[1])
