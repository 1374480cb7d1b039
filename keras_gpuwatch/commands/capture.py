"""`keras-gpuwatch capture`: what a saved capture tells."""

import json
from argparse import Namespace
from pathlib import Path

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.store.capture import CaptureError, Reading, find_capture
from keras_gpuwatch.views import terminal, words


def run(arguments: Namespace) -> int:
    try:
        file = find_capture(Path(arguments.path).expanduser())
        reading = Reading(file)
    except CaptureError as error:
        raise Refusal(str(error)) from None
    if arguments.json:
        values = {"path": str(file), **reading.figures(), "layer_times": reading.layer_times}
        show(json.dumps(encode(values), indent=2))
        return 0
    figures = [
        ("Steps", f"{reading.steps:,}" if reading.steps else words.UNAVAILABLE),
        ("Step time", words.milliseconds(reading.step_ms)),
        ("Input wait, of a step", words.percent(reading.input_wait_share)),
        ("GPU busy, of a step", words.percent(reading.gpu_busy_share)),
    ]
    layers = [
        (row.name, row.kind, *map(words.milliseconds, (row.forward_ms, row.backward_ms)))
        for row in reading.layer_times
    ]
    heading = ("Time by layer, per step", "", "forward", "backward")
    by_layer = terminal.columns([heading, *layers], 2) if layers else ["Time by layer: unavailable"]
    show("\n".join([printable(str(file)), "", *terminal.columns(figures, 2), "", *by_layer]))
    return 0
