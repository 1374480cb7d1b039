"""The command's side of containment: launches a user's script, and undoes what it did."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from keras_gpuwatch.console import tell
from keras_gpuwatch.tune.contain import kernel, network, processes
from keras_gpuwatch.tune.contain.channel import Server
from keras_gpuwatch.tune.contain.effects import CannotContain
from keras_gpuwatch.tune.contain.keeper_link import KeeperLink, keeping
from keras_gpuwatch.tune.contain.launch import Launch
from keras_gpuwatch.tune.contain.python_command import up_to_python

__all__ = ["CannotContain", "Guard", "Launched", "guarding"]

_TAIL = 6000  # characters
_PROOF_S = 60.0  # for a launcher to start Python
_AFTER_A_REFUSAL_S = 5.0  # for one that keeps trying to reach its service
_IN_FRONT = "in front of `keras-gpuwatch`, as in `{} keras-gpuwatch try -- python train.py`"


@contextlib.contextmanager
def guarding(allow_network: bool) -> Iterator["Guard"]:
    """Provide the guard for all launches of one `try` or `verify`.

    Raises:
        CannotContain: No script may run here, or a file could not be put back.
    """
    has_filter = kernel.is_available()
    if has_filter:
        kernel.load_gpu_driver()
    else:
        tell(
            "keras-gpuwatch: on this system only Python's own hooks guard your files, so other "
            "programs are refused, and writes by little-known native libraries are not seen."
        )
    with keeping(has_filter, allow_network) as keeper:
        yield Guard(keeper)


class Guard:
    """Launches scripts, one at a time.

    Attributes:
        scratch: A folder whose files are not undone between launches. It is removed at the end.
        stops_native_connections: Whether connections are stopped even where no Python code makes
            them.
    """

    def __init__(self, keeper: KeeperLink) -> None:
        self.scratch, self.allow_network = keeper.scratch, keeper.allow_network
        self.stops_native_connections = keeper.has_filter and not keeper.allow_network
        self._keeper = keeper
        self._proven: list[list[str]] = []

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
    ) -> Iterator["Launched"]:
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
            CannotContain: The command cannot be started or guarded, a real run has begun in this
                folder, or a file could not be put back.
        """
        variables = {
            **os.environ,
            **network.switches(os.environ, self.scratch, self.allow_network),
            **(environment or {}),
            "KERAS_GPUWATCH": "1",
        }
        self._prove(words, variables)
        server = Server(self._keeper.sockets, answer)
        with (
            contextlib.closing(server),
            self._started(words, variables, shows_output, server.address) as script,
        ):
            yield script

    @contextlib.contextmanager
    def _started(
        self, words: Sequence[str], variables: dict[str, str], shows_output: bool, address: str
    ) -> Iterator["Launched"]:
        """Have the keeper start the command, and finish it when the block ends."""
        log = Path(self.scratch, "log")
        log.write_bytes(b"")
        script = Launched(self._keeper, log)
        try:
            launch = Launch(list(words), variables, str(log), shows_output, address)
            script.pid = self._keeper.call("launch", launch)
            yield script
        finally:
            script.finish()

    def _prove(self, words: Sequence[str], variables: dict[str, str]) -> None:
        """Start the command's Python with nothing to run, and see that it is guarded.

        A command that names no Python, such as a shell script, may run only under the kernel's
        filter. That guards all its programs, and keeps them from asking a service to start more.
        """
        launcher, python = up_to_python(words) or (list(words[:1]), [])
        if launcher and not self._keeper.has_filter:
            raise CannotContain(
                f"on this system nothing would guard your files from `{launcher[0]}`, so the "
                "command must begin with a Python. Put a launcher "
                f"{_IN_FRONT.format('uv run')}."
            )
        probe = [*launcher, *python, "-c", "pass"]
        if not python or probe in self._proven:
            return
        with self._started(probe, variables, shows_output=False, address="") as script:
            self._wait_for(script)
        if script.was_guarded:
            self._proven.append(probe)
            return
        said = ""
        if lines := script.output().strip().splitlines():
            said = f" It said: {lines[-1]:.200}"
        remedy = "Install keras-gpuwatch in that Python, and run `keras-gpuwatch` from there."
        if launcher:
            remedy = (
                "That Python needs keras-gpuwatch installed. If the launcher starts it in a "
                "container or on another machine, put the launcher "
                f"{_IN_FRONT.format(' '.join(launcher))}."
            )
        raise CannotContain(
            f"your script was not run, since `{' '.join(probe[:-2])}` did not show that it is "
            f"guarded. {remedy}{said}"
        )

    def _wait_for(self, probe: "Launched") -> None:
        """Wait until the probe has ended or shown that it is guarded, or its time is up."""
        started = time.monotonic()
        stopped_before = len(self.stopped)
        while probe.poll() is None and not self._keeper.call("is_guarded"):
            limit_s = _AFTER_A_REFUSAL_S if len(self.stopped) > stopped_before else _PROOF_S
            if time.monotonic() > started + limit_s:
                return
            time.sleep(0.02)


class Launched:
    """One launch of a command.

    Attributes:
        pid: The process that was started, which may be a launcher of the one that trains.
        was_guarded: After the launch, whether any Python of it had entered.
    """

    def __init__(self, keeper: KeeperLink, log: Path) -> None:
        self.pid = 0
        self.was_guarded = False
        self._keeper, self._log = keeper, log
        self._status: int | None = None
        self._last_output: str | None = None

    def poll(self) -> int | None:
        """Return the exit status, or None while the command runs."""
        if self._last_output is None:
            self._status = self._keeper.call("poll")
        return self._status

    def output(self) -> str:
        """Return the end of the output that was not shown. It stays available after the launch."""
        if self._last_output is not None:
            return self._last_output
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - 4 * _TAIL, 0))
            return log.read().decode("utf-8", "replace").replace("\r\n", "\n")[-_TAIL:]

    def processes(self) -> list[psutil.Process]:
        """Return the command's process and its descendants."""
        return processes.family(self.pid)

    def reached_keras(self, pid: int) -> None:
        """Note that this process is at its first Keras call, and hold whatever launched it.

        What the script has downloaded so far is kept. From here on its results are not real, so a
        shell must not go on to its next command. Call this once, before `pid` goes on.
        """
        with contextlib.suppress(CannotContain):  # the end of the launch says why
            self._keeper.call("reached_keras", pid)

    def finish(self) -> None:
        """End the processes and put the files back, as `Guard.launch` does at its end."""
        try:
            outcome = self._keeper.finish()
            self._status, self.was_guarded = outcome.status, outcome.was_guarded
        finally:
            self._last_output = self.output()
