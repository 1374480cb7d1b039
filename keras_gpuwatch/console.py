"""What the watcher says to the user, and the one guard that keeps its failures out of a fit."""

import collections
import contextlib
import functools
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

logger = logging.getLogger("keras_gpuwatch")
LOADED_AT = time.perf_counter()  # under the flag, this module is the first that Python loads

_ASCII = str.maketrans({"█": "#", "░": ".", "▒": "+"})
_said_once: set[str] = set()


def show(text: str) -> None:
    """Print a command's answer, in ASCII where the console cannot encode it."""
    if sys.stdout is not None:  # pythonw has none
        print(_encodable(text, sys.stdout), flush=True)


def tell(text: str) -> None:
    """Print during someone else's program, which owns standard output."""
    if notebook() is not None:  # there, standard error looks like a failure
        sys.modules["IPython"].display.display({"text/plain": text.strip("\n")}, raw=True)
    elif sys.stderr is not None:
        stream: Any = sys.stderr
        line = _encodable(text, stream) + "\n"
        with ignoring(OSError, ValueError):  # a closed pipe or stream
            if sys.stderr is sys.__stderr__ and os.name == "posix":
                # Past the buffer: Python exits with 120 if it cannot flush that.
                os.write(stream.fileno(), line.encode(stream.encoding))
            else:
                print(line, end="", file=stream, flush=True)


def notebook() -> Any:
    """Return the IPython shell, if its output goes to a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


def _encodable(text: str, stream: Any) -> str:
    """Return `text` without the characters that `stream` cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if text.encode(encoding, "replace").decode(encoding) != text:
        return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
    return text


def printable(text: str) -> str:
    """Return users' text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else "?" for char in text)


def warn(message: str) -> None:
    """Warn through `logging`, since `warnings.warn` would end a fit run with `-W error`."""
    if logger.hasHandlers():
        logger.warning("keras-gpuwatch: %s", message)
    elif logger.isEnabledFor(logging.WARNING):
        tell(f"keras-gpuwatch: {message}")


def pass_on_interruption(error: BaseException | None) -> None:
    """Raise `error` again if a signal handler raised it, as for a time limit: it is the user's.

    Python calls a handler with the frame that it interrupts, and no other function gets that.
    """
    if error is None:
        return
    outside = error.__traceback__
    frames = [frame for frame, _ in traceback.walk_tb(outside and outside.tb_next)]
    for frame in frames:
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value[:3]]
        is_ours = str(frame.f_globals.get("__name__")).startswith("keras_gpuwatch.")
        if frame.f_back and not is_ours and any(value is frame.f_back for value in values):
            raise error
    if error.__cause__ is not error:
        pass_on_interruption(error.__cause__)
    # Interrupted code can fail as it cleans up. An error that our caller is handling is no news.
    earlier = error.__context__
    caught = None if earlier is None else earlier.__traceback__
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    if caught and caught.tb_frame in frames and caught.tb_frame not in callers:
        pass_on_interruption(earlier)


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these errors on the training thread, but not one that a signal handler raised."""
    try:
        yield
    except kinds as error:
        pass_on_interruption(error)


class AlreadySaid(Exception):
    """A part is off, and the user has been told why."""


class Console:
    """The voice of one watched fit. Safe to use from any thread, and it takes no lock.

    Args:
        verbose: Whether `say` prints. Warnings are always given.
        held: Keep everything back until `release`, for a fit that may prove too small to mention.
    """

    def __init__(self, verbose: bool = True, held: bool = False) -> None:
        self.verbose = verbose
        self.mid_line = False  # whether a progress bar has left the cursor inside a line
        # `logging` does take locks, so a run has one of its own threads make those calls.
        self.log_through: Callable[[Callable[[], None]], object] = lambda log: log()
        self.is_held = held
        self._unsaid: collections.deque[Callable[[], object]] = collections.deque()
        self._topics: dict[str, object] = {}

    def say(self, message: str) -> None:
        """Print one line."""
        self.print(f"keras-gpuwatch: {printable(message)}")

    def say_once(self, message: str) -> None:
        """Print one line, unless a fit of this process has. A line held for good does not count."""

        def first_time() -> None:
            if message not in _said_once:
                _said_once.add(message)
                self.say(message)

        if self.verbose and self._is_new(message):
            self._emit(first_time)

    def print(self, text: str) -> None:
        if self.verbose:
            self._emit(lambda: tell("\n" + text if self.mid_line else text))

    def warn(self, topic: str, message: str) -> None:
        """Warn, once per `topic`."""
        if self._is_new(topic):
            self._emit(lambda: self.log_through(functools.partial(warn, printable(message))))

    def failed(self, part: str, error: BaseException) -> None:
        """Warn that `part` has failed. Every `except` for our own faults must call this."""
        pass_on_interruption(error)
        if isinstance(error, AlreadySaid):
            self._is_new(part)
            return
        self.log_through(functools.partial(logger.debug, "%s failed", part, exc_info=error))
        cause = f"{type(error).__name__}: {error}"
        if self._is_new(cause):  # one fault may take several parts down
            self.warn(part, f"{part} is off for this fit ({cause}).")

    @contextlib.contextmanager
    def guard(self, part: str, turn_off: Callable[[], object] | None = None) -> Iterator[None]:
        """Turn a failure of `part` into one warning and a call to `turn_off`."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.failed(part, error)
            if turn_off is not None:
                with ignoring(Exception):
                    turn_off()

    def release(self) -> None:
        """Say all that was held back, and hold nothing back from now on."""
        self.is_held = False
        self._say_unsaid()

    def _is_new(self, topic: str) -> bool:
        """Return True for the first caller with this topic, on whichever thread."""
        mine = object()
        return self._topics.setdefault(topic, mine) is mine

    def _emit(self, action: Callable[[], object]) -> None:
        self._unsaid.append(action)
        self._say_unsaid()

    def _say_unsaid(self) -> None:
        while not self.is_held:
            try:
                action = self._unsaid.popleft()
            except IndexError:
                return
            action()
