"""Follows the machine's other processes: real runs in the project, and other keepers.

Only new processes are examined, so a look costs little more than listing their ids.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Sequence

import psutil

from keras_gpuwatch.tune.contain import processes
from keras_gpuwatch.tune.contain.effects import VARIABLE
from keras_gpuwatch.tune.contain.python_command import is_python, split_options

KEEPER_MARK = "keras-gpuwatch-keeper"  # a keeper's last word, which follows its project's folder
_YOUNG_S = 3.0  # until then a process may still turn into another program
_FRESH_S = 0.05
_BUSY_SHARE, _BUSY_WINDOW_S = 0.3, 0.3  # of a core, for a notebook's kernel to count as running
_INSTALLED = re.compile(r"[/\\](site-packages|dist-packages|bin|Scripts|\.[^/\\.][^/\\]*)[/\\]")


class Neighbours:
    """Knows what else runs on this machine. Safe for any thread.

    Args:
        command: The process that started the keeper. Its ancestors and descendants are no runs.

    Attributes:
        program: The name of the program that the user trains with, which may be an installed one.
    """

    def __init__(self, project: str, command: psutil.Process) -> None:
        self._project, self._command = project, command
        self.program = ""
        self._ancestors = {command.pid, *(parent.pid for parent in processes.ancestors(command))}
        self._known: set[int] = set()
        self._ours = {process.pid: process for process in processes.family(command.pid)}
        self._runs: dict[int, psutil.Process] = {}
        self._kernels: dict[int, _Kernel] = {}
        self._keepers: dict[int, str] = {}
        self._looked_at = 0.0
        self._lock = threading.Lock()

    def real_run(self) -> str | None:
        """Return words that name a process which runs this project's code, if there is one."""
        with self._lock:
            self._look()
            busy = [kernel.process for kernel in self._kernels.values() if kernel.is_busy()]
            for process in (*self._runs.values(), *busy):
                with contextlib.suppress(psutil.Error, OSError):
                    if words := process.cmdline():  # one that has ended has none
                        line = " ".join([os.path.basename(words[0]), *words[1:]])
                        return f"process {process.pid} (`{line:.60}`)"
        return None

    def other_projects(self) -> list[str]:
        """Return the folders in which another `try` or `verify` is running."""
        with self._lock:
            self._look()
            return [folder for folder in self._keepers.values() if folder != self._project]

    def ours(self) -> list[psutil.Process]:
        """Return the command and its descendants, which include the script's processes."""
        with self._lock:
            self._look()
            return list(self._ours.values())

    def _look(self) -> None:
        """Forget the processes that have ended, and examine the new ones."""
        if time.monotonic() < self._looked_at + _FRESH_S:
            return
        pids = set(psutil.pids())
        self._known &= pids
        for found in (self._ours, self._runs, self._kernels, self._keepers):
            for pid in found.keys() - pids:
                del found[pid]
        for pid in sorted(pids - self._known - self._ours.keys()):
            try:
                process = psutil.Process(pid)
                if time.time() > process.create_time() + _YOUNG_S:
                    self._known.add(pid)
                self._examine(process)
            except (psutil.Error, OSError):
                self._known.add(pid)
        self._looked_at = time.monotonic()

    def _examine(self, process: psutil.Process) -> None:
        """Note the process if it is ours, a keeper, a notebook's kernel here, or a real run."""
        pid, words = process.pid, process.cmdline()
        self._runs.pop(pid, None)
        if self._looked_at and process.ppid() in self._ours:
            self._ours[pid] = process
        elif words[-1:] == [KEEPER_MARK]:
            self._keepers[pid] = words[-2]
        elif words and is_python(words[0]) and pid not in self._ancestors:
            folder = os.path.realpath(process.cwd())
            _, main = split_options(words[1:])
            if folder == self._project and "ipykernel" in " ".join(main[:2]):
                if pid not in self._kernels and not self._is_related(process):
                    self._kernels[pid] = _Kernel(process)
            elif self._runs_project(folder, main) and not self._is_related(process):
                self._runs[pid] = process

    def _runs_project(self, folder: str, main: Sequence[str]) -> bool:
        """Return whether a Python in `folder`, with these arguments, runs the project's code.

        Tools such as an editor's or TensorBoard's run here too, but not the user's own code.
        """
        if not main or main[0] == "-c":
            return False
        if main[0] == "-m":
            top = os.path.join(folder, "".join(main[1:2]).partition(".")[0])
            is_local = any(map(os.path.exists, (f"{top}.py", os.path.join(top, "__init__.py"))))
            return folder == self._project and is_local and not top.endswith("keras_gpuwatch")
        file = os.path.realpath(os.path.join(folder, main[0]))
        if os.path.dirname(file) == self._project:
            return True
        is_users = file.endswith(".py") and not _INSTALLED.search(file.removeprefix(self._project))
        return folder == self._project and (is_users or os.path.basename(file) == self.program)

    def _is_related(self, process: psutil.Process) -> bool:
        """Return whether it is contained, by us or by another, or is a worker of the command."""
        return self._command in processes.ancestors(process) or VARIABLE in process.environ()


class _Kernel:
    """A notebook's kernel. One that only waits for its next cell reads no file."""

    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._is_busy = False
        self._since = time.monotonic()
        self._cpu_s = processes.cpu_seconds([process])

    def is_busy(self) -> bool:
        passed_s = time.monotonic() - self._since
        if passed_s > _BUSY_WINDOW_S:
            earlier_s, self._cpu_s = self._cpu_s, processes.cpu_seconds([self.process])
            self._is_busy = self._cpu_s - earlier_s > _BUSY_SHARE * passed_s
            self._since += passed_s
        return self._is_busy
