"""The script's side of containment. It is imported as Python starts, before any of the script."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from typing import Any

from keras_gpuwatch.tune.contain import channel
from keras_gpuwatch.tune.contain.effects import VARIABLE, Hello, Terms
from keras_gpuwatch.tune.contain.hooks import Hooks, cut_connections, unannounced


@functools.cache  # Python reads a virtual environment's .pth files twice
def enter() -> "Inside":
    """Guard this process, or end it: a script that cannot be contained must not run."""
    try:
        return Inside(os.environ[VARIABLE])
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)


class Inside:
    """A guarded process. Use `enter` to get it.

    Attributes:
        scratch: As `Guard.scratch`.
        audit_handlers: By audit event, what takes the event and its arguments. Add to it.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._terms: Terms = self.ask(Hello(os.getpid()))
        self.scratch, self.allow_network = self._terms.scratch, self._terms.allow_network
        hooks = Hooks(self._terms.watch_files)
        hooks.ask = self.ask
        self.audit_handlers = hooks.handlers
        threading.Thread(target=self._end_with_the_command, daemon=True).start()

    def ask(self, message: Any) -> Any:
        """Return the command's answer to a message. Any thread may ask, also after a fork."""
        with unannounced():
            return channel.ask(self._address, message)

    def hide_output(self) -> None:
        """Send this process's further output to `Script.output`, as its results are not real."""
        if not self.allow_network:
            cut_connections()
        log = open(self._terms.log, "a", 1, "utf-8", "replace")  # noqa: SIM115
        for descriptor, stream in enumerate((sys.stdout, sys.stderr), start=1):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
            if not (os.name == "nt" and os.isatty(descriptor)):  # its streams take only a console
                os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log

    def _end_with_the_command(self) -> None:
        """If the command is killed, nothing of the script may go on without it."""
        with unannounced():
            channel.wait_for_server_to_end(self._address)
        from keras_gpuwatch.tune.contain import processes

        processes.end(
            [*processes.family(self._terms.root), *processes.marked(VARIABLE, self._address)]
        )
        os._exit(1)
