"""The placement table, for TensorBoard's Text tab."""

from collections.abc import Iterable

from keras_gpuwatch.console import printable
from keras_gpuwatch.record.devices import Devices

# Entities rather than backslashes: TensorBoard's Markdown does not know `\<`, among others.
_ENTITIES = {ord(char): f"&#{ord(char)};" for char in "\\`*_[]<>&|#!~$"}


def placement_markdown(devices: Devices) -> str:
    """Return tables of where the layers, the step and the batches are."""
    blocks = [f"**{escape_markdown(devices.summary or 'Placement is unavailable')}**"]
    placement = devices.placement
    if placement is not None:
        if placement.layers:
            rows = [
                (layer.name, layer.kind, f"{layer.parameters:,}", ", ".join(layer.devices))
                for layer in placement.layers
            ]
            blocks.append(_table(("Layer", "Type", "Parameters", "Device"), rows))
        if placement.layers_omitted:
            blocks.append(f"{placement.layers_omitted:,} more layers are left out.")
        parts = {
            "Training step": placement.step_devices,
            "Optimizer state": placement.optimizer_devices,
            "Batches, as they arrive": placement.batch_devices,
        }
        places = [(part, ", ".join(where) or "unavailable") for part, where in parts.items()]
        blocks.append(_table(("Part", "Device"), places))
    cards = [
        (", ".join(gpu.framework_devices), str(gpu.index), gpu.name or "unavailable", gpu.uuid)
        for gpu in devices.gpus
        if gpu.used_by_model and gpu.uuid
    ]
    if cards:
        blocks.append(_table(("Device", "Index in nvidia-smi", "Card", "UUID"), cards))
    if devices.host_ops:
        ops = [(op.name, f"{op.total_ms:,.2f}") for op in devices.host_ops]
        blocks.append(_table(("Op that ran on the host", "Time in the capture (ms)"), ops))
    return "\n\n".join(blocks)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, to be shown as it is inside a sentence or a table cell."""
    return printable(text).translate(_ENTITIES)
