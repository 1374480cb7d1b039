"""`keras-gpuwatch compare`: two fits side by side, and a gate on throughput for CI."""

import json
from argparse import Namespace

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.report import write_page
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.store.reports import open_latest
from keras_gpuwatch.views.compare import compare, comparison_html, comparison_text
from keras_gpuwatch.views.drawing import drawing
from keras_gpuwatch.views.html import document


def run(arguments: Namespace) -> int:
    (old_fit, old), (new_fit, new) = open_latest(arguments.before), open_latest(arguments.after)
    with drawing():
        result, names = compare(old, new, arguments.max_slowdown), (old_fit.name, new_fit.name)
        title = " against ".join(names)
        if arguments.html:
            write_page(arguments.html, document(title, comparison_html(old, new, names)))
        show(json.dumps(result, indent=2) if arguments.json else comparison_text(old, new, result))
    if arguments.html and not arguments.json:
        show("\n" + printable(f"Wrote {arguments.html}: {title}"))
    if arguments.max_slowdown is not None and result["passed"] is None:
        lacking = arguments.after if old.samples_per_s else arguments.before
        raise Refusal(f"cannot apply --max-slowdown: {lacking!r} has no throughput figure.")
    return 1 if result["passed"] is False else 0
