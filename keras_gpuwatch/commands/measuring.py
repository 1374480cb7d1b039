"""What `try` and `verify` share: the user's command, contained, and its failures as refusals."""

import contextlib
import os
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.console import printable
from keras_gpuwatch.tune.command import Command, CommandFailed, contained
from keras_gpuwatch.tune.contain.guard import CannotContain
from keras_gpuwatch.tune.notebook.file import NotANotebook, is_notebook
from keras_gpuwatch.tune.notebook.launch import notebook_in, words_for

INTERRUPTED = 130


def words_of(arguments: Namespace, name: str) -> list[str]:
    """Return the user's command. A `.py` file or a notebook runs under our own Python."""
    words: list[str] = arguments.command
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise Refusal(f"give the command that trains, as in: keras-gpuwatch {name} train.py")
    script = words[0]
    if is_notebook(script):
        return _for_notebook(script, words[1:])
    if not script.lower().endswith(".py"):
        return words
    if not os.path.isfile(script):
        script = shutil.which(script) or script
    if not os.path.isfile(script):
        raise Refusal(f"there is no file {script}")
    return [sys.executable, script, *words[1:]]


def _for_notebook(path: str, arguments: list[str]) -> list[str]:
    if not os.path.isfile(path):
        raise Refusal(f"there is no file {path}")
    if arguments:
        raise Refusal(f"a notebook takes no arguments. Put `{arguments[0]}` before its name.")
    try:
        return words_for(path)
    except NotANotebook as why:
        raise Refusal(f"{path} {why}.") from None


@contextlib.contextmanager
def _guarded(words: list[str], arguments: Namespace) -> Iterator[Command]:
    """A notebook runs in its own folder, as in Jupyter. The guard takes the one it starts in."""
    here = os.getcwd()
    with contextlib.ExitStack() as stack:
        try:
            if notebook := notebook_in(words):
                os.chdir(os.path.dirname(notebook))
            command = stack.enter_context(
                contained(words, arguments.fit, arguments.allow_network, arguments.all_fits)
            )
        finally:
            os.chdir(here)
        yield command


@contextlib.contextmanager
def users_command(words: list[str], arguments: Namespace) -> Iterator[Command]:
    """Being told to end counts as Ctrl-C. A second Ctrl-C waits until the files are back."""

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    numbers = [
        getattr(signal, name)
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
        if hasattr(signal, name)
    ]
    earlier = {
        number: signal.signal(number, interrupt)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        with _guarded(words, arguments) as command:
            yield command
    except CommandFailed as error:
        for line in error.output.splitlines():
            print(printable(line), file=sys.stderr)
        raise Refusal(str(error)) from None
    except CannotContain as error:
        raise Refusal(str(error)) from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
