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

from keras_gpuwatch.tune.contain.effects import WRITES, Action, Decision, Effect

Decide = Callable[[Effect], Decision]


class _Call(NamedTuple):
    """A system call that the filter holds."""

    numbers: tuple[int | None, int | None]  # on x86-64 and on 64-bit Arm
    action: Action
    # What each argument is: a Descriptor, a Path below the descriptor before it, open Flags, or a
    # socket's Address.
    arguments: str


class _Machine(NamedTuple):
    """How one kind of processor numbers its system calls."""

    column: int  # in each pair of numbers below
    architecture: int  # as the kernel names it to a filter
    seccomp: int  # the number of the call that installs a filter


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
_MACHINES = {
    "x86_64": _Machine(column=0, architecture=0xC000003E, seccomp=317),
    "aarch64": _Machine(column=1, architecture=0xC00000B7, seccomp=277),
}

# Linux's constants, each with its name in the kernel's headers.
_LOAD = 0x20  # BPF_LD | BPF_W | BPF_ABS
_IF_EQUAL = 0x15  # BPF_JMP | BPF_JEQ
_IF_ANY_BIT = 0x45  # BPF_JMP | BPF_JSET
_RETURN = 0x06  # BPF_RET
_PASS = 0x7FFF0000  # SECCOMP_RET_ALLOW
_ASK = 0x7FC00000  # SECCOMP_RET_USER_NOTIF
_FAIL = 0x00050000  # SECCOMP_RET_ERRNO
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_NO_NEW_PRIVILEGES = 38  # PR_SET_NO_NEW_PRIVS
_SET_FILTER = 1  # SECCOMP_SET_MODE_FILTER
_NO_SLOWDOWN = 4  # SECCOMP_FILTER_FLAG_SPEC_ALLOW
_NEW_LISTENER = 8  # SECCOMP_FILTER_FLAG_NEW_LISTENER
_UNINTERRUPTED = 32  # SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
_RECEIVE = 0xC0502100  # SECCOMP_IOCTL_NOTIF_RECV
_SEND = 0xC0182101  # SECCOMP_IOCTL_NOTIF_SEND
_ADD_DESCRIPTOR = 0x40182103  # SECCOMP_IOCTL_NOTIF_ADDFD
_CONTINUE = 1  # SECCOMP_USER_NOTIF_FLAG_CONTINUE
_EXCHANGE = 2  # RENAME_EXCHANGE
_CURRENT_FOLDER = -100  # AT_FDCWD
_LONGEST_PATH = 4096  # PATH_MAX
# Where `struct seccomp_data` has its fields, in bytes. Each argument takes 8.
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16

_RENAME_WITH_FLAGS = (316, 276)  # renameat2
_OLDEST_LINUX = [5, 9]
_GPU_DRIVER, _GPU_DEVICE = "/proc/driver/nvidia", "/dev/nvidia-uvm"
_TRIAL_WRITE = "/dev/null/keras-gpuwatch"  # it cannot succeed


class Supervisor:
    """Answers the held system calls on a thread, until `stop`."""

    def __init__(self, listener: int, decide: Decide) -> None:
        column = _MACHINES[platform.machine()].column
        self._calls = {call.numbers[column]: call for call in _CALLS}
        self._listener = listener
        self._decide = decide
        self._stopped = False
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
        """Receive one held call, have its effects decided, and let it go on or fail."""
        notice = self._control(_RECEIVE, bytes(80))[1]
        key, pid, _, number, _, _, *values = struct.unpack("QIIiIQ6Q", notice)
        result = 0
        answer = Decision.ALLOW
        try:
            for effect in _effects_of(self._calls[number], pid, values):
                if answer is Decision.ALLOW:
                    answer = self._decide(effect._replace(pid=pid))
            if answer is Decision.READ_ONLY:
                result = self._hand_over_read_only(key, effect)
        except Exception:  # noqa: BLE001  What we cannot read or set aside does not happen.
            answer = Decision.REFUSE
        error = -errno.EACCES if answer is Decision.REFUSE else 0
        flags = _CONTINUE if answer is Decision.ALLOW else 0
        self._control(_SEND, struct.pack("QqiI", key, result, error, flags))

    def _hand_over_read_only(self, key: int, effect: Effect) -> int:
        """Open the file for reading in the caller's place, and return its descriptor there."""
        with open(effect.target, "rb") as file:
            added = struct.pack("QIIII", key, 0, file.fileno(), 0, effect.flags & os.O_CLOEXEC)
            return self._control(_ADD_DESCRIPTOR, added)[0]

    def _control(self, request: int, data: bytes) -> tuple[int, bytearray]:
        """Send the kernel a request. Return its result, and the data as it has filled it in."""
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

    def note(effect: Effect) -> Decision:
        seen.append(effect.target)
        return Decision.ALLOW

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
    """Install the filter on this thread. Return the descriptor on which calls are announced."""
    release = [int(part) for part in re.findall(r"\d+", platform.release())[:2]]
    if sys.platform != "linux" or platform.machine() not in _MACHINES or release < _OLDEST_LINUX:
        return None
    column, architecture, seccomp = _MACHINES[platform.machine()]
    steps = _filter_steps(column, architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    flags = _NEW_LISTENER | _NO_SLOWDOWN
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for chosen in (flags | _UNINTERRUPTED, flags):  # the first is from Linux 5.19 on
        listener = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, chosen)), program)
        if listener >= 0:
            return int(listener)
    return None


def _filter_steps(column: int, architecture: int) -> list[tuple[int, int, int, int]]:
    """Return the filter's program, in classic BPF.

    A step is its code, how many steps to skip if true and if false, and a value.
    """
    ask, let_pass = (_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _PASS)
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, architecture),
        let_pass,
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for unreadable in _UNREADABLE:
        steps += [(_IF_EQUAL, 0, 1, unreadable), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for numbers in _CHANGE_THE_VIEW:
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    for call in _CALLS:
        body = [ask]
        if call.arguments[-1] in "FA":  # only with a flag that writes, or with an address
            bits = WRITES if call.arguments[-1] == "F" else 0xFFFFFFFF
            last_at = _ARGUMENTS_AT + 8 * (len(call.arguments) - 1)
            body = [(_LOAD, 0, 0, last_at), (_IF_ANY_BIT, 0, 1, bits), ask, let_pass]
        if (number := call.numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*steps, let_pass]


def _effects_of(call: _Call, pid: int, values: list[int]) -> list[Effect]:
    """Return what a held call would do, from its arguments and the caller's memory."""
    paths = []
    folder = _CURRENT_FOLDER
    flags = os.O_WRONLY
    if call.arguments == "P":  # of the calls that write, that is `creat`
        flags |= os.O_CREAT | os.O_TRUNC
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
    """Return the path that a name means to that process, below the descriptor `folder`."""
    if name.startswith(b"/"):
        return os.fsdecode(name.replace(b"/proc/self/", b"/proc/%d/" % pid))
    link = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
    below = os.readlink(f"/proc/{pid}/{link}")
    if not os.path.isabs(below):  # a pipe or a socket
        return os.devnull
    return os.path.join(below, os.fsdecode(name)) if name else below


def _socket_effects(action: Action, address: bytes, pid: int) -> list[Effect]:
    """Return the effect of binding or connecting to a raw socket address, if it has one."""
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX and (name := address[2:].partition(b"\0")[0]):
        return [Effect(action, _absolute(name, pid, _CURRENT_FOLDER))]
    if action == "network" and family in (socket.AF_INET, socket.AF_INET6):
        host = address[4:8] if family == socket.AF_INET else address[8:24]
        port = int.from_bytes(address[2:4], "big")
        return [Effect(action, f"{socket.inet_ntop(family, host)}:{port}")]
    return []
