"""The command's side of containment: launches a user's script, and undoes what it did."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from keras_gpuwatch.tune.contain import kernel, processes
from keras_gpuwatch.tune.contain.channel import Server
from keras_gpuwatch.tune.contain.effects import VARIABLE, Answer, Effect, Hello, Terms
from keras_gpuwatch.tune.contain.keeper import CannotContain, Keeper, keeping

__all__ = ["CannotContain", "Guard", "Script", "guarding"]

_ENDING_S = 15.0
_TAIL = 6000  # characters


@contextlib.contextmanager
def guarding(allow_network: bool) -> Iterator["Guard"]:
    """Provide the guard for all launches of one `try` or `verify`.

    Raises:
        CannotContain: No script may run here, or a file could not be put back.
    """
    with (
        tempfile.TemporaryDirectory(
            prefix="keras-gpuwatch-", ignore_cleanup_errors=True
        ) as scratch,
        keeping(scratch, allow_network) as keeper,
    ):
        yield Guard(keeper)


class Guard:
    """Launches scripts, one at a time.

    Attributes:
        scratch: A folder whose files are not undone between launches. It is removed at the end.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.scratch, self.allow_network = keeper.scratch, keeper.allow_network

    @functools.cached_property
    def stops_native_connections(self) -> bool:
        """Whether connections are stopped even where no Python code makes them."""
        return kernel.is_available() and not self.allow_network

    @property
    def stopped(self) -> list[str]:
        """For each effect that was refused, a sentence that says what and where."""
        return self._keeper.stopped

    def notes(self) -> list[str]:
        """Return what the user should hear of what was stopped or kept."""
        return self._keeper.notes()

    @contextlib.contextmanager
    def launch(
        self,
        words: Sequence[str],
        answer: Callable[[Any], Any],
        *,
        environment: Mapping[str, str] | None = None,
        shows_output: bool = False,
    ) -> Iterator["Script"]:
        """Start a command. However the block ends, its processes are gone and the files are back.

        Args:
            words: The command.
            answer: Takes each message that a process gives to `Inside.ask`, and returns the reply.
                Each asking thread has a thread of its own here, so it may block. The first call
                may come before the block has begun.
            environment: Variables to add to ours.
            shows_output: Whether the output goes to our standard error, until
                `Inside.hide_output`.

        Raises:
            CannotContain: The command cannot be started, or cannot be guarded.
        """
        script = Script(self._keeper, answer)
        with contextlib.ExitStack() as stack:
            stack.callback(self._keeper.put_back)
            server = Server(script._answer)
            stack.callback(server.close)
            stack.callback(script._end)
            variables = {"KERAS_GPUWATCH": "1", VARIABLE: server.address}
            script._start(words, {**os.environ, **(environment or {}), **variables}, shows_output)
            yield script


class Script:
    """One launch of a command.

    Attributes:
        pid: The process that was started, which may be a launcher of the one that trains.
    """

    def __init__(self, keeper: Keeper, answer: Callable[[Any], Any]) -> None:
        self.pid = 0
        self._keeper, self._answer_engine = keeper, answer
        self._log = Path(keeper.scratch, "log")
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: kernel.Supervisor | None = None
        self._started = threading.Event()
        self._address, self._is_over, self._output = "", False, ""

    def poll(self) -> int | None:
        """Return the exit status, or None while the command runs."""
        assert self._process is not None
        return self._process.poll()

    def output(self) -> str:
        """Return the end of the output that was not shown. It stays available after the launch."""
        if self._is_over:
            return self._output
        return self._log.read_text("utf-8", "replace")[-_TAIL:]

    def processes(self) -> list[psutil.Process]:
        """Return the command's process and its descendants."""
        return processes.family(self.pid)

    def reached_keras(self, pid: int) -> None:
        """Note that this process is at its first Keras call, and hold whatever launched it.

        What the script has downloaded so far is kept. From here on its results are not real, so a
        shell must not go on to its next command. Call this once, before `pid` goes on.
        """
        self._started.wait()
        self._keeper.keep_downloads()
        processes.hold_launchers(self.pid, pid)
        self._keeper.begin_trials()

    def _start(self, words: Sequence[str], environment: dict[str, str], shows_output: bool) -> None:
        # Windows would look beside the base interpreter first, and so miss a virtual environment.
        program = shutil.which(words[0]) or words[0]
        self._address = environment[VARIABLE]
        self._log.write_bytes(b"")

        def launch(supervisor: kernel.Supervisor | None) -> None:
            self._supervisor, self._keeper.sees_programs = supervisor, supervisor is not None
            # Standard output is ours. In a session of its own, Ctrl-C reaches only us.
            self._process = subprocess.Popen(
                [program, *words[1:]],
                env=environment,
                stdout=2 if shows_output else log,
                stderr=None if shows_output else log,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self.pid = self._process.pid
            self._keeper.script = self.processes
            self._started.set()

        try:
            with self._log.open("ab") as log:
                kernel.supervised(launch, functools.partial(self._decide, can_discard=True))
        except OSError as error:
            raise CannotContain(f"cannot run {words[0]!r}: {error.strerror}.") from None

    def _answer(self, question: Any) -> Any:
        self._started.wait()
        if isinstance(question, Effect):
            return self._decide(question)
        if isinstance(question, Hello):
            keeper = self._keeper
            return Terms(
                keeper.scratch,
                str(self._log),
                self.pid,
                not keeper.sees_programs,
                keeper.allow_network,
            )
        return self._answer_engine(question)

    def _decide(self, effect: Effect, can_discard: bool = False) -> Answer:
        return Answer.REFUSE if self._is_over else self._keeper.decide(effect, can_discard)

    def _end(self) -> None:
        self._is_over = True
        if self._process is not None:
            every = [*self.processes(), *processes.marked(VARIABLE, self._address)]
            processes.end(every)
            self._process.wait()
            deadline = time.monotonic() + _ENDING_S
            while any(map(processes.is_running, every)) and time.monotonic() < deadline:
                time.sleep(0.01)
        if self._supervisor is not None:
            self._supervisor.stop()
        self._keeper.script = list
        self._output = self._log.read_text("utf-8", "replace")[-_TAIL:]
