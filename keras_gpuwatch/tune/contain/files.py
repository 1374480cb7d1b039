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
from keras_gpuwatch.tune.contain.effects import CannotUndo, Decision, Effect
from keras_gpuwatch.tune.contain.exempt import SHARED_MEMORY, Exempt, is_installed
from keras_gpuwatch.tune.contain.journal import Journal, is_wanted_by
from keras_gpuwatch.tune.contain.neighbours import Neighbours
from keras_gpuwatch.tune.contain.paths import is_in, resolved, shown
from keras_gpuwatch.tune.contain.restore import Restored, restore

_UPDATING = ("r+", "a+")
_LOOKING_SHARE = 0.1  # of the time, at most. On Windows a look at open files is slow


class Files:
    """Lets a script change files only in ways that can be undone. Safe for any thread.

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
        self._exempt = exempt
        self._neighbours = neighbours
        self._note = note
        self._segments: set[str] = set()  # of shared memory, which the script made
        self._changed = Path(folder, CHANGED)
        self._is_open = False
        self._next_look = 0.0
        self._lock = threading.Lock()

    def open(self) -> None:
        """Admit changes, until `put_back`."""
        self._is_open = True

    def decide(self, effect: Effect) -> Decision:
        """Prepare for the change, or say why it must not happen."""
        path = resolved(effect.target, follows_link=effect.action == "write")
        if self._exempt.is_free(effect.target) and effect.target.startswith(("/dev/", "/proc/")):
            path = effect.target  # such as /dev/stdout, which leads elsewhere for us
        try:
            with self._lock:
                if not self._is_open:
                    return Decision.REFUSE
                return self._change(effect, path)
        except CannotUndo as why:
            reason = str(why)
        except OSError as error:
            reason = f"it could not be set aside ({error.strerror})"
        stopped = f"Stopped a change to {shown(path)}{effect.at_place}, since {reason}."
        if _opens_for_update(effect) and os.path.isfile(path):  # often only in order to read it
            self._note(f"{stopped} If the script only reads it, open it in a read-only mode.")
            return Decision.READ_ONLY
        self._note(stopped)
        return Decision.REFUSE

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

    def _change(self, effect: Effect, path: str) -> Decision:
        """Note the change in the journal if it needs that, or raise `CannotUndo`."""
        exists = os.path.lexists(path)
        destination = _second_path(effect, path)
        if self._is_ours(path) or self._is_ours(destination):
            return Decision.PRETEND if effect.action in ("remove", "touch") else Decision.REFUSE
        if _changes_nothing(effect, path, exists):
            return Decision.ALLOW
        if self._needs_no_journal(effect, path, destination):
            return Decision.ALLOW
        self._admit(path)
        self._admit(destination)
        self._prepare(effect, path, destination, exists)
        return Decision.ALLOW

    def _prepare(self, effect: Effect, path: str, destination: str, exists: bool) -> None:
        """Have the journal keep all that it needs to undo the change."""
        action = effect.action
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

    def _our_folders(self) -> list[str]:
        return [self.journal.folder, *self.journal.vault.folders]

    def _is_ours(self, path: str) -> bool:
        """Return whether it is in a folder of ours, as a script meets when it empties its own."""
        return any(is_in(path, folder) for folder in self._our_folders())

    def _needs_no_journal(self, effect: Effect, path: str, destination: str) -> bool:
        """Return whether the change is to shared memory, or in a place that is exempt.

        Shared memory is made and removed for each batch, so it is only remembered here.
        """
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
        """Return whether it names shared memory that the script has made, or is about to."""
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
        """Have the journal note a change of metadata, unless the place is exempt.

        The C library may reach a file by its descriptor's name in /proc, which is no file.
        """
        if not self._exempt.is_free(path):
            self.journal.before_touching(path)

    def _before_renaming(self, source: str, destination: str) -> None:
        if any(is_in(folder, source) for folder in self._our_folders()):
            raise CannotUndo("your files are kept safe in that folder")
        self.journal.before_renaming(source, destination)

    def _check_no_other_try_has(self, path: str) -> None:
        for project in self._neighbours.other_projects():
            if is_wanted_by(os.path.join(project, FOLDER), path):
                raise CannotUndo(f"the `try` or `verify` in {project} has changed it for now")

    def _check_nobody_updates(self, path: str) -> None:
        """Refuse a file that another program has open for update.

        A copy of a database that another program has open would share its locks and its log.
        """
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


def _changes_nothing(effect: Effect, path: str, exists: bool) -> bool:
    """Return whether the call is bound to fail, or opens a file without write access."""
    if effect.action == "claim":
        return False
    if effect.action == "create":
        return exists
    if effect.action != "write":
        return not exists
    if exists:
        return not _opens_for_writing(path, effect.flags)
    return not effect.flags & os.O_CREAT


def _opens_for_update(effect: Effect) -> bool:
    """Return whether it opens a file for both reading and writing, and keeps its content."""
    return effect.action == "write" and effect.flags & (os.O_RDWR | os.O_TRUNC) == os.O_RDWR


def _opens_for_writing(path: str, flags: int) -> bool:
    """Return whether opening this existing path with those flags would give write access."""
    must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
    return bool(writes and not must_be_new and os.path.isfile(path) and os.access(path, os.W_OK))
