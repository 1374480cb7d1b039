"""The `keras-gpuwatch` command."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keras_gpuwatch import __version__
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import load_report


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 on success, 1 where `--max-slowdown` is exceeded, and 2 for bad usage or input."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except (ReportError, ImportError, OSError) as error:
        print(f"keras-gpuwatch: {printable(str(error))}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-gpuwatch",
        description="See where a Keras fit runs, where its time goes, and what to change.",
        epilog="To watch a training script without changing it: KERAS_GPUWATCH=1 python train.py",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{demo,doctor,report,compare}")

    demo = commands.add_parser("demo", help="train a small CNN with a slow loader, then fix it")
    demo.add_argument("--log-dir", default="logs/demo", help="default: %(default)s")
    demo.set_defaults(command=_demo)

    doctor = commands.add_parser("doctor", help="say whether Keras will use a GPU, or why not")
    doctor.set_defaults(command=_doctor)

    report = commands.add_parser("report", help="show the latest fit's report")
    report.add_argument("dir", metavar="DIR", help="a log folder, a run in it, or a report file")
    report.add_argument("--html", metavar="FILE", help="write it as one self-contained page")
    report.set_defaults(command=_report)

    compare = commands.add_parser("compare", help="show two fits side by side")
    compare.add_argument("before", metavar="BEFORE", help="a log folder, run or report file")
    compare.add_argument("after", metavar="AFTER", help="the same")
    compare.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_percent,
        help="exit 1 if throughput fell by more than this",
    )
    compare.set_defaults(command=_compare)

    for command in (doctor, report, compare):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")
    return value


def _demo(arguments: argparse.Namespace) -> int:
    from keras_gpuwatch.commands.demo import run_demo

    run_demo(arguments.log_dir)
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from keras_gpuwatch.commands.doctor import run_doctor

    return run_doctor(arguments.json)


def _report(arguments: argparse.Namespace) -> int:
    from keras_gpuwatch.views.terminal import summary

    report = load_report(arguments.dir)
    if arguments.html:
        from keras_gpuwatch.views.html import page_html

        page = page_html(report)
        Path(arguments.html).expanduser().write_text(page, encoding="utf-8", errors="replace")
    if arguments.json:
        show(json.dumps(report.to_dict(), indent=2))
    elif arguments.html:
        show(f"Wrote {arguments.html}")
    else:
        # The logs may have moved since the fit.
        folder = files.resolve(arguments.dir)
        folder = files.split(folder)[0] if folder.endswith(".json") else folder
        settings = replace(report.environment.settings, log_dir=folder)
        report = replace(report, environment=replace(report.environment, settings=settings))
        show(summary(report, every_finding=True))
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from keras_gpuwatch.views.compare import run_compare

    return run_compare(
        arguments.before,
        arguments.after,
        as_json=arguments.json,
        max_slowdown=arguments.max_slowdown,
    )
