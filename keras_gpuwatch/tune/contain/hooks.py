"""Has Python announce what the script is about to do. This runs in the script's own processes.

Where the kernel announces changes of files, this only adds connections and programs, with the
user's line. Elsewhere it is all that there is, and `writers.py` adds native libraries.
"""

import contextlib
import errno
import glob
import os
import re
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends.places import calling_place, in_framework, is_users
from keras_gpuwatch.tune.contain.effects import VARIABLE, WRITES, Action, Decision, Effect
from keras_gpuwatch.tune.contain.python_command import split_options
from keras_gpuwatch.tune.contain.writers import announce_native_writes

# By audit event: the action, and for each path the argument that has it and that has its folder.
_FILE_EVENTS: dict[str, tuple[Action, list[tuple[int, int | None]]]] = {
    "open": ("write", [(0, None)]),
    "os.truncate": ("write", [(0, None)]),
    "_winapi.CopyFile2": ("write", [(1, None)]),
    "os.remove": ("remove", [(0, 1)]),
    "os.rmdir": ("remove", [(0, 1)]),
    "os.rename": ("rename", [(0, 2), (1, 3)]),
    "os.mkdir": ("create", [(0, 2)]),
    "os.link": ("link", [(0, 2), (1, 3)]),
    "os.symlink": ("create", [(1, 2)]),
    "os.chmod": ("touch", [(0, 2)]),
    "os.chown": ("touch", [(0, 3)]),
    "os.setxattr": ("touch", [(0, None)]),
    "os.removexattr": ("touch", [(0, None)]),
    "os.utime": ("touch", [(0, 3)]),
}
_BESIDE_A_DATABASE = "-[jsw][oha][uml]*"  # SQLite's -journal, -shm and -wal
_NETWORK_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
# By audit event, the arguments that have the command and its environment.
_PROGRAM_EVENTS: dict[str, tuple[int, int | None]] = {
    "subprocess.Popen": (1, 3),
    "os.exec": (1, 2),
    "os.posix_spawn": (1, 2),
    "os.spawn": (2, 3),
    "os.system": (0, None),
    "os.startfile": (0, None),
}
_LOCAL_HOST = re.compile(r"localhost|[\d.]*|.*:.*")  # or an address, which needs no look-up
_MAY_SKIP_OUR_START = re.compile("-[^XW]*[SsIE]")  # Python's options that hide `.pth` files
_ASK_ABOUT_THE_MACHINE = ("platform", "ctypes.util", "uuid")
_F_GETPATH = 50  # macOS

_thread = threading.local()


@contextlib.contextmanager
def repeated_code() -> Iterator[None]:
    """Mark a callback or a loop's body, which trials run far more often than the user meant."""
    _thread.is_repeated = True
    try:
        yield
    finally:
        _thread.is_repeated = False


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """Let our own work on this thread happen without asking."""
    earlier = getattr(_thread, "is_ours", False)
    _thread.is_ours = True
    try:
        yield
    finally:
        _thread.is_ours = earlier


class Hooks:
    """Turns Python's audit events into effects, and asks about each.

    Python cannot remove an audit hook, so this is installed once and then switched.

    Attributes:
        ask: Answers an effect. None lets everything happen.
    """

    def __init__(self, watch_files: bool) -> None:
        self.ask: Callable[[Effect], Decision] | None = None
        self._servers: list[weakref.ref[socket.socket]] = []
        self._watch_files = watch_files
        handlers: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
            "socket.bind": self._bind,
            "socket.getaddrinfo": self._look_up,
            **dict.fromkeys(_NETWORK_EVENTS, self._network),
            **dict.fromkeys(_PROGRAM_EVENTS, self._program),
        }
        if watch_files:
            handlers.update(dict.fromkeys(_FILE_EVENTS, self._file))
            handlers["sqlite3.connect"] = self._database

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](event, arguments)

        sys.addaudithook(hook)
        if watch_files:
            announce_native_writes(self.announce)
        after_import("numpy", self._map_large_files_read_only)

    def _file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Announce an event that changes a file."""
        flags = arguments[2] if event == "open" else os.O_WRONLY | os.O_CREAT
        action, positions = _FILE_EVENTS[event]
        if not flags & WRITES or self.ask is None:
            return
        if isinstance(arguments[0], int) and (action != "touch" or os.name == "nt"):
            return  # it was announced as it was opened
        paths = [_absolute(arguments, *position) for position in positions]
        self.announce(action, paths[0], paths[-1], flags)

    def _database(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Announce an SQLite database that may be written, and the files beside it."""
        if self.ask is None:
            return
        path, _, query = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")
        if path in ("", ":memory:") or "mode=ro" in query or "mode=memory" in query:
            return
        self.announce("write", path, flags=os.O_RDWR | os.O_CREAT)
        beside = glob.escape(os.path.abspath(path)) + _BESIDE_A_DATABASE
        self.announce("claim", beside, beside, os.O_WRONLY | os.O_CREAT)

    def _bind(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Remember a server that the script opens, or announce the file of its socket."""
        server, address = arguments
        if isinstance(server, socket.socket) and isinstance(address, tuple):
            self._servers = [weakref.ref(server), *(ref for ref in self._servers if ref())]
        elif self._watch_files and _is_path(address):
            self.announce("create", os.fsdecode(address))

    def _is_own_server(self, address: tuple[Any, ...]) -> bool:
        """Return whether this process has bound that address.

        On Windows even a pair of sockets, as asyncio makes, is a connection to one.
        """
        for server in filter(None, (reference() for reference in self._servers)):
            with contextlib.suppress(OSError):  # it is closed
                if server.getsockname()[:2] == address[:2]:
                    return True
        return False

    def _look_up(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Announce a connection as its host is looked up, so that the message can name the host."""
        host, port = os.fsdecode(arguments[0] or ""), arguments[1]
        if port and not _LOCAL_HOST.fullmatch(host) and host != socket.gethostname():
            self.announce("network", f"{host}:{port}")

    def _network(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Announce a connection or a datagram, unless it goes to this process."""
        address = arguments[1]
        if isinstance(address, tuple):
            if not self._is_own_server(address):
                self.announce("network", f"{address[0]}:{address[1]}")
        elif _is_path(address):
            self.announce("network", os.path.abspath(os.fsdecode(address)))

    def _program(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Announce a program, unless it guards itself or only serves a library."""
        command_at, environment_at = _PROGRAM_EVENTS[event]
        command = arguments[command_at]
        if not isinstance(command, (list, tuple)):
            command = [command]
        words = [os.fsdecode(word) for word in command]
        environment = None if environment_at is None else arguments[environment_at]
        if self._watch_files and _guards_itself(words, environment):
            return
        if self.ask is not None and not _is_a_librarys_own_errand():
            self.announce("program", " ".join(words))

    def _map_large_files_read_only(self, numpy: Any) -> None:
        """Have `np.memmap` only read a file whose update could not be undone.

        `np.memmap` opens for update by default, though most scripts only read through it.
        """
        original = numpy.memmap.__new__

        def new(kind: type, filename: Any, *arguments: Any, **options: Any) -> Any:
            options.update(
                zip(("dtype", "mode", "offset", "shape", "order"), arguments, strict=False)
            )
            updates = options.get("mode", "r+") in ("r+", "readwrite")
            if updates and isinstance(filename, (str, bytes, os.PathLike)):
                answer = self._ask("write", os.fsdecode(filename), flags=os.O_RDWR)
                if answer is Decision.READ_ONLY:
                    options["mode"] = "r"
            return original(kind, filename, **options)

        numpy.memmap.__new__ = staticmethod(new)

    def announce(self, action: Action, target: str, destination: str = "", flags: int = 0) -> None:
        """Return if the effect may happen, and otherwise raise `PermissionError`."""
        if self._ask(action, target, destination, flags) is not Decision.ALLOW:
            raise PermissionError(errno.EACCES, "keras-gpuwatch could not undo this", target)

    def _ask(self, action: Action, target: str, destination: str = "", flags: int = 0) -> Decision:
        ask = self.ask
        if ask is None or getattr(_thread, "is_ours", False):
            return Decision.ALLOW
        if action not in ("network", "program"):
            target = _from_root(target)
            destination = destination and _from_root(destination)
        is_repeated = getattr(_thread, "is_repeated", False)
        with unannounced():
            place = calling_place()
            return ask(Effect(action, target, destination, flags, place, is_repeated, os.getpid()))


def _is_path(address: Any) -> bool:
    """Return whether a socket's address is a file's name."""
    if not isinstance(address, (str, bytes)) or not address:
        return False
    return not os.fsdecode(address).startswith("\0")


def _guards_itself(words: list[str], environment: Any) -> bool:
    """Return whether the program is this Python, started so that it enters the guard too."""
    if len(words) == 1 and os.name == "nt":  # there the event has the words joined
        words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', words[0])]
        if "&" in "".join(words) or "|" in "".join(words):
            return False
    variables = os.environ if environment is None else environment
    if words[:1] != [sys.executable] or not all(map(variables.get, (VARIABLE, "KERAS_GPUWATCH"))):
        return False
    options, _ = split_options(words[1:])
    return not any(map(_MAY_SKIP_OUR_START.match, options))


def _is_a_librarys_own_errand() -> bool:
    """Return whether a framework is compiling, or a library is asking what machine this is."""
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(filename := frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__"))
        if filename.startswith("<frozen importlib") or module in _ASK_ABOUT_THE_MACHINE:
            return True
        if in_framework(filename) and not module.startswith("keras_gpuwatch.tune."):
            return True
        frame = frame.f_back
    return False


def _from_root(path: str) -> str:
    """Return the path made absolute.

    Unlike `abspath` this keeps `..`, which after a symbolic link leads elsewhere.
    """
    if os.name == "nt":
        return os.path.abspath(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _absolute(arguments: tuple[Any, ...], path: int, folder: int | None) -> str:
    """Return the absolute path of an event, given the positions of its path and its folder."""
    if isinstance(arguments[path], int):
        return _path_of(arguments[path])
    name = os.fsdecode(arguments[path])
    descriptor = None if folder is None else arguments[folder]
    if descriptor is None or descriptor < 0:
        return _from_root(name)
    return os.path.join(_path_of(descriptor), name)


def _path_of(descriptor: int) -> str:
    """Return the path of an open file or folder."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, _F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")
