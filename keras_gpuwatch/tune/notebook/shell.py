"""The IPython that answers a notebook's `%` and `!` lines under the guard."""

import contextlib
import os
import re
import shutil
import subprocess
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import SList
from traitlets.config import Config

from keras_gpuwatch.console import printable, tell

_INSTALLERS = ("pip", "conda", "mamba", "micromamba", "uv")  # that IPython has a magic for
# One command of a line or a script. The guard would refuse its downloads and writes, but slowly.
_INSTALL = re.compile(
    r"(?m)(?:^|(?<=[;&|]))[ \t]*(?:sudo\s+)?(?:\S+\s+-m\s+|uv\s+|\S*/)?"
    r"(?:pip[\d.]*|conda|mamba|micromamba|uv|apt|apt-get)\s+(?:-\S+\s+)*"
    r"(?:install|uninstall|update|upgrade|remove|add)\b"
    r"""(?:\\\n|"[^"\n]*"|'[^'\n]*'|[<>]&|&>|[^;&|\n])*"""
)
_NO_COMMAND = "cd . "  # does nothing, in every system's shell
_NOT_ALLOWED = 126  # a shell's exit status for a program that it may not run
_BASH = shutil.which("bash") if os.name == "posix" else None


class Shell(InteractiveShell):  # type: ignore[misc]
    """An IPython that installs nothing.

    A program that the guard refuses fails as any `!` line may: quietly.
    """

    def system(self, command: str) -> None:
        self._run(self.var_expand(command, depth=1), None)

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        output = self._run(self.var_expand(command, depth=depth + 1), subprocess.PIPE)
        return SList(output.splitlines()) if split else output

    def run_line_magic(self, name: str, line: str, _stack_depth: int = 1) -> Any:
        if name in _INSTALLERS:
            _say_skipped(f"%{name} {line}")
            return None
        return super().run_line_magic(name, line, _stack_depth + 1)

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        if name not in ("bash", "sh", "shell", "script", "system", "sx"):
            return super().run_cell_magic(name, line, cell)
        if name == "shell":  # Colab's own name
            name = "bash"
        with contextlib.suppress(PermissionError):
            return super().run_cell_magic(name, line, _without_installs(cell))
        return None

    def _run(self, command: str, output: int | None) -> str:
        """Run a `!` line without its installs, and return its output if that is asked for."""
        command = _without_installs(command)
        status = 0
        printed = ""
        try:
            if command != _NO_COMMAND:
                done = subprocess.run(
                    command,
                    shell=True,
                    executable=_BASH,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT if output else None,
                    text=True,
                    errors="replace",
                    check=False,
                )
                status, printed = done.returncode, done.stdout or ""
        except PermissionError:  # the guard's notes name it
            status = _NOT_ALLOWED
        self.user_ns["_exit_code"] = status
        return printed


def start_shell(folder: str) -> Any:
    """Return a shell with a new `__main__`. It keeps no history, and its profile is in `folder`."""
    config = Config({"HistoryManager": {"enabled": False}})
    return Shell.instance(config=config, ipython_dir=folder)


def _without_installs(commands: str) -> str:
    """Return the commands with each install left out, and tell the user of each."""
    for found in _INSTALL.finditer(commands):
        _say_skipped(found[0].strip())
    return _INSTALL.sub(_NO_COMMAND, commands)


def _say_skipped(command: str) -> None:
    tell(f"keras-gpuwatch: skipped `{printable(command):.80}`, to leave your packages as they are.")
