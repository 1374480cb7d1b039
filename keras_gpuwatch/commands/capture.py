"""`keras-gpuwatch capture`: what a saved capture tells."""

import json
import textwrap
from argparse import Namespace
from pathlib import Path

from keras_gpuwatch.backends.places import with_place
from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.record.model import LayerTime
from keras_gpuwatch.store.capture import CaptureError, Reading, TooLarge, find_capture
from keras_gpuwatch.views import words
from keras_gpuwatch.views.text import columns


def run(arguments: Namespace) -> int:
    """Print a capture's figures, its time by layer and its costliest ops."""
    try:
        file = find_capture(Path(arguments.path).expanduser())
        reading = Reading(file, complete=with_place)
    except TooLarge as error:
        raise Refusal(f"cannot read {file}: {error}") from None
    except CaptureError as error:
        raise Refusal(str(error)) from None
    rows = reading.layer_times
    notes = [*reading.notes(), *words.fused_notes(rows)]
    if rows and reading.between_steps_ms:
        rows += (LayerTime("between steps", "other", reading.between_steps_ms),)
    if arguments.json:
        values = {
            "path": str(file),
            **reading.figures(),
            "note": " ".join(notes) or None,
            "capture_ms": reading.capture_ms,
            "gpus": reading.cards,
            "layer_times": rows,
            "costly_ops": reading.costly_ops,
        }
        show(json.dumps(encode(values), indent=2))
        return 0
    said = [textwrap.wrap(printable(note), 100) for note in notes]
    blocks = [[printable(str(file))], _figures(reading), _layers(rows), _ops(reading), *said]
    show("\n\n".join("\n".join(lines) for lines in blocks if lines))
    return 0


def _figures(reading: Reading) -> list[str]:
    figures = [
        ("Steps", f"{reading.steps:,}" if reading.steps else words.UNAVAILABLE),
        ("Step time", words.milliseconds(reading.step_ms)),
        ("Input wait, of a step", words.percent(reading.input_wait_share)),
        ("GPU busy, of a step", words.percent(reading.gpu_busy_share)),
    ]
    if len(reading.cards) > 1 or not reading.steps:
        figures.append(("Whole capture", words.milliseconds(reading.capture_ms)))
        for card in sorted(reading.cards, key=lambda card: card.index):
            busy = words.milliseconds(card.busy_ms)
            figures.append((f"GPU {card.index}", f"{card.kernels:,} kernels, busy {busy}"))
    return columns(figures, 2)


def _layers(rows: tuple[LayerTime, ...]) -> list[str]:
    table = [("Time by layer, per step", "", "forward", "backward", "ops")]
    for row in rows:
        forward = words.milliseconds(row.forward_ms)
        backward = words.milliseconds(row.backward_ms)
        table.append((words.layer_name(row), row.kind, forward, backward, f"{row.ops:,}"))
    return columns(table, 2) if rows else []


def _ops(reading: Reading) -> list[str]:
    table = [("Costliest ops", "inputs", "belongs to", "of compute")]
    for op in reading.costly_ops:
        owner = " at ".join(filter(None, [op.owner, op.place])) or "unknown"
        table.append((op.name, op.shape or "", owner, words.percent(op.share)))
    return columns(table, 3) if reading.costly_ops else []
