"""Answers each effect of a contained script, and says afterwards what was stopped or put back."""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from keras_gpuwatch import options
from keras_gpuwatch.console import printable, tell
from keras_gpuwatch.store import files
from keras_gpuwatch.tune.contain import processes
from keras_gpuwatch.tune.contain.effects import Answer, Effect
from keras_gpuwatch.tune.contain.journal import CannotSetAside, Journal, Restored

FOLDER = ".keras-gpuwatch"  # beside the user's files, since a hard link cannot leave its disk

_POLL_S = 0.04
_NO_FILES = re.compile(r"/(dev/(?!shm/)|proc/|sys/)|\\\\\.\\|.*[/\\]__pycache__([/\\]|$)")
# Sockets by which a library reaches its own workers or the GPU's driver.
_OWN_SOCKETS = re.compile(r"/(.*/)?(pymp-|torch-shm|nvidia|nscd)")
_UPDATING = ("r+", "a+")
_MOST_NOTES = 5


class CannotContain(Exception):
    """The message says why, and what to do."""


class Keeper:
    """Use `keeping` to get one. `decide` is safe for any thread.

    Attributes:
        in_trials: Whether the script has reached its fit. Before that it may use the network.
        sees_programs: Whether the changes that other programs make are announced too.
        script: Returns the processes that are contained.
        stopped: For each effect that was refused, a sentence that says what and where.
        kept: The downloads that were left in place.
    """

    def __init__(self, folder: Path, scratch: str, allow_network: bool) -> None:
        self.in_trials = self.sees_programs = False
        self.allow_network, self.scratch = allow_network, os.path.realpath(scratch)
        self.script: Callable[[], list[psutil.Process]] = list
        self.stopped: list[str] = []
        self.kept: list[str] = []
        self._folder, self._journal = folder, Journal(folder)
        log_dir = options.resolve(options.Options()).log_dir or ""
        log_dir = "logs" if files.is_remote(log_dir) else files.resolve(log_dir)
        self._keep_in = Path(log_dir, "gpuwatch", "set-aside")
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)

    def decide(self, effect: Effect, can_discard: bool = False) -> Answer:
        if effect.action in ("network", "program"):
            return self._outside(effect)
        path = _resolved(effect.target, effect.action in ("write", "touch"))
        is_free = self._is_free(effect.target) or self._is_free(path)
        if is_free and (effect.action != "rename" or self._is_free(effect.destination)):
            return Answer.ALLOW
        if _is_in(path, str(self._folder)):  # as when a script empties the folder that it is in
            return Answer.DISCARD
        try:
            with self._lock:
                return self._change(effect, path, can_discard)
        except (CannotSetAside, OSError) as why:
            reason = why.strerror if isinstance(why, OSError) else why
            return self._stop(
                f"a change to {_shown(path)}, which cannot be undone: {reason}", effect
            )

    def begin_trials(self) -> None:
        """A log that the script holds open goes back at once, so that a real run can add to it."""
        self.in_trials = True
        with self._lock:
            self._journal.restore_now(processes.open_files(self.script(), ("a",)))

    def keep_downloads(self) -> None:
        """Let what is new in the user's caches stay, or each run would fetch it again."""
        names = "KERAS_HOME", "XDG_CACHE_HOME", "HF_HOME", "TFDS_DATA_DIR"
        places = "~/.keras", "~/.cache", "~/tensorflow_datasets", *map(os.environ.get, names)
        caches = [os.path.realpath(os.path.expanduser(one)) for one in places if one]
        caches = [one for one in caches if not _is_in(str(self._folder), one)]
        unfinished = processes.open_files(self.script(), ("w", "a", *_UPDATING))

        def is_download(path: str) -> bool:
            return path not in unfinished and any(_is_in(path, cache) for cache in caches)

        with self._lock:
            self.kept += self._journal.release(is_download)

    def put_back(self) -> Restored:
        """Call once the script's processes have ended."""
        with self._lock:
            held = self._held_by_others("w", "a", *_UPDATING)
            restored = self._journal.restore(self._keep_in, held)
        self.in_trials = False
        for path, kept in restored.superseded.items():
            _say(
                f"another program wrote {_shown(path)} meanwhile, so that stays. The version from "
                f"before is now {_shown(kept)}."
            )
        if restored.failed:
            raise CannotContain(
                f"could not put back {_listed(restored.failed)}. Nothing is lost: the originals "
                f"are in {FOLDER}, and the next `keras-gpuwatch try` here puts them back."
            )
        return restored

    def notes(self) -> list[str]:
        tops = [path for path in self.kept if os.path.dirname(path) not in self.kept]
        kept = [f"What the script downloaded was kept: {_listed(tops)}."] if tops else []
        return [*self.stopped[:_MOST_NOTES], *kept]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._poller.start()
        try:
            yield
        finally:
            self._closing.set()
            self._poller.join()

    def _is_free(self, path: str) -> bool:
        return bool(_NO_FILES.match(path)) or _is_in(path, self.scratch)

    def _change(self, effect: Effect, path: str, can_discard: bool) -> Answer:
        """A call that is bound to fail, or that changes no file, is let through as it is."""
        journal, flags, exists = self._journal, effect.flags, os.path.lexists(path)
        creates = effect.action == "write" and flags & os.O_CREAT
        if effect.action == "claim":
            journal.claim(path)
        elif effect.action == "rename" and exists:
            journal.before_renaming(path, _resolved(effect.destination, False))
        elif effect.action == "touch" and exists:
            journal.before_touching(path)
        elif effect.action == ("remove" if exists else "create") or (creates and not exists):
            journal.before_replacing(path)
        elif effect.action == "write" and _opens_for_writing(path, flags):
            is_users = not journal.is_scripts_own(path)
            only_adds = flags & os.O_APPEND and flags & os.O_WRONLY and not flags & os.O_TRUNC
            if is_users and only_adds and can_discard and self.in_trials:  # a log, as above
                return Answer.DISCARD
            if is_users and flags & os.O_RDWR and path in self._held_by_others(*_UPDATING):
                raise CannotSetAside("another program is updating it")
            journal.before_writing(path, truncates=bool(flags & os.O_TRUNC))
        return Answer.ALLOW

    def _outside(self, effect: Effect) -> Answer:
        if not self.in_trials:
            return Answer.ALLOW
        if effect.action == "program":  # with no line of the user's, a framework is compiling
            if effect.place is None or (self.sees_programs and not effect.is_repeated):
                return Answer.ALLOW
            return self._stop(f"the program `{effect.target:.80}`", effect)
        if _OWN_SOCKETS.match(effect.target) or (self.allow_network and not effect.is_repeated):
            return Answer.ALLOW
        hint = "" if effect.is_repeated else " If that only reads data, add `--allow-network`."
        return self._stop(f"a connection to {effect.target}", effect, hint)

    def _stop(self, what: str, effect: Effect, hint: str = "") -> Answer:
        note = f"Stopped {what}{f' ({effect.place})' if effect.place else ''}.{hint}"
        if note not in self.stopped:
            self.stopped.append(note)
        return Answer.REFUSE

    def _held_by_others(self, *modes: str) -> set[str]:
        ours = [psutil.Process(), *self.script()]
        others = (one for one in psutil.process_iter() if one not in ours)
        return processes.open_files(others, modes) if psutil.LINUX else set()

    def _poll(self) -> None:
        while not self._closing.wait(_POLL_S):
            with contextlib.suppress(OSError):
                self._journal.beat()
                with self._lock:
                    must_look = self._journal.may_have_open()
                # With many workers this is slow, and their changes must not wait for it.
                still_open = processes.open_files(self.script()) if must_look else set()
                with self._lock:
                    self._journal.settle(still_open)


@contextlib.contextmanager
def keeping(scratch: str, allow_network: bool) -> Iterator[Keeper]:
    """First put back what a killed command left here. At the end, put back the rest."""
    folder = Path.cwd().resolve() / FOLDER
    owner, me = folder / "owner", psutil.Process()
    if folder.exists():
        _refuse_if_in_use(owner)
        restored = Keeper(folder, scratch, False).put_back()
        shutil.rmtree(folder)
        _say(f"an earlier run here was killed. {_what_was_done(restored)}")
    try:
        folder.mkdir()
    except OSError as error:
        raise CannotContain(
            f"cannot make the folder {folder} ({error.strerror}), in which your files are kept "
            "safe. Run this from a folder that you can write in."
        ) from None
    owner.write_text(f"{me.pid} {me.create_time()}", encoding="ascii")
    (folder / ".gitignore").write_text("*\n", encoding="ascii")
    keeper = Keeper(folder, scratch, allow_network)
    try:
        with keeper.running():
            yield keeper
    finally:
        keeper.put_back()
        shutil.rmtree(folder)


def _refuse_if_in_use(owner: Path) -> None:
    """The owner may be suspended, or on another machine, so look for it and for its heartbeat."""

    def last_change() -> int:
        return max((one.stat().st_mtime_ns for one in owner.parent.glob("journal")), default=0)

    is_alive, before = False, last_change()
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        pid, born = owner.read_text(encoding="ascii").split()
        process = psutil.Process(int(pid))
        is_alive = processes.is_running(process) and abs(process.create_time() - float(born)) < 1
    time.sleep(10 * _POLL_S)
    if is_alive or last_change() != before:
        raise CannotContain("another `try` or `verify` is running in this folder. Wait for it.")


def _what_was_done(restored: Restored) -> str:
    parts = [f"Put back {_listed(restored.put_back)}."] if restored.put_back else []
    parts += [f"Removed what it had made: {_listed(restored.removed)}."] if restored.removed else []
    return " ".join(parts) or "It had left nothing to put back."


def _opens_for_writing(path: str, flags: int) -> bool:
    must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
    return bool(writes and not must_be_new and os.path.isfile(path) and os.access(path, os.W_OK))


def _resolved(path: str, follows_link: bool) -> str:
    folder, name = os.path.split(path.rstrip(os.sep))
    if follows_link or name in ("", ".", "..") or (os.name == "nt" and not os.path.islink(path)):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _MOST_NOTES:,} more" if len(paths) > _MOST_NOTES else ""
    return ", ".join(map(_shown, paths[:_MOST_NOTES])) + more


def _say(text: str) -> None:
    tell(f"keras-gpuwatch: {printable(text)}")
