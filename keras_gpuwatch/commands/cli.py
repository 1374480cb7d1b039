"""The `keras-gpuwatch` command: its arguments, and which module answers them."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence

from keras_gpuwatch import __version__
from keras_gpuwatch.console import printable
from keras_gpuwatch.record.codec import ReportError


class Refusal(Exception):
    """A command cannot do what was asked. The message says why."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Return 0 on success, 1 where a check or a gate fails, and 2 for bad usage or input.
    """
    arguments = _parser().parse_args(argv)
    try:
        module = importlib.import_module(f"keras_gpuwatch.commands.{arguments.module}")
        return int(module.run(arguments))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Refusal, ReportError, ImportError, OSError) as error:
        print(f"keras-gpuwatch: {printable(str(error))}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-gpuwatch",
        description="See where a Keras fit runs, where its time goes, and what to change.",
        epilog="To watch a training script without changing it: KERAS_GPUWATCH=1 python train.py",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, purpose: str, module: str = "") -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.set_defaults(module=module or name)
        if name != "demo":
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    demo = add("demo", "watch a script with a slow loader, fix it, and train it again")
    demo.add_argument("--log-dir", default="logs/demo", help="default: %(default)s")
    add("doctor", "say whether Keras will use a GPU, or why not")
    _add_try_options(
        add("try", "run your script briefly, and find what makes it faster", "try_command")
    )
    _add_verify_options(
        add("verify", "check that an edited script trains the same, and time the whole job")
    )
    _add_report_options(add("report", "show the latest fit's report"))
    _add_compare_options(add("compare", "show two fits side by side"))
    capture = add("capture", "read a saved profiler capture")
    capture.add_argument("path", metavar="PATH", help="its folder or file")
    return parser


def _add_try_options(command: argparse.ArgumentParser) -> None:
    writing = command.add_mutually_exclusive_group()
    writing.add_argument(
        "--diff", action="store_true", help="print the verified patch, and write nothing"
    )
    writing.add_argument(
        "--fix", action="store_true", help="write the verified patch into your files"
    )
    command.add_argument(
        "--unsafe-fixes", action="store_true", help="also admit changes that alter training"
    )
    command.add_argument(
        "--only", metavar="ID,...", help="these trials, in place of the diagnosis's choice"
    )
    _add_measuring_options(command)


def _add_verify_options(command: argparse.ArgumentParser) -> None:
    _add_measuring_options(command)
    earlier = command.add_mutually_exclusive_group()
    earlier.add_argument(
        "--against", metavar="REV", default="HEAD", help="git's earlier version; default: HEAD"
    )
    earlier.add_argument(
        "--staged", action="store_true", help="compare with what `git add` has staged"
    )
    earlier.add_argument(
        "--before", metavar="PATH", help="an earlier copy of the script, or of this folder"
    )


def _add_measuring_options(command: argparse.ArgumentParser) -> None:
    """Add what `try` and `verify` share: the user's command, and how to run it."""
    command.add_argument(
        "--seconds",
        metavar="N",
        type=_above_zero(float),
        help="the most time to spend on measuring; default: 120",
    )
    command.add_argument(
        "--fit",
        metavar="N",
        type=_above_zero(int),
        help="measure only the Nth fit, and run the earlier ones in full",
    )
    command.add_argument(
        "--all-fits",
        action="store_true",
        help="go on past the first fit even where connections cannot all be stopped",
    )
    command.add_argument(
        "--allow-network", action="store_true", help="let the script make connections"
    )
    command.add_argument(
        "command",
        metavar="COMMAND",
        nargs=argparse.REMAINDER,
        help="train.py with its arguments, or train.ipynb, or any command after --",
    )


def _add_report_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("dir", metavar="DIR", help="a log folder, a run in it, or a report file")
    command.add_argument("--all", action="store_true", help="list every fit, one per row")
    command.add_argument("--html", metavar="FILE", help="write it as one self-contained page")


def _add_compare_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("before", metavar="BEFORE", help="a log folder, run or report file")
    command.add_argument("after", metavar="AFTER", help="the same")
    command.add_argument(
        "--html", metavar="FILE", help="write the comparison as one self-contained page"
    )
    command.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_percent,
        help="exit 1 if the steps, or the whole fit, got slower by more than this",
    )


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")
    return value


def _above_zero(kind: type[float]) -> Callable[[str], float]:
    """Return an argument type that takes only a finite number of this kind above zero."""

    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number
