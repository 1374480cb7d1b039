"""`%%gpuwatch try`: measures the fixes on a cell's fit, and adds a cell that has them."""

import argparse
import shlex
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

from IPython.core.error import UsageError

from keras_gpuwatch.tune.in_process import NotPossibleHere, Request
from keras_gpuwatch.tune.live.job import Unsupported
from keras_gpuwatch.tune.notebook.cell_trials import CannotTry, CellTrials, Tried
from keras_gpuwatch.tune.progress import SearchProgress, sentence
from keras_gpuwatch.views import notebook, summary, trials
from keras_gpuwatch.views.blocks import Block, Heading, Line, Row, Table
from keras_gpuwatch.views.conclusions import conclude

_NAME = "%%gpuwatch try"
_USAGE = f"{_NAME} [--seconds N] [--only ID,...] [--allow-network]"
_FOR_THE_FILE = "`%gpuwatch try YOUR_NOTEBOOK.ipynb`"
_TO_TRAIN = f"To train from this cell, remove its `{_NAME}` line."


def try_cell(shell: Any, line: str, cell: str) -> None:
    """Answer the magic. Nothing is trained, and no cell of the user's is changed."""
    display = _Display(shell)
    try:
        request = _request(line, display)
        tried = CellTrials(shell, f"%%gpuwatch {line}\n{cell}", request).run()
    except (CannotTry, NotPossibleHere, Unsupported) as why:
        display.show([])
        raise UsageError(sentence(str(why))) from None
    except BaseException:
        display.show([])
        raise
    display.show(_answer(tried))
    if tried.cell:
        shell.set_next_input(tried.cell, replace=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{sentence(message)} Write: {_USAGE}")


def _request(line: str, display: "_Display") -> Request:
    """Read the magic's options, or raise `UsageError`."""
    parser = _Parser(add_help=False)
    parser.add_argument("command", choices=["try"])
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--only")
    parser.add_argument("--allow-network", action="store_true")
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        request = Request.checked(given.only, given.seconds, given.allow_network)
    except ValueError as why:
        raise UsageError(sentence(str(why))) from None
    return request._replace(show=display.show_progress, name=f"`{_NAME}`", command=_FOR_THE_FILE)


class _Display:
    """One output, which is added once the cell has reached its fit, and is then replaced."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self._shown: notebook.Bundle | None = None

    def show(self, blocks: Sequence[Block]) -> None:
        content = notebook.bundle(blocks) if blocks else notebook.NOTHING
        if content != (self._shown or notebook.NOTHING):
            is_update = self._shown is not None
            self._publisher.publish(content, transient={"display_id": self._id}, update=is_update)
            self._shown = content

    def show_progress(self, progress: SearchProgress) -> None:
        if not progress.running:
            return
        doing = sentence(progress.describe())
        if progress.left_s is not None:
            doing += f" At most about {max(progress.left_s, 1):.0f} s were left as it began."
        done = [
            Line((trial.id, trial.outcome.replace("_", " "), f"{trial.speedup:.2f}x"))
            for trial in progress.trials
            if trial.speedup
        ]
        self.show(
            [
                Heading("Measuring fixes", doing, command="try"),
                Table(("Trial", "Outcome", "Speed-up of an epoch"), done, text_columns=2),
                Row("Note", "Interrupt the kernel to stop early, with the results so far.", True),
            ]
        )


def _answer(tried: Tried) -> list[Block]:
    """Return the blocks that replace the progress once the trials are over."""
    found = conclude(tried.results.report)
    return [
        trials.heading(found),
        trials.plan(found.report),
        Row("Next", _next_step(tried)),
        *trials.measurements(found.report),
        *summary.cards(found, trials.unsolved(found)),
    ]


def _next_step(tried: Tried) -> str:
    if tried.cell:
        return (
            "Run the new cell below, which trains with these edits. To keep them for later runs, "
            f"make them in your cells, and remove the `{_NAME}` line and the new cell."
        )
    if tried.why_no_cell:
        return (
            f"Make the edits, and run their cells again. No cell was added, since "
            f"{tried.why_no_cell}. {_TO_TRAIN}"
        )
    return f"Nothing was trained. {_TO_TRAIN}"
