"""From a CUDA ordinal to the physical card. NVML's index and CUDA's ordinal need not agree."""

import os
import re
from collections.abc import Sequence

from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.nvml import Card

_LEADING_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def visible_devices(value: str | None, uuids: Sequence[str | None]) -> list[int | str]:
    """Read `CUDA_VISIBLE_DEVICES` as the driver does, on a machine whose cards have `uuids`.

    Returns one entry per ordinal: a position in CUDA's own order of the cards, or a full UUID.
    """
    if value is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in value.split(",")]
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    found: list[int | str] = []
    for entry in entries:
        device = full_uuid(entry, uuids) if by_uuid else _position(entry, len(uuids))
        if device is None:
            break
        if device in found:
            return []
        found.append(device)
    return found


def full_uuid(prefix: str, uuids: Sequence[str | None]) -> str | None:
    """Return the only UUID that begins with `prefix`, or None. A MIG one is taken as it is."""
    if prefix.startswith("MIG-"):
        return prefix
    matches = [uuid for uuid in uuids if uuid and uuid.lower().startswith(prefix.lower())]
    if len(matches) == 1 and prefix.startswith("GPU-"):
        return matches[0]
    return None


def _position(entry: str, count: int) -> int | None:
    """Return the card's position that `entry` begins with, if there is such a card."""
    digits = _LEADING_INTEGER.match(entry)
    if digits and 0 <= int(digits[0]) < count:
        return int(digits[0])
    return None


def find_card(cards: list[Card], ordinal: int, uuid: str | None, name: str | None) -> Card | None:
    """Return the card behind a CUDA device, or None where that would be a guess."""
    if uuid:  # CUDA's have no prefix
        return with_uuid(cards, f"GPU-{uuid}") or with_uuid(cards, f"MIG-{uuid}")
    visible = visible_devices(os.getenv("CUDA_VISIBLE_DEVICES"), [card.gpu.uuid for card in cards])
    entry = visible[ordinal] if ordinal < len(visible) else None
    if isinstance(entry, str):
        return with_uuid(cards, entry)
    namesakes = [card for card in cards if name and card.gpu.name == name]
    if len(cards) == 1 or len(namesakes) == 1:
        return (namesakes or cards)[0]
    # CUDA puts the fastest card first and NVML goes by PCI address; equal cards keep that order.
    alike = len({card.gpu.name for card in cards}) == 1
    if entry is not None and (alike or os.getenv("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"):
        return cards[entry]
    return None


def with_uuid(cards: list[Card], prefix: str) -> Card | None:
    uuid = full_uuid(prefix, [card.gpu.uuid for card in cards])
    if uuid is None:
        return None
    if uuid.startswith("MIG-"):
        return nvml.mig_card(uuid, cards)
    return next(card for card in cards if card.gpu.uuid == uuid)
