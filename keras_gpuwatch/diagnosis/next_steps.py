"""The commands that we offer as a next step, in the form that works where the fit ran."""

import os
import re
import shlex
import subprocess

from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.report import Report

_SCRIPT = re.compile(r"(\w[\w.-]*\.py):\d+")  # a file in a subfolder is seldom the script itself
_NOTEBOOK = re.compile(r"([^`]+\.ipynb), cell \d")


def command(report: Report, arguments: str) -> str:
    """Return a command of ours between backticks: for a shell, or for a notebook's cell."""
    name = "%gpuwatch" if report.environment.in_notebook else "keras-gpuwatch"
    return f"`{name} {arguments}`"


def program(report: Report) -> str:
    """Return the arguments by which `try` and `verify` are told what to run."""
    environment = report.environment
    if environment.in_notebook:
        return path_argument(environment.notebook_file or "YOUR_NOTEBOOK.ipynb")
    if notebook := _NOTEBOOK.match(report.source.place or ""):
        return shell_argument(notebook[1])
    script = _SCRIPT.fullmatch(report.source.place or "")
    return script[1] if script else "YOUR_SCRIPT.py"


def verify_command(report: Report) -> str:
    """Return the command that checks the user's own edit."""
    return command(report, f"verify {program(report)}")


def nearby(path: str) -> str:
    """Return `path` from the working folder, if it is under that."""
    with ignoring(OSError):  # the working folder may have been deleted
        return path.removeprefix(os.getcwd() + os.sep)
    return path


def path_argument(path: str) -> str:
    """Return `path` as one argument for this system's shell, shortened as by `nearby`."""
    return shell_argument(nearby(path))


def shell_argument(text: str) -> str:
    """Return `text` as one argument for this system's shell."""
    if os.name == "nt":
        return subprocess.list2cmdline([text])
    return shlex.quote(text)
