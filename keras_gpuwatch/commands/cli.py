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
    """Exit 0 on success, 1 where a check or a gate fails, and 2 for bad usage or input."""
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

    def add(name: str, purpose: str, module: str = "") -> Callable[..., object]:
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.set_defaults(module=module or name)
        if name != "demo":
            command.add_argument("--json", action="store_true", help="print JSON")
        return command.add_argument

    option = add("demo", "watch a script with a slow loader, fix it, and train it again")
    option("--log-dir", default="logs/demo", help="default: %(default)s")

    add("doctor", "say whether Keras will use a GPU, or why not")

    def add_command(option: Callable[..., object]) -> None:
        how_long = "the most time to spend on measuring; default: 120"
        option("--seconds", metavar="N", type=_above_zero(float), help=how_long)
        one_fit = "measure only the Nth fit, and run the earlier ones in full"
        option("--fit", metavar="N", type=_above_zero(int), help=one_fit)
        all_fits = "go on past the first fit even where connections cannot all be stopped"
        option("--all-fits", action="store_true", help=all_fits)
        option("--allow-network", action="store_true", help="let the script make connections")
        what = "train.py with its arguments, or train.ipynb, or any command after --"
        option("command", metavar="COMMAND", nargs=argparse.REMAINDER, help=what)

    option = add(
        "try",
        "run your script briefly, and find what makes it faster",
        "try_command",
    )
    writing = commands.choices["try"].add_mutually_exclusive_group().add_argument
    writing("--diff", action="store_true", help="print the verified patch, and write nothing")
    writing("--fix", action="store_true", help="write the verified patch into your files")
    option("--unsafe-fixes", action="store_true", help="also admit changes that alter training")
    option("--only", metavar="ID,...", help="these trials, in place of the diagnosis's choice")
    add_command(option)

    add_command(
        add("verify", "check that an edited script trains the same, and time the whole job")
    )
    earlier = commands.choices["verify"].add_mutually_exclusive_group().add_argument
    earlier("--against", metavar="REV", default="HEAD", help="git's earlier version; default: HEAD")
    earlier("--staged", action="store_true", help="compare with what `git add` has staged")
    earlier("--before", metavar="PATH", help="an earlier copy of the script, or of this folder")

    option = add("report", "show the latest fit's report")
    option("dir", metavar="DIR", help="a log folder, a run in it, or a report file")
    option("--all", action="store_true", help="list every fit, one per row")
    option("--html", metavar="FILE", help="write it as one self-contained page")

    option = add("compare", "show two fits side by side")
    option("before", metavar="BEFORE", help="a log folder, run or report file")
    option("after", metavar="AFTER", help="the same")
    option("--html", metavar="FILE", help="write the comparison as one self-contained page")
    limit = "exit 1 if the steps, or the whole fit, got slower by more than this"
    option("--max-slowdown", metavar="PERCENT", type=_percent, help=limit)

    option = add("capture", "read a saved profiler capture")
    option("path", metavar="PATH", help="its folder or file")
    return parser


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")
    return value


def _above_zero(kind: type[float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number
