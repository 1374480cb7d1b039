"""Says where a model runs, as in "on GPU 0, GeForce RTX 2060"."""

from collections.abc import Sequence

from keras_gpuwatch.record.devices import Placement
from keras_gpuwatch.system.gpus import Accelerator
from keras_gpuwatch.system.nvml import Card


def on_devices(placement: Placement, used: Sequence[tuple[Accelerator, Card | None]] = ()) -> str:
    """Name the GPUs by NVML's index if every card is known, else as the framework does."""
    if not placement.on_gpu:
        kinds = {label.partition(":")[0] for label in placement.step_devices}
        return "on " + " and ".join(sorted(kinds))
    labels = gpu_labels(placement)
    names = [(card.gpu.name if card else None) or accelerator.name for accelerator, card in used]
    indices = sorted({card.gpu.index for _, card in used if card})
    known = bool(used) and all(card for _, card in used)
    if known:
        noun = "GPUs" if len(indices) > 1 else "GPU"
        line = f"{noun} {_listed(list(map(str, indices)))}"
    else:
        line = _listed(labels)
    if any(names):
        line += ", " + _listed(list(dict.fromkeys(filter(None, names))))
    if known and labels != [f"GPU:{index}" for index in indices]:
        line += f" ({_listed(labels)} in this process)"
    if placement.weights_on_gpu_pct is not None and placement.weights_on_gpu_pct <= 99:
        line += f", with {100 - placement.weights_on_gpu_pct:.0f}% of the weights on the CPU"
    return f"on {line}"


def gpu_labels(placement: Placement) -> list[str]:
    """Return the framework's labels for the GPUs that run the step."""
    if not placement.on_gpu:
        return []
    return [label for label in placement.step_devices if not label.startswith("CPU")]


def _listed(items: list[str]) -> str:
    """Return a text such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
