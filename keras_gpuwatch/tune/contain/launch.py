"""Starts and ends the processes of one script. This runs in the keeper."""

import contextlib
import os
import shutil
import subprocess
from typing import NamedTuple

import psutil

from keras_gpuwatch.tune.contain import kernel, processes
from keras_gpuwatch.tune.contain.effects import VARIABLE, CannotContain


class Launch(NamedTuple):
    """What the command wants started."""

    words: list[str]
    environment: dict[str, str]
    log: str  # the file for its output
    shows_output: bool
    command: str  # the address at which the command answers the engine's messages


class Running:
    """One script.

    Attributes:
        proofs: The names that its Pythons were seen trying to make.
        guarded: The programs of the Pythons that have shown that they are guarded.
    """

    def __init__(
        self, launch: Launch, address: str, has_filter: bool, decide: kernel.Decide
    ) -> None:
        self.launch = launch
        self.pid = 0
        self.proofs: set[str] = set()
        self.guarded: set[str] = set()
        self._address = address
        self._has_filter = has_filter
        self._decide = decide
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: kernel.Supervisor | None = None
        self._has_ended = False

    def start(self) -> int:
        """Start it, and return its process."""
        words, shows_output = self.launch.words, self.launch.shows_output
        # Windows would look beside the base interpreter first, and so miss a virtual environment.
        program = shutil.which(words[0], path=self.launch.environment.get("PATH")) or words[0]

        def spawn() -> None:
            # Standard output is the command's. In a session of its own, no Ctrl-C reaches it.
            self._process = subprocess.Popen(
                [program, *words[1:]],
                env={**self.launch.environment, VARIABLE: self._address},
                stdout=2 if shows_output else log,
                stderr=None if shows_output else log,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self.pid = self._process.pid

        try:
            with open(self.launch.log, "ab") as log:
                if self._has_filter:
                    kernel.adopt_orphans()
                    self._supervisor = kernel.supervised(spawn, self._decide)
                else:
                    spawn()
        except OSError as error:
            raise CannotContain(f"cannot run {words[0]!r}: {error.strerror}.") from None
        return self.pid

    def poll(self) -> int | None:
        return self._process.poll() if self._process else None

    def processes(self) -> list[psutil.Process]:
        """Return the keeper's descendants, which are all the script's."""
        return processes.family(os.getpid())[1:]

    def note_guarded(self, pid: int) -> None:
        """Note that this process has shown that it is guarded."""
        self.guarded.add(_program_of(pid))

    def is_guarded_python(self, pid: int) -> bool:
        """Return whether it runs the same program as one that has shown it, as a fork does."""
        return _program_of(pid) in self.guarded

    def end(self) -> None:
        """End all its processes, and wait until they are gone."""
        if self._has_ended:
            return
        processes.end_all(lambda: [*self.processes(), *processes.marked(VARIABLE, self._address)])
        if self._process is not None:
            self._process.wait()
        for orphan in self.processes():
            with contextlib.suppress(psutil.Error, OSError):
                orphan.wait(0)
        if self._supervisor is not None:
            self._supervisor.stop()
        self._has_ended = True


def _program_of(pid: int) -> str:
    """Return the file that a process runs, or "" where the system does not tell."""
    with contextlib.suppress(psutil.Error, OSError):
        return str(psutil.Process(pid).exe())
    return ""
