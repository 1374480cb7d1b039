"""Takes the hidden folder in a project for one keeper, and shows that this keeper is alive."""

import contextlib
import json
import os
import shutil
import socket
import threading
import time
from typing import Any

import psutil

from keras_gpuwatch.store.set_aside import FOLDER, JOURNAL
from keras_gpuwatch.tune.contain import metadata, processes
from keras_gpuwatch.tune.contain.effects import CannotContain

OWNER = "owner"  # says who has the folder. Its time is that keeper's heartbeat
_BEAT_S = 0.1
_ENDING_S = 2.0  # how long to wait for a keeper that may be about to end
_OTHER_MACHINE_S = 60.0  # how old a heartbeat may look on a network disk
_IN_USE = "another `try` or `verify` is running in this folder"


class Occupancy:
    """Takes the folder when it is made.

    Attributes:
        last_alive_ns: When the keeper that had the folder before was last alive. None if none had.

    Raises:
        CannotContain: The folder cannot be made, or is in use.
    """

    def __init__(self, project: str) -> None:
        self.folder = os.path.join(project, FOLDER)
        self.last_alive_ns: int | None = None
        self._project = project
        self._before = metadata.read(project)
        self._owner = os.path.join(self.folder, OWNER)
        self._released = threading.Event()
        try:
            self._take()
        except FileExistsError:
            raise CannotContain(f"{_IN_USE}. Wait for it.") from None
        except OSError as error:
            raise CannotContain(
                f"cannot write in {self.folder} ({error.strerror}), in which your files are kept "
                "safe. Run this from a folder that you can write in."
            ) from None
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def release(self) -> None:
        """Stop the heartbeat, and remove the folder unless it holds files of the user's."""
        self._released.set()
        self._heart.join()
        if not self._has_journal():
            with contextlib.suppress(OSError), metadata.unlocked(self._project):
                shutil.rmtree(self.folder)
                metadata.give_back(self._project, self._before)

    def _take(self) -> None:
        """Become the folder's owner, unless it holds originals that we could not put back."""
        earlier = self._wait_for_earlier_owner()
        if earlier is not None:
            if "project" not in earlier and self._has_journal():
                raise CannotContain(
                    f"{FOLDER} holds files that a killed `try` set aside, in a form that this "
                    "release cannot read. Run `keras-gpuwatch try` here once with the release that "
                    f"did so, which puts them back. If you miss none, delete {FOLDER}."
                )
            if earlier.get("project", self._project) != self._project and self._has_journal():
                raise CannotContain(
                    f"{FOLDER} holds files that `try` set aside while this folder was "
                    f"{earlier['project']}. Run `keras-gpuwatch try` under that path to put them "
                    f"back. If this folder is only a copy, delete its {FOLDER}."
                )
            self.last_alive_ns = earlier["beat_ns"]
            os.unlink(self._owner)
        os.makedirs(self.folder, exist_ok=True)
        me = psutil.Process()
        owner = {
            "project": self._project,
            "host": socket.gethostname(),
            "pid": me.pid,
            "born": me.create_time(),
        }
        with open(self._owner, "x", encoding="ascii") as file:
            json.dump(owner, file)
        with open(os.path.join(self.folder, ".gitignore"), "w", encoding="ascii") as file:
            file.write("*\n")

    def _wait_for_earlier_owner(self) -> dict[str, Any] | None:
        """Return the owner that has died, or None if there is none."""
        deadline = time.monotonic() + _ENDING_S
        while (before := self._read_owner()) is not None:
            time.sleep(5 * _BEAT_S)
            owner = self._read_owner()
            if owner == before and not _is_alive(before):
                return owner
            if owner is not None and time.monotonic() > deadline:
                host = owner.get("host", socket.gethostname())
                if host != socket.gethostname():
                    raise CannotContain(f"{_IN_USE}, on {host}, or was less than a minute ago.")
                raise CannotContain(f"{_IN_USE}. Wait for it.")
        return None

    def _read_owner(self) -> dict[str, Any] | None:
        """Return the owner with its last heartbeat, or None if there is none.

        Opening a file makes a network disk ask its server, which `stat` alone does not.
        """
        try:
            with open(self._owner, encoding="ascii") as file:
                owner = {"beat_ns": os.fstat(file.fileno()).st_mtime_ns}
                with contextlib.suppress(ValueError):  # it was killed as it wrote this
                    owner.update(json.load(file))
                return owner
        except FileNotFoundError:
            return None

    def _has_journal(self) -> bool:
        """Return whether there are changes still to undo."""
        path = os.path.join(self.folder, JOURNAL)
        return os.path.exists(path) and os.path.getsize(path) > 0

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_S):
            with contextlib.suppress(OSError):
                os.utime(self._owner)


def _is_alive(owner: dict[str, Any]) -> bool:
    """Return whether a keeper with no heartbeat may only be suspended, or far away."""
    if "pid" not in owner:
        return False
    if owner["host"] != socket.gethostname():
        return bool(time.time() - owner["beat_ns"] / 1e9 < _OTHER_MACHINE_S)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(owner["pid"])
        return processes.is_running(process) and abs(process.create_time() - owner["born"]) < 1
    return False
