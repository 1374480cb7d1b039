"""Finds, holds and ends the processes of one command."""

import contextlib
import os
from collections.abc import Iterable

import psutil


def family(root: int) -> list[psutil.Process]:
    """`root` and its descendants, parents first."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(root)
        return [process, *process.children(recursive=True)]
    return []


def marked(variable: str, value: str) -> list[psutil.Process]:
    """The processes that inherited that variable, including those whose parent has gone."""
    found = (one for one in psutil.process_iter(["environ"]) if one.info["environ"])
    return [one for one in found if one.info["environ"].get(variable) == value]


def hold_launchers(root: int, pid: int) -> None:
    """Suspend whatever started `pid`, so that nothing can make it go on to its next command."""
    ours = family(root)
    with contextlib.suppress(psutil.Error):
        for launcher in psutil.Process(pid).parents():
            if launcher in ours:
                launcher.suspend()


def end(processes: Iterable[psutil.Process]) -> None:
    """All are suspended first, so that none sees another end and acts on that."""
    others = [one for one in dict.fromkeys(processes) if one.pid != os.getpid()]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in others:
            with contextlib.suppress(psutil.Error):
                action(process)


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def open_files(
    processes: Iterable[psutil.Process], modes: tuple[str, ...] | None = None
) -> set[str]:
    """Only Linux tells a file's mode. Elsewhere, no file is taken to have one of `modes`."""
    paths: set[str] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            files = process.open_files()
            paths.update(f.path for f in files if not modes or getattr(f, "mode", "") in modes)
    return paths
