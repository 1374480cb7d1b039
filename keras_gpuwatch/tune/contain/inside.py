"""The script's side of containment. It is imported as Python starts, before any of the script."""

import contextlib
import functools
import os
import sys
import threading
from typing import Any

from keras_gpuwatch.tune.contain import channel
from keras_gpuwatch.tune.contain.effects import VARIABLE, Decision, Effect, Terms
from keras_gpuwatch.tune.contain.hooks import Hooks, unannounced

_INTERRUPTIBLE = "mkdir rmdir remove unlink rename replace link symlink chmod utime".split()  # noqa: SIM905


@functools.cache  # Python reads a virtual environment's .pth files twice
def enter() -> "Inside":
    """Guard this process and prove it, or end it: a script that is not contained must not run."""
    try:
        return Inside(os.environ[VARIABLE])
    except Exception as error:  # noqa: BLE001
        with contextlib.suppress(Exception):
            print(
                f"keras-gpuwatch: this Python cannot be guarded: {error}",
                file=sys.stderr,
                flush=True,
            )
        os._exit(1)


class Inside:
    """A guarded process. Use `enter` to get it.

    Attributes:
        scratch: As `Guard.scratch`.
    """

    def __init__(self, keeper: str) -> None:
        self._keeper = keeper
        self._terms: Terms = self._call("terms")
        self.scratch, self.allow_network = self._terms.scratch, self._terms.allow_network
        hooks = Hooks(watch_files=not self._terms.has_filter)
        hooks.ask = self._decide
        self._prove()
        if not self._terms.command:  # it was started only for the proof
            os._exit(0)
        if self._terms.has_filter:
            _retry_interrupted_calls()
        threading.Thread(target=self._end_with_the_keeper, daemon=True).start()

    def ask(self, message: Any) -> Any:
        """Return the command's answer to a message. Any thread may ask, also after a fork."""
        with unannounced():
            return channel.ask(self._terms.command, message)

    def hide_output(self) -> None:
        """Send this process's further output to `Script.output`, as its results are not real."""
        log = open(self._terms.log, "a", 1, "utf-8", "replace")  # noqa: SIM115
        for descriptor, stream in enumerate((sys.stdout, sys.stderr), start=1):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
            if not (os.name == "nt" and os.isatty(descriptor)):  # its streams take only a console
                os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log

    def _call(self, name: str, *arguments: Any) -> Any:
        """Return what that method of the `Keeper` returns."""
        with unannounced():
            answer = channel.ask(self._keeper, (name, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _decide(self, effect: Effect) -> Decision:
        return Decision(self._call("decide", effect))

    def _prove(self) -> None:
        """Try a write in the way that the script would. The keeper must have seen it."""
        proof = os.path.join(self._terms.proof, os.urandom(8).hex())
        with contextlib.suppress(OSError):
            os.mkdir(proof)
        if not self._call("confirm", os.getpid(), proof):
            raise RuntimeError("its writes are not seen.")

    def _end_with_the_keeper(self) -> None:
        """Wait for the keeper to go, and then end the script, which must not go on without it."""
        try:
            with unannounced():
                channel.wait_for_server_to_end(self._keeper)
            from keras_gpuwatch.tune.contain import processes  # psutil is on the path by now

            family = processes.family(self._terms.root)
            processes.end([*family, *processes.marked(VARIABLE, self._keeper)])
        finally:
            os._exit(1)


def _retry_interrupted_calls() -> None:
    """Have the functions of `os` that change files try again after a signal.

    A signal interrupts a call that the filter holds, which Python does not expect of these.
    """

    def retrying(call: Any, /, *arguments: Any, **options: Any) -> Any:
        while True:
            with contextlib.suppress(InterruptedError):
                return call(*arguments, **options)

    for name in _INTERRUPTIBLE:
        call = getattr(os, name)
        wrapped = functools.update_wrapper(functools.partial(retrying, call), call)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if call in able:
                able.add(wrapped)
        setattr(os, name, wrapped)
