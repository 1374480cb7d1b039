"""Has Python announce what the script is about to do. This runs in the script's own processes.

Where the kernel announces changes of files, this only adds connections and programs, with the
user's line. Elsewhere it is all that there is, and `backends/writers.py` adds native libraries.
"""

import contextlib
import errno
import gc
import glob
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.backends.places import calling_place
from keras_gpuwatch.tune.contain.effects import Action, Answer, Effect
from keras_gpuwatch.tune.contain.writers import announce_native_writes

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By audit event: the action, and for each path the argument that has it and that has its folder.
_FILE_EVENTS: dict[str, tuple[Action, list[tuple[int, int | None]]]] = {
    "open": ("write", [(0, None)]),
    "os.truncate": ("write", [(0, None)]),
    "_winapi.CopyFile2": ("write", [(1, None)]),
    "os.remove": ("remove", [(0, 1)]),
    "os.rmdir": ("remove", [(0, 1)]),
    "os.rename": ("rename", [(0, 2), (1, 3)]),
    "os.mkdir": ("create", [(0, 2)]),
    "os.link": ("create", [(1, 3)]),
    "os.symlink": ("create", [(1, 2)]),
    "os.chmod": ("touch", [(0, 2)]),
    "os.utime": ("touch", [(0, 3)]),
    "sqlite3.connect": ("claim", [(0, None)]),
}
_NETWORK_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_PROGRAM_EVENTS = {
    **dict.fromkeys(("subprocess.Popen", "os.exec", "os.posix_spawn"), 1),
    **dict.fromkeys(("os.system", "os.startfile"), 0),
    "os.spawn": 2,
}
_F_GETPATH = 50  # macOS

_thread = threading.local()


@contextlib.contextmanager
def repeated_code() -> Iterator[None]:
    """Marks a callback or a loop's body, which trials run far more often than the user meant."""
    _thread.is_repeated = True
    try:
        yield
    finally:
        _thread.is_repeated = False


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """For our own work, on this thread."""
    earlier, _thread.is_ours = getattr(_thread, "is_ours", False), True
    try:
        yield
    finally:
        _thread.is_ours = earlier


class Hooks:
    """Python cannot remove an audit hook, so this is installed once and then switched.

    Attributes:
        ask: Answers an effect. None lets everything happen.
        handlers: By audit event, what takes its arguments.
    """

    def __init__(self, watch_files: bool) -> None:
        self.ask: Callable[[Effect], Answer] | None = None
        self.handlers: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
            **dict.fromkeys(_NETWORK_EVENTS, self._network),
            **dict.fromkeys(_PROGRAM_EVENTS, self._program),
            **dict.fromkeys(_FILE_EVENTS if watch_files else (), self._file),
        }
        handlers = self.handlers

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](event, arguments)

        sys.addaudithook(hook)
        if watch_files:
            announce_native_writes(self._announce)

    def _file(self, event: str, arguments: tuple[Any, ...]) -> None:
        flags = arguments[2] if event == "open" else os.O_WRONLY | os.O_CREAT
        action, positions = _FILE_EVENTS[event]
        if not flags & _WRITES or self.ask is None or isinstance(arguments[0], int):
            return
        paths = [_absolute(arguments, *position) for position in positions]
        if event == "sqlite3.connect":  # it keeps a journal beside the database
            name = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")
            if name[0] in ("", ":memory:") or "mode=ro" in name[2] or "mode=memory" in name[2]:
                return
            self._announce("write", name[0], flags=os.O_RDWR | os.O_CREAT)
            paths = [glob.escape(os.path.abspath(name[0])) + "-[jsw][oha][uml]*"]
        self._announce(action, paths[0], paths[-1], flags)

    def _network(self, event: str, arguments: tuple[Any, ...]) -> None:
        address = arguments[1]
        if isinstance(address, tuple):
            self._announce("network", f"{address[0]}:{address[1]}")
        elif address and not os.fsdecode(address).startswith("\0"):
            self._announce("network", os.path.abspath(os.fsdecode(address)))

    def _program(self, event: str, arguments: tuple[Any, ...]) -> None:
        command = arguments[_PROGRAM_EVENTS[event]]
        words = command if isinstance(command, (list, tuple)) else [command]
        self._announce("program", " ".join(map(os.fsdecode, words)))

    def _announce(self, action: Action, target: str, destination: str = "", flags: int = 0) -> None:
        if self.ask is None or getattr(_thread, "is_ours", False):
            return
        if action not in ("network", "program"):
            target = os.path.abspath(target)
            destination = destination and os.path.abspath(destination)
        is_repeated = getattr(_thread, "is_repeated", False)
        with unannounced():
            answer = self.ask(
                Effect(action, target, destination, flags, calling_place(), is_repeated)
            )
        if answer is not Answer.ALLOW:
            raise PermissionError(errno.EACCES, "keras-gpuwatch could not undo this", target)


def cut_connections() -> list[str]:
    """End the connections that this process has made, as trackers and databases keep them open.

    Returns their addresses. Native libraries' are found by descriptor, which Windows does not give.
    """
    import psutil

    with contextlib.ExitStack() as stack:
        sockets = [one for one in gc.get_objects() if issubclass(type(one), socket.socket)]
        process = psutil.Process()
        listing = getattr(process, "net_connections", None) or process.connections
        for connection in listing("inet"):
            if connection.fd >= 0 and connection.raddr:
                sockets.append(stack.enter_context(socket.socket(fileno=os.dup(connection.fd))))
        peers = []
        for one in sockets:
            with contextlib.suppress(OSError):
                if peer := one.getpeername():  # a pair within the process has no name
                    socket.socket.shutdown(one, socket.SHUT_RDWR)
                    peers.append(f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer))
    return list(dict.fromkeys(peers))


def _absolute(arguments: tuple[Any, ...], path: int, folder: int | None) -> str:
    name, descriptor = os.fsdecode(arguments[path]), -1 if folder is None else arguments[folder]
    if descriptor is None or descriptor < 0:
        return os.path.abspath(name)
    if sys.platform == "darwin":
        import fcntl

        parent = os.fsdecode(fcntl.fcntl(descriptor, _F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        parent = os.readlink(f"/proc/self/fd/{descriptor}")
    return os.path.join(parent, name)
