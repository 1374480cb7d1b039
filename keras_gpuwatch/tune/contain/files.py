"""Decides on each change of a file that a script announces, and has the journal note it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from keras_gpuwatch.store.set_aside import CHANGED, FOLDER
from keras_gpuwatch.tune.contain import processes
from keras_gpuwatch.tune.contain.effects import Answer, CannotUndo, Effect
from keras_gpuwatch.tune.contain.exempt import SHARED_MEMORY, Exempt, is_installed
from keras_gpuwatch.tune.contain.journal import Journal, is_wanted_by
from keras_gpuwatch.tune.contain.neighbours import Neighbours
from keras_gpuwatch.tune.contain.paths import is_in, resolved, shown
from keras_gpuwatch.tune.contain.restore import Restored, restore

_UPDATING = ("r+", "a+")
_LOOKING_SHARE = 0.1  # of the time, at most. On Windows a look at open files is slow


class Files:
    """Safe for any thread.

    Args:
        folder: The hidden folder in the project.
        note: Takes a sentence for the user.

    Attributes:
        has_changes: Whether a real run could now meet a file of the script's, or miss its own.
        kept: The downloads that were left in place.
    """

    def __init__(
        self, folder: str, exempt: Exempt, neighbours: Neighbours, note: Callable[[str], None]
    ) -> None:
        self.has_changes = False
        self.kept: list[str] = []
        self.journal = Journal(folder, self._check_no_other_try_has)
        self._exempt, self._neighbours, self._note = exempt, neighbours, note
        self._segments: set[str] = set()  # of shared memory, which the script made
        self._changed = Path(folder, CHANGED)
        self._is_open, self._next_look = False, 0.0
        self._lock = threading.Lock()

    def open(self) -> None:
        """Admit changes, until `put_back`."""
        self._is_open = True

    def decide(self, effect: Effect) -> Answer:
        """Prepare for the change, or say why it must not happen."""
        path = resolved(effect.target, follows_link=effect.action == "write")
        if self._exempt.is_free(effect.target) and effect.target.startswith(("/dev/", "/proc/")):
            path = effect.target  # such as /dev/stdout, which leads elsewhere for us
        at = f" ({effect.place})" if effect.place else ""
        try:
            with self._lock:
                if not self._is_open:
                    return Answer.REFUSE
                return self._change(effect, path)
        except CannotUndo as why:
            reason = str(why)
        except OSError as error:
            reason = f"it could not be set aside ({error.strerror})"
        stopped = f"Stopped a change to {shown(path)}{at}, since {reason}."
        if _opens_for_update(effect) and os.path.isfile(path):  # often only in order to read it
            self._note(f"{stopped} If the script only reads it, open it in a read-only mode.")
            return Answer.READ_ONLY
        self._note(stopped)
        return Answer.REFUSE

    def is_scripts_own(self, path: str) -> bool:
        """Return whether the script made it, as it does a socket for its workers."""
        path = resolved(path, follows_link=True)
        with self._lock:
            return self._exempt.is_free(path) or path in self._segments or self.journal.is_new(path)

    def settle(self) -> None:
        """Note which files the script is done with. Call this often."""
        self.journal.flush()
        started = time.monotonic()
        if started < self._next_look:
            return
        with self._lock:
            must_look = self.journal.may_have_open()
        # With many workers this is slow, and their changes must not wait for it.
        still_open = processes.open_files(self._neighbours.ours()) if must_look else set()
        self._next_look = started + (time.monotonic() - started) / _LOOKING_SHARE
        with self._lock:
            self.journal.settle(still_open)

    def keep_downloads(self) -> None:
        """Let what is new in the user's caches stay, or each launch would fetch it again."""
        unfinished = processes.open_files(self._neighbours.ours(), ("w", "a", *_UPDATING))
        with self._lock:
            self.kept += self.journal.release(
                lambda path: path not in unfinished and self._exempt.is_download(path)
            )

    def put_back(self, keep_in: str) -> Restored:
        """Undo all changes, once the script has ended."""
        with self._lock:
            self._is_open = self.has_changes = False
            while self._segments:
                with contextlib.suppress(OSError):
                    os.unlink(self._segments.pop())
            restored = restore(self.journal, keep_in)
            if not restored.failed:
                self._changed.unlink(missing_ok=True)
        restored.not_empty = [
            folder for folder in restored.not_empty if not self._holds_only_caches(folder)
        ]
        return restored

    def _change(self, effect: Effect, path: str) -> Answer:
        """A call that is bound to fail, or that changes no file, is let through as it is."""
        action, exists = effect.action, os.path.lexists(path)
        destination = _second_path(effect, path)
        if any(self._is_ours(name) for name in (path, destination)):
            return Answer.PRETEND if action in ("remove", "touch") else Answer.REFUSE
        if action == "write" and exists and not _opens_for_writing(path, effect.flags):
            return Answer.ALLOW
        makes = action in ("create", "claim") or (action == "write" and effect.flags & os.O_CREAT)
        if (action == "create" and exists) or not (exists or makes):
            return Answer.ALLOW
        if self._needs_no_journal(effect, path, destination):
            return Answer.ALLOW
        self._admit(path)
        self._admit(destination)
        journal = self.journal
        if action == "claim":
            journal.claim(path, writes_in_place=bool(effect.flags))
        elif action == "rename":
            self._before_renaming(path, destination)
        elif action == "link":
            self._before_touching(path)
            if not os.path.lexists(destination):
                journal.before_replacing(destination)
        elif action == "touch":
            self._before_touching(path)
            self._before_touching(destination)
        elif action == "write" and exists:
            if _opens_for_update(effect):
                self._check_nobody_updates(path)
            journal.before_writing(path, truncates=bool(effect.flags & os.O_TRUNC))
        else:
            journal.before_replacing(path)
        return Answer.ALLOW

    def _is_ours(self, path: str) -> bool:
        """A script that empties the folder that it runs in comes upon our own."""
        return any(
            is_in(path, folder) for folder in (self.journal.folder, *self.journal.vault.folders)
        )

    def _needs_no_journal(self, effect: Effect, path: str, destination: str) -> bool:
        """Shared memory is made and removed for each batch, so it is only remembered."""
        if self._is_segment(path) and self._is_segment(destination) and effect.action != "claim":
            is_folder = effect.action == "create" or os.path.isdir(path)
            if not is_folder:
                self._segments.add(destination)
                if effect.action == "remove":
                    self._segments.remove(path)
                return True
        if not (self._exempt.is_free(path) and self._exempt.is_free(destination)):
            return False
        # The script may have moved or linked one of the user's files to here.
        return not (os.path.isfile(path) and os.stat(path).st_nlink > 1)

    def _is_segment(self, path: str) -> bool:
        if os.path.dirname(path) != SHARED_MEMORY or path in self.journal.entries:
            return False
        return path in self._segments or not os.path.lexists(path)

    def _admit(self, path: str) -> None:
        """Refuse a change that another program could meet before it is undone."""
        if is_installed(path):
            raise CannotUndo("other programs use the installed packages too")
        is_new = not os.path.lexists(path) or self.journal.is_new(path)
        if self._exempt.is_free(path) or (is_new and self._exempt.is_incidental(path)):
            return
        if real_run := self._neighbours.real_run():
            raise CannotUndo(f"{real_run} runs in this folder, and could take it for its own")
        if not self.has_changes:
            self._changed.touch()
            self.has_changes = True

    def _before_touching(self, path: str) -> None:
        """The C library may reach a file by its descriptor's name in /proc, which is no file."""
        if not self._exempt.is_free(path):
            self.journal.before_touching(path)

    def _before_renaming(self, source: str, destination: str) -> None:
        if any(
            is_in(folder, source) for folder in (self.journal.folder, *self.journal.vault.folders)
        ):
            raise CannotUndo("your files are kept safe in that folder")
        self.journal.before_renaming(source, destination)

    def _check_no_other_try_has(self, path: str) -> None:
        for project in self._neighbours.other_projects():
            if is_wanted_by(os.path.join(project, FOLDER), path):
                raise CannotUndo(f"the `try` or `verify` in {project} has changed it for now")

    def _check_nobody_updates(self, path: str) -> None:
        """A copy of a database that another program has open would share its locks and its log."""
        if psutil.LINUX and path not in self.journal.entries:
            ours = self._neighbours.ours()
            others = (process for process in psutil.process_iter() if process not in ours)
            if path in processes.open_files(others, _UPDATING):
                raise CannotUndo("another program is updating it")

    def _holds_only_caches(self, folder: str) -> bool:
        files = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
        return all(self._exempt.is_free(file) or self._exempt.is_download(file) for file in files)


def _second_path(effect: Effect, path: str) -> str:
    """Return the other name that the effect changes, or else `path`."""
    if effect.action in ("rename", "link"):
        return resolved(effect.destination)
    if effect.action == "touch" and os.path.islink(path) and os.path.exists(path):
        return os.path.realpath(path)
    return path


def _opens_for_update(effect: Effect) -> bool:
    return effect.action == "write" and effect.flags & (os.O_RDWR | os.O_TRUNC) == os.O_RDWR


def _opens_for_writing(path: str, flags: int) -> bool:
    must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
    return bool(writes and not must_be_new and os.path.isfile(path) and os.access(path, os.W_OK))
