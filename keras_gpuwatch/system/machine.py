"""Describes the NVIDIA side of the machine, to explain a GPU that goes unused."""

import os
import platform

from keras_gpuwatch.record.devices import Machine
from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.visible import visible_devices


def describe_machine(cards: list[nvml.Card], nvml_error: int | None) -> Machine:
    variable = os.getenv("CUDA_VISIBLE_DEVICES")
    visible = visible_devices(variable, [card.gpu.uuid for card in cards])
    cuda_version = driver_version = visible_cards = None
    if cards:
        cuda_version = nvml.optional("SystemGetCudaDriverVersion")
        driver_version = nvml.optional("SystemGetDriverVersion")
        visible_cards = len(visible)
    return Machine(
        platform.system(),
        cards=tuple(card.gpu for card in cards),
        nvml_error=nvml_error,
        driver_version=driver_version,
        driver_cuda_major=cuda_version // 1000 if cuda_version else None,
        cuda_visible_devices=variable,
        visible_cards=visible_cards,
    )
