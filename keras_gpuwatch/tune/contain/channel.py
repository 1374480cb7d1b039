"""Questions and answers between the command, the keeper and the script's processes."""

import contextlib
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any

_LONGEST_TEMPORARY_FOLDER = 60  # characters. A socket's whole path may have about 100
_thread = threading.local()


def ask(address: str, question: Any) -> Any:
    """Send a question, and return its answer.

    Each thread of each process has its own connections, so none locks.
    """
    if getattr(_thread, "pid", None) != os.getpid():
        _thread.pid, _thread.connections = os.getpid(), {}
    # It is taken out while in use: an interrupted question leaves its answer in the connection.
    connection = _thread.connections.pop(address, None) or Client(address)
    connection.send(question)
    answer = connection.recv()
    _thread.connections[address] = connection
    return answer


def hang_up(address: str) -> None:
    """Close this thread's connection to a server that has ended."""
    if connection := getattr(_thread, "connections", {}).pop(address, None):
        connection.close()


def wait_for_server_to_end(address: str) -> None:
    """Block on a connection that asks nothing, until the server's process is gone."""
    with contextlib.suppress(OSError, EOFError), Client(address) as connection:
        connection.recv()


def folder_for_sockets() -> str:
    """Make a private folder whose path is short enough for a socket."""
    import tempfile

    if os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_FOLDER:
        return tempfile.mkdtemp(prefix="keras-gpuwatch-", dir="/tmp")
    return tempfile.mkdtemp(prefix="keras-gpuwatch-")


class Server:
    """Calls `answer` with each question, on a thread of that connection's.

    Args:
        folder: One from `folder_for_sockets`.
    """

    def __init__(self, folder: str, answer: Callable[[Any], Any]) -> None:
        address = None if os.name == "nt" else os.path.join(folder, os.urandom(4).hex())
        self._answer = answer
        self._closed = False
        self._listener = Listener(address, backlog=64)
        self.address = str(self._listener.address)
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Accept no more connections. One last one of our own wakes the accepting thread."""
        self._closed = True
        with contextlib.suppress(OSError):  # the folder may be gone
            Client(self.address).close()
            self._thread.join()
        with contextlib.suppress(OSError):
            self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            connection = self._listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Any) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            while True:
                connection.send(self._answer(connection.recv()))
