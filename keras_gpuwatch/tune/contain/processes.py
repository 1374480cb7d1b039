"""Finds, holds and ends the processes of one command."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

import psutil

_ENDING_S = 30.0  # a process that holds much of a GPU's memory is slow to go


def family(root: int) -> list[psutil.Process]:
    """Return `root` and its descendants, parents first."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(root)
        return [process, *process.children(recursive=True)]
    return []


def ancestors(process: psutil.Process) -> list[psutil.Process]:
    """Return its parent, that one's parent and so on, as far as the system tells."""
    found = [process]
    with contextlib.suppress(psutil.Error, OSError):
        while (parent := found[-1].parent()) is not None and parent not in found:
            found.append(parent)
    return found[1:]


def marked(variable: str, value: str) -> list[psutil.Process]:
    """Return the processes that inherited that variable, even those whose parent has gone."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


def hold_launchers(root: int, pid: int) -> None:
    """Suspend whatever started `pid`, so that nothing can make it go on to its next command."""
    ours = family(root)
    with contextlib.suppress(psutil.Error):
        for launcher in ancestors(psutil.Process(pid)):
            if launcher in ours:
                launcher.suspend()


def end(processes: Iterable[psutil.Process]) -> None:
    """Kill them. All are suspended first, so that none sees another end and acts on that."""
    others = [process for process in dict.fromkeys(processes) if process.pid != os.getpid()]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in others:
            with contextlib.suppress(psutil.Error):
                action(process)


def end_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """End what `find` returns and wait for it, until it finds none: one may just have started."""
    deadline = time.monotonic() + _ENDING_S
    while (found := list(filter(_may_write, find()))) and time.monotonic() < deadline:
        end(found)
        while any(map(_may_write, found)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _may_write(process: psutil.Process) -> bool:
    """Return whether any thread of the process still runs.

    A process counts as ended once its first thread has, and another may be in mid-write.
    """
    with contextlib.suppress(psutil.Error):
        return is_running(process) or (process.is_running() and process.num_threads() > 1)
    return False


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time that they and their ended children have used."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def open_files(
    processes: Iterable[psutil.Process], modes: tuple[str, ...] | None = None
) -> set[str]:
    """Return the paths that they have open, in any mode or in one of `modes`.

    Only Linux tells a file's mode. Elsewhere, no file is taken to have one of `modes`.
    """
    paths: set[str] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if not modes or getattr(file, "mode", "") in modes:
                    paths.add(file.path)
    return paths
