"""Has Linux announce each change of a file and each connection, by any program of a command.

A seccomp filter holds those system calls until we have answered, and all child processes inherit
it. It needs no privilege. Reading costs nothing, and once we are gone every such call fails.
"""

import contextlib
import ctypes
import errno
import os
import platform
import re
import select
import shutil
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from keras_gpuwatch.tune.contain.effects import WRITES, Action, Answer, Effect

Decide = Callable[[Effect], Answer]


class _Call(NamedTuple):
    numbers: tuple[int | None, int | None]  # on x86-64 and on 64-bit Arm
    action: Action
    # What each argument is: a Descriptor, a Path below the descriptor before it, open Flags, or a
    # socket's Address.
    arguments: str


_CALLS = (
    _Call((2, None), "write", "PF"),  # open
    _Call((85, None), "write", "P"),  # creat
    _Call((257, 56), "write", "DPF"),  # openat
    _Call((76, 45), "write", "P."),  # truncate
    _Call((82, None), "rename", "PP"),  # rename
    _Call((264, 38), "rename", "DPDP"),  # renameat
    _Call((316, 276), "rename", "DPDP"),  # renameat2
    _Call((83, None), "create", "P"),  # mkdir
    _Call((258, 34), "create", "DP"),  # mkdirat
    _Call((86, None), "link", "PP"),  # link
    _Call((265, 37), "link", "DPDP"),  # linkat
    _Call((88, None), "create", ".P"),  # symlink
    _Call((266, 36), "create", ".DP"),  # symlinkat
    _Call((133, None), "create", "P"),  # mknod
    _Call((259, 33), "create", "DP"),  # mknodat
    _Call((49, 200), "create", ".A"),  # bind
    _Call((84, None), "remove", "P"),  # rmdir
    _Call((87, None), "remove", "P"),  # unlink
    _Call((263, 35), "remove", "DP"),  # unlinkat
    _Call((90, None), "touch", "P"),  # chmod
    _Call((268, 53), "touch", "DP"),  # fchmodat
    _Call((452, 452), "touch", "DP"),  # fchmodat2
    _Call((91, 52), "touch", "D"),  # fchmod
    _Call((92, None), "touch", "P"),  # chown
    _Call((93, 55), "touch", "D"),  # fchown
    _Call((94, None), "touch", "P"),  # lchown
    _Call((260, 54), "touch", "DP"),  # fchownat
    _Call((188, 5), "touch", "P"),  # setxattr
    _Call((189, 6), "touch", "P"),  # lsetxattr
    _Call((190, 7), "touch", "D"),  # fsetxattr
    _Call((197, 14), "touch", "P"),  # removexattr
    _Call((198, 15), "touch", "P"),  # lremovexattr
    _Call((199, 16), "touch", "D"),  # fremovexattr
    _Call((261, None), "touch", "DP"),  # futimesat
    _Call((132, None), "touch", "P"),  # utime
    _Call((235, None), "touch", "P"),  # utimes
    _Call((280, 88), "touch", "DP"),  # utimensat
    _Call((42, 203), "network", ".A"),  # connect
    _Call((44, 206), "network", "....A"),  # sendto
)
# io_uring_setup, openat2, setxattrat and removexattrat: their callers fall back on the calls above.
_UNREADABLE = (425, 437, 463, 466)
# After these a path would mean another file to the script than to us, as in a container.
_CHANGE_THE_VIEW = (
    (165, 40),  # mount
    (166, 39),  # umount2
    (155, 41),  # pivot_root
    (161, 51),  # chroot
    (308, 268),  # setns
    (429, 429),  # move_mount
)
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_PASS, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_ADOPT_ORPHANS, _NO_NEW_PRIVILEGES, _SET_FILTER = 36, 38, 1
_EXCHANGE, _RENAME_WITH_FLAGS = 2, (316, 276)
_NO_SLOWDOWN, _NEW_LISTENER, _UNINTERRUPTED = 4, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE, _CURRENT_FOLDER, _LONGEST_PATH = 1, -100, 4096
_OLDEST_LINUX = [5, 9]
_GPU_DRIVER, _GPU_DEVICE = "/proc/driver/nvidia", "/dev/nvidia-uvm"
_TRIAL_WRITE = "/dev/null/keras-gpuwatch"  # it cannot succeed


class Supervisor:
    """Answers the held system calls on a thread, until `stop`."""

    def __init__(self, listener: int, decide: Decide) -> None:
        column = _MACHINES[platform.machine()][0]
        self._calls = {call.numbers[column]: call for call in _CALLS}
        self._listener, self._decide, self._stopped = listener, decide, False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._thread.join()
        os.close(self._listener)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while not self._stopped:
            for _, events in poller.poll(50):
                if not events & select.POLLIN:  # every process has ended
                    return
                with contextlib.suppress(OSError):  # the caller was interrupted or killed
                    self._answer()

    def _answer(self) -> None:
        notice = self._control(_RECEIVE, bytes(80))[1]
        key, pid, _, number, _, _, *values = struct.unpack("QIIiIQ6Q", notice)
        result, answer = 0, Answer.ALLOW
        try:
            for effect in _effects_of(self._calls[number], pid, values):
                if answer is Answer.ALLOW:
                    answer = self._decide(effect._replace(pid=pid))
            if answer is Answer.READ_ONLY:
                result = self._hand_over_read_only(key, effect)
        except Exception:  # noqa: BLE001  What we cannot read or set aside does not happen.
            answer = Answer.REFUSE
        error = -errno.EACCES if answer is Answer.REFUSE else 0
        flags = _CONTINUE if answer is Answer.ALLOW else 0
        self._control(_SEND, struct.pack("QqiI", key, result, error, flags))

    def _hand_over_read_only(self, key: int, effect: Effect) -> int:
        """Return the number that the file has in the caller."""
        with open(effect.target, "rb") as file:
            added = struct.pack("QIIII", key, 0, file.fileno(), 0, effect.flags & os.O_CLOEXEC)
            return self._control(_ADD_DESCRIPTOR, added)[0]

    def _control(self, request: int, data: bytes) -> tuple[int, bytearray]:
        import fcntl

        buffer = bytearray(data)
        return fcntl.ioctl(self._listener, request, buffer), buffer


def supervised(start: Callable[[], object], decide: Decide) -> Supervisor:
    """Call `start`, whose child processes are then supervised.

    A filter belongs to one thread and cannot be removed, so a thread is used up for it.

    Raises:
        OSError: This system has no such filter, or `start` raised it.
    """

    def confined() -> Supervisor:
        if (listener := _install_filter()) is None:
            raise OSError(errno.ENOSYS, "the kernel's filter cannot be installed")
        supervisor = outside.submit(Supervisor, listener, decide).result()
        try:
            start()
        except BaseException:
            supervisor.stop()
            raise
        return supervisor

    with ThreadPoolExecutor(1) as outside, ThreadPoolExecutor(1) as inside:
        outside.submit(int).result()  # its thread must be started from here, with no filter
        return inside.submit(confined).result()


def is_available() -> bool:
    """Return whether the filter works here, by seeing a write of a program that we start.

    A system may have the filter and still forbid reading a call's arguments, as Yama can.
    """
    seen = []

    def note(effect: Effect) -> Answer:
        seen.append(effect.target)
        return Answer.ALLOW

    def write() -> None:
        code = f"import posix; posix.mkdir({_TRIAL_WRITE!r})"
        subprocess.run([sys.executable, "-ISB", "-c", code], capture_output=True, check=False)

    with contextlib.suppress(OSError):
        supervised(write, note).stop()
    return _TRIAL_WRITE in seen


def adopt_orphans() -> None:
    """Become the parent of each descendant that loses its own, so that none escapes notice."""
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def load_gpu_driver() -> None:
    """Do what CUDA does at its first use after a boot, since the filter stops setuid programs."""
    program = shutil.which("nvidia-modprobe")
    if program and os.path.exists(_GPU_DRIVER) and not os.path.exists(_GPU_DEVICE):
        subprocess.run([program, "-u", "-c=0"], capture_output=True, check=False)


def _install_filter() -> int | None:
    """Return the descriptor on which calls are announced."""
    release = [int(part) for part in re.findall(r"\d+", platform.release())[:2]]
    if sys.platform != "linux" or platform.machine() not in _MACHINES or release < _OLDEST_LINUX:
        return None
    column, architecture, seccomp = _MACHINES[platform.machine()]
    steps = _filter_steps(column, architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, flags = ctypes.CDLL(None), _NEW_LISTENER | _NO_SLOWDOWN
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for chosen in (flags | _UNINTERRUPTED, flags):  # the first is from Linux 5.19 on
        listener = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, chosen)), program)
        if listener >= 0:
            return int(listener)
    return None


def _filter_steps(column: int, architecture: int) -> list[tuple[int, int, int, int]]:
    """Classic BPF. A step is its code, how many steps to skip if true and if false, and a value."""
    ask, let_pass = (_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _PASS)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), let_pass, (_LOAD, 0, 0, 0)]
    for unreadable in _UNREADABLE:
        steps += [(_IF_EQUAL, 0, 1, unreadable), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for numbers in _CHANGE_THE_VIEW:
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    for call in _CALLS:
        body, last = [ask], 16 + 8 * (len(call.arguments) - 1)
        if call.arguments[-1] in "FA":  # only with a flag that writes, or with an address
            bits = WRITES if call.arguments[-1] == "F" else 0xFFFFFFFF
            body = [(_LOAD, 0, 0, last), (_IF_ANY_BIT, 0, 1, bits), ask, let_pass]
        if (number := call.numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*steps, let_pass]


def _effects_of(call: _Call, pid: int, values: list[int]) -> list[Effect]:
    paths, folder = [], _CURRENT_FOLDER
    flags = os.O_WRONLY | (os.O_CREAT | os.O_TRUNC if call.arguments == "P" else 0)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for position, (meaning, value) in enumerate(zip(call.arguments, values, strict=False)):
            if meaning == "D":
                folder = ctypes.c_int(value).value
            elif meaning == "F":
                flags = value & 0x7FFFFFFF
            elif meaning == "P" and value:
                name = os.pread(memory.fileno(), _LONGEST_PATH, value).partition(b"\0")[0]
                paths.append(_absolute(name, pid, folder))
            elif meaning == "A":
                address = os.pread(memory.fileno(), values[position + 1] & 0xFF, value)
                return _socket_effects(call.action, address, pid)
    if not paths:  # it goes by a descriptor alone
        paths = [_absolute(b"", pid, folder)]
    effects = [Effect(call.action, paths[0], paths[-1], flags)]
    if call.numbers == _RENAME_WITH_FLAGS and values[4] & _EXCHANGE:
        effects.append(Effect("rename", paths[-1], paths[0]))
    return effects


def _absolute(name: bytes, pid: int, folder: int) -> str:
    if name.startswith(b"/"):
        return os.fsdecode(name.replace(b"/proc/self/", b"/proc/%d/" % pid))
    link = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
    below = os.readlink(f"/proc/{pid}/{link}")
    if not os.path.isabs(below):  # a pipe or a socket
        return os.devnull
    return os.path.join(below, os.fsdecode(name)) if name else below


def _socket_effects(action: Action, address: bytes, pid: int) -> list[Effect]:
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX and (name := address[2:].partition(b"\0")[0]):
        return [Effect(action, _absolute(name, pid, _CURRENT_FOLDER))]
    if action == "network" and family in (socket.AF_INET, socket.AF_INET6):
        host = address[4:8] if family == socket.AF_INET else address[8:24]
        port = int.from_bytes(address[2:4], "big")
        return [Effect(action, f"{socket.inet_ntop(family, host)}:{port}")]
    return []
