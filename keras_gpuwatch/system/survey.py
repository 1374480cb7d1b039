"""The work of the GPU thread: find out which cards the model is on, then keep reading them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.devices import Framework, Machine, Placement
from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.gpus import Accelerator, GpuSet
from keras_gpuwatch.system.machine import describe_machine


class FrameworkView(Protocol):
    def accelerator(self, label: str) -> Accelerator: ...

    def framework(self) -> Framework: ...


class Survey:
    """Finds the model's cards. `update` is the GPU thread's, and any thread may read the rest.

    Args:
        chosen: The cards that the user asked for, if any.
        idle_cards: Whether to watch every card when the model is on none.
    """

    def __init__(
        self, console: Console, chosen: tuple[int | str, ...] | None, idle_cards: bool
    ) -> None:
        self.gpus = GpuSet(console)
        self.machine: Machine | None = None
        self.framework: Framework | None = None
        self.opened = False
        self._console = console
        self._chosen = chosen
        self._idle_cards = idle_cards
        self._labels: list[str] | None = None
        self._used: list[tuple[Accelerator, nvml.Card | None]] = []

    def update(self, view: FrameworkView | None, placement: Placement | None, final: bool) -> None:
        """Follow `placement`. Unless `final`, None means that it is not known yet."""
        if not self.opened:
            self.gpus.open()
            self.opened = True
        cards = self.gpus.cards
        if placement is None and not final and not self._chosen and len(cards) > 1:
            return  # any of them may be another worker's
        on_gpu = placement is not None and placement.on_gpu
        devices = placement.step_devices if placement else ()
        labels = _gpu_labels(placement) if placement else []
        if labels != self._labels:
            self._follow([self._described(view, label) for label in labels])
            self._labels = labels
        has_gpu = cards or self.gpus.error_code == nvml.VERSION_MISMATCH
        if view and has_gpu and devices and not on_gpu and self.machine is None:
            self.machine = describe_machine(cards, self.gpus.error_code)
            with self._console.guard("the check for an unused GPU"):
                self.framework = view.framework()

    def knows(self, placement: Placement) -> bool:
        """Whether `summary` can name the physical cards yet."""
        return not placement.on_gpu or self._labels == _gpu_labels(placement)

    def summary(self, placement: Placement) -> str:
        return _on_devices(placement, self._used if self.knows(placement) else ())

    def _described(self, view: FrameworkView | None, label: str) -> Accelerator:
        describe: Callable[[str], Accelerator] = view.accelerator if view else Accelerator
        with self._console.guard("naming the GPU"):
            return describe(label)
        return Accelerator(label)

    def _follow(self, accelerators: list[Accelerator]) -> None:
        """Watch the cards that the user chose, or else those of these GPUs."""
        used = [(accelerator, self.gpus.identify(accelerator)) for accelerator in accelerators]
        own = [card for _, card in used if card is not None]
        if self._chosen:
            watched = self.gpus.named(self._chosen)
        elif self._idle_cards and (not own or len(own) < len(used)):
            watched = self.gpus.cards
        else:
            watched = own
        self.gpus.watch(watched, used)
        self._used = used


def _on_devices(
    placement: Placement, used: Sequence[tuple[Accelerator, nvml.Card | None]] = ()
) -> str:
    """Say where a model runs, as in "on GPU 0, GeForce RTX 2060".

    GPUs are named by NVML's index if every card is known, and otherwise as the framework does.
    """
    if not placement.on_gpu:
        kinds = {label.partition(":")[0] for label in placement.step_devices}
        return "on " + " and ".join(sorted(kinds))
    labels = _gpu_labels(placement)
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


def _gpu_labels(placement: Placement) -> list[str]:
    """Return the framework's labels for the GPUs that run the step."""
    if not placement.on_gpu:
        return []
    return [label for label in placement.step_devices if not label.startswith("CPU")]


def _listed(items: list[str]) -> str:
    """Return a text such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
