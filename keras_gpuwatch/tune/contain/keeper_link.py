"""Starts a keeper, and calls it. This runs in the command."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import keras_gpuwatch
from keras_gpuwatch import options
from keras_gpuwatch.console import printable, tell
from keras_gpuwatch.store import files
from keras_gpuwatch.store.set_aside import FOLDER
from keras_gpuwatch.tune.contain import channel, processes
from keras_gpuwatch.tune.contain.effects import VARIABLE, CannotContain
from keras_gpuwatch.tune.contain.keeper import Notes, Outcome, Setup
from keras_gpuwatch.tune.contain.neighbours import KEEPER_MARK
from keras_gpuwatch.tune.contain.occupancy import OWNER
from keras_gpuwatch.tune.contain.paths import listed

# It takes this very package, and none of the user's modules in the working folder.
_START = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from keras_gpuwatch.tune.contain.keeper import main; main(sys.argv[2:])"
)
_MOST_NOTES = 5


class KeeperLink:
    """The command's link to its keeper. Use `keeping` to get one.

    Attributes:
        scratch: A folder whose files are not undone. It is removed at the end.
        sockets: A folder to whose sockets the script may connect.
    """

    def __init__(self, has_filter: bool, allow_network: bool) -> None:
        self.has_filter, self.allow_network = has_filter, allow_network
        self.scratch = os.path.realpath(tempfile.mkdtemp(prefix="keras-gpuwatch-"))
        self.sockets = os.path.realpath(channel.folder_for_sockets())
        self.address = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._notes = Notes([], [])

    def start(self) -> None:
        """Start the keeper, which first puts back what a killed one has left here."""
        keep_in = _folder_for_superseded()
        setup = Setup(
            os.getpid(), self.scratch, self.sockets, keep_in, self.has_filter, self.allow_network
        )
        packages = os.path.dirname(os.path.dirname(os.path.abspath(keras_gpuwatch.__file__)))
        words = [packages, pickle.dumps(setup).hex(), os.path.realpath(os.getcwd()), KEEPER_MARK]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *words],
            env={name: value for name, value in os.environ.items() if name != "KERAS_GPUWATCH"},
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._await_address()
        _report(self.call("recover"))

    def _await_address(self) -> None:
        assert self._process is not None and self._process.stdout is not None
        line = self._process.stdout.readline().decode("ascii")
        if not line:
            raise CannotContain("the process that keeps your files safe did not start.")
        self.address = _unless_refusal(pickle.loads(bytes.fromhex(line)))

    def call(self, name: str, *arguments: Any) -> Any:
        """Return what that method of the `Keeper` returns."""
        try:
            return _unless_refusal(channel.ask(self.address, (name, arguments)))
        except (OSError, EOFError):
            raise CannotContain("the process that keeps your files safe was killed.") from None

    def finish(self) -> Outcome:
        """End the script, and put the files back."""
        outcome: Outcome = self.call("finish")
        self._notes = self.call("notes")
        _report(outcome)
        return outcome

    @property
    def stopped(self) -> list[str]:
        """For each effect that was refused, a sentence that says what and where."""
        with contextlib.suppress(CannotContain):  # once it has ended, its last notes stand
            self._notes = self.call("notes")
        return self._notes.stopped

    def notes(self) -> list[str]:
        """Return what the user should hear of what was stopped or kept."""
        notes = self.stopped[:_MOST_NOTES]
        if kept := self._notes.kept:
            notes.append(f"What the script downloaded was kept: {listed(kept)}.")
        return notes

    def close(self) -> bool:
        """Wait until the keeper has put all back and ended. Return whether it was killed."""
        if self._process is None:
            return False
        with contextlib.suppress(CannotContain):
            if not self.address:  # a Ctrl-C came as it started
                self._await_address()
            self.call("close")
        self._process.communicate()
        was_killed = self._process.returncode != 0 and bool(self.address)
        channel.hang_up(self.address)
        if was_killed:
            processes.end_all(lambda: processes.marked(VARIABLE, self.address))
            with contextlib.suppress(OSError):  # the script may have written until now
                os.utime(os.path.join(FOLDER, OWNER))
        for folder in (self.scratch, self.sockets):
            shutil.rmtree(folder, ignore_errors=True)
        return was_killed


@contextlib.contextmanager
def keeping(has_filter: bool, allow_network: bool) -> Iterator[KeeperLink]:
    """Provide a keeper for the working folder. Should it be killed, another finishes its work."""
    keeper = KeeperLink(has_filter, allow_network)
    try:
        keeper.start()
        yield keeper
    finally:
        if keeper.close():
            with keeping(has_filter, allow_network):
                pass


def _folder_for_superseded() -> str:
    """Return the local folder for originals whose name another program has taken."""
    log_dir = options.resolve(options.Options()).log_dir or ""
    log_dir = "logs" if files.is_remote(log_dir) else files.resolve(log_dir)
    return os.path.abspath(os.path.join(log_dir, "gpuwatch", "set-aside"))


def _unless_refusal(answer: Any) -> Any:
    """Return the answer, or raise it if it is a refusal."""
    if isinstance(answer, CannotContain):
        raise answer
    return answer


def _report(outcome: Outcome) -> None:
    """Print the outcome's remarks, and raise its failure."""
    for remark in outcome.remarks:
        tell(f"keras-gpuwatch: {printable(remark)}")
    if outcome.failure:
        raise CannotContain(outcome.failure)
