"""Questions and answers between a script's processes and the command that runs it."""

import contextlib
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any

_thread = threading.local()


def ask(address: str, question: Any) -> Any:
    """Each thread of each process has its own connection, so that none of them needs a lock."""
    if getattr(_thread, "key", None) != (os.getpid(), address):
        _thread.connection, _thread.key = Client(address), (os.getpid(), address)
    _thread.connection.send(question)
    return _thread.connection.recv()


def wait_for_server_to_end(address: str) -> None:
    with contextlib.suppress(OSError, EOFError), Client(address) as connection:
        connection.recv()


class Server:
    """Calls `answer` with each question, on a thread of that connection's."""

    def __init__(self, answer: Callable[[Any], Any]) -> None:
        self._answer, self._listener, self._closed = answer, Listener(backlog=64), False
        self.address = str(self._listener.address)
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        Client(self.address).close()
        self._thread.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            connection = self._listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Any) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            while True:
                connection.send(self._answer(connection.recv()))
