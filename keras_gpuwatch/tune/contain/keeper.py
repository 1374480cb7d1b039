"""The keeper: the process that starts a script, answers its effects, and puts its files back.

It has a session of its own, so no Ctrl-C reaches it, and it finishes its work when the command is
killed. The command and the script's Pythons call its public methods through a `channel.Server`.
"""

import contextlib
import os
import pickle
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from keras_gpuwatch.console import printable, tell
from keras_gpuwatch.store.set_aside import FOLDER
from keras_gpuwatch.tune.contain import channel, network, processes
from keras_gpuwatch.tune.contain.effects import CannotContain, Decision, Effect, Terms
from keras_gpuwatch.tune.contain.exempt import Exempt
from keras_gpuwatch.tune.contain.files import Files
from keras_gpuwatch.tune.contain.launch import Launch, Running
from keras_gpuwatch.tune.contain.neighbours import Neighbours
from keras_gpuwatch.tune.contain.occupancy import Occupancy
from keras_gpuwatch.tune.contain.paths import listed, shown, topmost
from keras_gpuwatch.tune.contain.restore import Restored

_POLL_S = 0.1
_MOST_STOPPED = 100


class Setup(NamedTuple):
    """What the command tells the keeper as it starts it."""

    command: int  # its process
    scratch: str
    sockets: str
    keep_in: str  # the folder for originals that cannot go back
    has_filter: bool
    allow_network: bool


class Outcome(NamedTuple):
    """What the command hears when a script has ended."""

    status: int | None
    was_guarded: bool  # whether any Python of it showed that
    remarks: list[str]  # to print at once
    failure: str | None


class Notes(NamedTuple):
    """What the user should hear of all launches so far."""

    stopped: list[str]  # a sentence for each effect that was refused
    kept: list[str]  # the downloads that were left in place


class Keeper:
    """Guards one working folder, which it takes when it is made. Safe for any thread."""

    def __init__(self, setup: Setup) -> None:
        project = os.path.realpath(os.getcwd())
        self._setup = setup
        self._command = psutil.Process(setup.command)
        self._neighbours = Neighbours(project, self._command)
        self._occupancy = Occupancy(project)
        exempt = Exempt(project, setup.scratch, os.environ)
        self._files = Files(self._occupancy.folder, exempt, self._neighbours, self._note)
        if self._occupancy.last_alive_ns is not None:
            self._files.journal.note_death(self._occupancy.last_alive_ns)
        self._server = channel.Server(setup.sockets, self._answer)
        self._running: Running | None = None
        self._stopped: list[str] = []
        self._remarks: list[str] = []
        self._failure: str | None = None
        self._is_open = False
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self.address = self._server.address

    # What the command calls.

    def recover(self) -> Outcome:
        """Put back what an earlier keeper has left."""
        if self._files.journal.entries:
            restored = self._put_back()
            self._remarks.insert(0, f"an earlier run here was killed. {_what_was_done(restored)}")
        return self.finish()

    def admit(self) -> None:
        """Begin to answer effects, until `finish`."""
        self._files.open()
        self._is_open = True

    def launch(self, launch: Launch) -> int:
        """Start a script, and return its process."""
        with self._lock:
            self._neighbours.program = os.path.basename(launch.words[0])
            self.admit()
            self._running = Running(launch, self.address, self._setup.has_filter, self.decide)
            return self._running.start()

    def poll(self) -> int | None:
        """Return the script's exit status, or None while it runs."""
        return self._script().poll()

    def is_guarded(self) -> bool:
        """Return whether a Python of the script has shown that it is guarded."""
        return bool(self._script().guarded)

    def reached_keras(self, pid: int) -> None:
        """Keep what was downloaded so far, and hold whatever launched that process."""
        self._files.keep_downloads()
        processes.hold_launchers(self._script().pid, pid)

    def finish(self) -> Outcome:
        """End the script, and put the files back."""
        with self._lock:
            self._undo()
            running, self._running = self._running, None
            outcome = Outcome(
                status=running.poll() if running else None,
                was_guarded=bool(running and running.guarded),
                remarks=self._remarks,
                failure=self._failure,
            )
            self._remarks, self._failure = [], None
            return outcome

    def notes(self) -> Notes:
        return Notes(list(self._stopped), topmost(self._files.kept))

    def close(self) -> None:
        self._closed.set()

    # What the script's Pythons call.

    def terms(self) -> Terms:
        """Return what a Python of the script needs to know as it starts."""
        with self._lock:  # the launch may not have returned yet
            running = self._script()
        return Terms(
            scratch=self._setup.scratch,
            log=running.launch.log,
            command=running.launch.command,
            root=running.pid,
            has_filter=self._setup.has_filter,
            allow_network=self._setup.allow_network,
            proof=self._proofs(),
        )

    def confirm(self, pid: int, proof: str) -> bool:
        """Return whether that process was seen trying to make that name, and so may go on."""
        running = self._script()
        if proof in running.proofs:
            running.note_guarded(pid)
            return True
        self._failure = (
            "the command has another program start its Python, where nothing guards your files. "
            "Put that launcher in front, as in `srun keras-gpuwatch try -- python train.py`."
        )
        return False

    def decide(self, effect: Effect) -> Decision:
        """Return what is to become of an effect, once all is ready to undo it."""
        if not self._is_open:
            return Decision.REFUSE
        if effect.action == "program":
            return self._program(effect)
        if effect.action == "network" or (effect.action == "write" and _is_pipe(effect.target)):
            return self._connection(effect)
        if os.path.dirname(effect.target) == self._proofs():
            self._script().proofs.add(effect.target)
            return Decision.REFUSE
        return self._files.decide(effect)

    # The keeper's own life.

    def serve(self) -> None:
        """Watch over the script until the command closes us or is gone."""
        try:
            while not self._closed.wait(_POLL_S) and processes.is_running(self._command):
                with contextlib.suppress(OSError, psutil.Error):
                    self._watch()
        finally:
            outcome = self.finish()
            self._files.journal.close()
            self._occupancy.release()
            for remark in filter(None, [*outcome.remarks, outcome.failure]):
                tell(f"keras-gpuwatch: {printable(remark)}")
            for folder in (self._setup.scratch, self._setup.sockets):
                shutil.rmtree(folder, ignore_errors=True)

    def _watch(self) -> None:
        """Make way for a real run that begins. It takes longer to import Keras than this does."""
        real_run = self._neighbours.real_run()
        with self._lock:
            if real_run and self._files.has_changes:
                self._undo()
                self._failure = self._failure or (
                    f"stopped, and put your files back, since {real_run} began to run in this "
                    "folder. Try again when it has ended, or in a copy of the folder."
                )
        self._files.settle()

    def _answer(self, call: tuple[str, tuple[Any, ...]]) -> Any:
        """Call the method that was asked for. Return its result, or the refusal to raise."""
        name, arguments = call
        try:
            return getattr(self, name)(*arguments)
        except CannotContain as refusal:
            return refusal
        except Exception as error:  # noqa: BLE001
            return CannotContain(f"the keeper of your files failed in `{name}`: {error!r}")

    def _script(self) -> Running:
        running = self._running
        if running is None:
            raise CannotContain("the script has been ended.")
        return running

    def _proofs(self) -> str:
        """Return the folder in which each Python tries to make a name, to show that it is seen."""
        return os.path.join(self._occupancy.folder, "proofs")

    def _undo(self) -> None:
        """End the script, and put back whatever it has changed."""
        if self._running is not None:
            self._running.end()
        if self._is_open:
            self._is_open = False
            self._put_back()

    def _put_back(self) -> Restored:
        """Put the files back, and word what the user must hear of that."""
        restored = self._files.put_back(self._setup.keep_in)
        for path, kept in restored.superseded.items():
            self._remarks.append(
                f"another program wrote {shown(path)} meanwhile, so that stays. The version from "
                f"before is now {shown(kept)}."
            )
        if restored.not_empty:
            self._remarks.append(
                f"left {listed(topmost(restored.not_empty))}, which the script made, since it was "
                "not seen to make all that is in there."
            )
        if restored.failed:
            self._failure = (
                f"could not put back {listed(restored.failed)}. Nothing is lost: the originals "
                f"are in {FOLDER}, and the next `keras-gpuwatch try` here puts them back."
            )
        return restored

    def _program(self, effect: Effect) -> Decision:
        """Decide whether the script may start a program."""
        if self._setup.has_filter and not effect.is_repeated:
            return Decision.ALLOW
        why = "" if self._setup.has_filter else " Its changes could not be undone here."
        return self._stop(f"the program `{effect.target:.80}`", effect, why)

    def _connection(self, effect: Effect) -> Decision:
        """Decide whether the script may connect to an address, a socket's file or a pipe."""
        address, running = effect.target, self._running
        is_local = os.path.isabs(address)  # a socket or a pipe of a service on this machine
        if is_local and self._is_harmless(address):
            return Decision.ALLOW
        if not is_local and running and network.is_served_by(address, running.processes()):
            return Decision.ALLOW
        what = f"a connection to {address}"
        if address.endswith(":53"):
            what = "a connection to a name server"
        if effect.is_repeated:
            return self._stop(what, effect)
        if is_local and running and not running.is_guarded_python(effect.pid):
            # As `docker` and `srun` do, it may be asking a service to start the script.
            return self._stop(what, effect, " Put a launcher in front of `keras-gpuwatch`.")
        if self._setup.allow_network:
            return Decision.ALLOW
        if address.endswith(":0"):  # the C library only asks which address of ours it would use
            return Decision.REFUSE
        return self._stop(what, effect, " If that only reads data, add `--allow-network`.")

    def _is_harmless(self, path: str) -> bool:
        """Return whether a socket or a pipe is ours, the script's, the system's or missing."""
        if os.path.dirname(path) == self._setup.sockets or not os.path.exists(path):
            return True
        return network.is_system_socket(path, os.environ) or self._files.is_scripts_own(path)

    def _stop(self, what: str, effect: Effect, hint: str = "") -> Decision:
        """Refuse the effect, with a note for the user."""
        self._note(f"Stopped {what}{effect.at_place}.{hint}")
        return Decision.REFUSE

    def _note(self, sentence: str) -> None:
        if sentence not in self._stopped and len(self._stopped) < _MOST_STOPPED:
            self._stopped.append(sentence)


def main(arguments: Sequence[str]) -> None:
    """Run as the keeper. Its address, or its refusal, goes to standard output."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):  # the command gets them too, and then closes us
            signal.signal(getattr(signal, name), lambda *_: None)
    try:
        keeper = Keeper(pickle.loads(bytes.fromhex(arguments[0])))
    except psutil.NoSuchProcess:  # the command is gone already
        return
    except CannotContain as refusal:
        print(pickle.dumps(refusal).hex(), flush=True)
        return
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{pickle.dumps(keeper.address).hex()}\n".encode())
    keeper.serve()
    os._exit(0)  # its sockets went with their folder, and Python would try to remove them again


def _is_pipe(path: str) -> bool:
    """Return whether it is a named pipe. What lies in /dev is the script's own output."""
    with contextlib.suppress(OSError):
        return not path.startswith(("/dev/", "/proc/")) and stat.S_ISFIFO(os.stat(path).st_mode)
    return False


def _what_was_done(restored: Restored) -> str:
    """Return sentences on what was put back and removed."""
    parts = []
    if restored.put_back:
        parts.append(f"Put back {listed(restored.put_back)}.")
    if restored.removed:
        parts.append(f"Removed what it had made: {listed(topmost(restored.removed))}.")
    return " ".join(parts) or "It had left nothing to put back."
