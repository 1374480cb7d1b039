"""`keras-gpuwatch compare`: two fits side by side, and a gate on their speed for CI."""

import json
from argparse import Namespace

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.report import write_page
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.store.reports import open_latest
from keras_gpuwatch.views import html, text
from keras_gpuwatch.views.compare import comparison
from keras_gpuwatch.views.comparing import compare, why_no_gate
from keras_gpuwatch.views.conclusions import Conclusions, conclude
from keras_gpuwatch.views.drawing import drawing
from keras_gpuwatch.views.page import document
from keras_gpuwatch.views.state import state_of


def run(arguments: Namespace) -> int:
    """Print the comparison. Return 1 if the gate of `--max-slowdown` fails."""
    names = arguments.before, arguments.after  # as the user typed them
    title = " against ".join(names)
    with drawing():
        before, after = map(_open, names)
        old, new = before.report, after.report
        result = compare(old, new, arguments.max_slowdown)
        blocks = comparison(before, after, names, result)
        if arguments.html:
            write_page(arguments.html, document(title, html.render(blocks)))
        if arguments.json:
            show(json.dumps(result, indent=2))
        else:
            show(text.render(blocks))
    if arguments.html and not arguments.json:
        show("\n" + printable(f"Wrote {arguments.html}: {title}"))
    if arguments.max_slowdown is not None and result["passed"] is None:
        place = arguments.after
        why = why_no_gate(new)
        if why is None:
            place = arguments.before
            why = why_no_gate(old) or "has no throughput figure"
        raise Refusal(f"cannot apply --max-slowdown: {place!r} {why}.")
    return 1 if result["passed"] is False else 0


def _open(place: str) -> Conclusions:
    fit, report = open_latest(place)
    return conclude(report, state_of(report, fit.paths))
