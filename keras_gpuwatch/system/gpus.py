"""Chooses the cards to watch and samples them. All but the results stay on one thread."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.system import cuda, nvml
from keras_gpuwatch.system.card_reader import CardReader, Values
from keras_gpuwatch.system.nvml import Card, NvmlError
from keras_gpuwatch.system.sampler import Tally
from keras_gpuwatch.system.visible import find_card, with_uuid

_FAULTS_BEFORE_REST = 3
_REST_SAMPLES = 30


@dataclass(frozen=True)
class Accelerator:
    """A GPU as a framework knows it."""

    label: str  # such as "GPU:0"
    ordinal: int | None = None  # CUDA's; None for another maker's GPU
    name: str | None = None
    uuid: str | None = None
    allocator: Callable[[], Values] = dict


class _Watched:
    def __init__(self, gpu: Gpu, reader: CardReader | None) -> None:
        self.gpu = gpu
        self.reader = reader
        self.allocators: list[Callable[[], Values]] = []
        self.tally = Tally()
        self.faults = 0  # in a row


class GpuSet:
    def __init__(self, console: Console) -> None:
        self.cards: list[Card] = []
        self.problem: str | None = None
        self.error_code: int | None = None
        self._console = console
        self._watched: dict[int, _Watched] = {}

    def open(self) -> None:
        try:
            self.cards = nvml.cards()
            self.problem = None if self.cards else "NVML lists no GPU"
        except NvmlError as error:
            self.problem, self.error_code = str(error), error.code

    def identify(self, accelerator: Accelerator) -> Card | None:
        """Return the card behind a framework's GPU, or None if that cannot be told."""
        if accelerator.ordinal is None or not self.cards:
            return None
        uuid = accelerator.uuid or cuda.device_uuid(accelerator.ordinal)
        return find_card(self.cards, accelerator.ordinal, uuid, accelerator.name)

    def named(self, devices: Sequence[int | str]) -> list[Card]:
        """Return the cards with these NVML indices or UUIDs, and warn of any that is not there."""
        by_index = {card.gpu.index: card for card in self.cards}
        found: dict[int | str, Card | None] = {}
        for device in devices:
            if isinstance(device, str):
                found[device] = with_uuid(self.cards, device)
            else:
                found[device] = by_index.get(device)
        if self.cards and (absent := [device for device, card in found.items() if card is None]):
            present = ", ".join(f"{card.gpu.index} ({card.gpu.uuid})" for card in self.cards)
            self._console.warn(
                "devices", f"devices={absent} names no GPU here; NVML has {present}."
            )
        return [card for card in found.values() if card is not None]

    def watch(self, cards: list[Card], used: list[tuple[Accelerator, Card | None]]) -> None:
        """Watch `cards` from now on. `used` pairs each of the model's GPUs with its card."""
        watched = {}
        for card in cards:
            index = card.gpu.index
            kept = self._watched.get(index)
            if kept is not None and kept.gpu.memory_total_mib == card.gpu.memory_total_mib:
                watched[index] = kept
            else:  # a new card, or the same one narrowed to a MIG instance
                watched[index] = _Watched(card.gpu, CardReader(card))
        owners: dict[int, list[Accelerator]] = {}
        for position, (accelerator, match) in enumerate(used):
            if match is not None:
                owners.setdefault(match.gpu.index, []).append(accelerator)
            elif not self.cards:  # with no NVML, the framework's numbering is the only one
                index = position if accelerator.ordinal is None else accelerator.ordinal
                alone = _Watched(Gpu(index, accelerator.name), None)
                watched[index] = self._watched.get(index, alone)
                owners.setdefault(index, []).append(accelerator)
        for index, entry in watched.items():
            own = owners.get(index, [])
            labels = tuple(accelerator.label for accelerator in own)
            entry.gpu = dataclasses.replace(
                entry.gpu, used_by_model=bool(own), framework_devices=labels
            )
            entry.allocators = [accelerator.allocator for accelerator in own]
        dropped = [entry for entry in self._watched.values() if entry not in watched.values()]
        self._watched = watched
        for entry in dropped:
            _close(entry)

    def sample(self, steady: bool) -> Values:
        """Read every watched card, and return the values by scalar tag."""
        scalars = {}
        for index, entry in self._watched.items():
            values = self._read(entry)
            with self._console.guard("allocator memory", entry.allocators.clear):
                for allocator in entry.allocators:  # several, where a card is split
                    for name, value in allocator().items():
                        values[name] = values.get(name, 0.0) + value
            if entry.gpu.earlier_peak_mib is None and "allocator_peak_mib" in values:
                # A first reading after the first step may hold that step's own peak.
                peak_mib = 0.0 if steady else values["allocator_peak_mib"]
                entry.gpu = dataclasses.replace(entry.gpu, earlier_peak_mib=peak_mib)
            entry.tally.add(values, steady)
            scalars.update({f"gpu{index}/{name}": value for name, value in values.items()})
        return scalars

    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(
            dataclasses.replace(entry.gpu, readings=entry.tally.stats())
            for _, entry in sorted(self._watched.items())
        )

    def close(self) -> None:
        for entry in self._watched.values():
            _close(entry)

    def _read(self, entry: _Watched) -> Values:
        """Read a card. One that keeps failing is tried only now and then."""
        if entry.reader is None:
            return {}
        if entry.faults >= _FAULTS_BEFORE_REST and entry.faults % _REST_SAMPLES:
            entry.faults += 1
            return {}
        try:
            values = entry.reader.read()
        except NvmlError as error:
            self._failed(entry, error)
            return {}
        entry.faults = 0
        return values

    def _failed(self, entry: _Watched, error: NvmlError) -> None:
        entry.faults += 1
        name = f"GPU {entry.gpu.index}"
        if error.code in nvml.LOST:
            self._console.warn(name, f"{name} is no longer watched ({error}).")
            _close(entry)
        elif entry.faults == _FAULTS_BEFORE_REST:
            self._console.warn(name, f"{name} gives no readings for now ({error}).")
        elif error.code == nvml.UNINITIALIZED:  # someone else shut NVML down
            nvml.optional("Init")


def _close(entry: _Watched) -> None:
    reader, entry.reader = entry.reader, None
    entry.allocators = []
    if reader is not None:
        reader.close()
