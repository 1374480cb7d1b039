"""What the watcher says to the user, and the one guard that keeps its failures out of a fit."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

logger = logging.getLogger("keras_gpuwatch")

_ASCII = str.maketrans({"█": "#", "░": ".", "▒": "+"})
_said_once: set[str] = set()


def show(text: str) -> None:
    """Print `text`, in ASCII where the console cannot encode it."""
    stream = sys.stdout
    if stream is None:  # pythonw
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
    stream.write(text + "\n")
    stream.flush()


def printable(text: str) -> str:
    """Return users' text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else "?" for char in text)


def warn(message: str) -> None:
    """Warn through `logging`, since `warnings.warn` would end a fit run with `-W error`."""
    logger.warning("keras-gpuwatch: %s", message)


class Console:
    """The voice of one watched fit. Safe to use from any thread.

    Args:
        verbose: Whether `say` prints. Warnings are always given.
        held: Keep everything back until `release`, for a fit that may prove too small to mention.
    """

    def __init__(self, verbose: bool = True, held: bool = False) -> None:
        self.verbose = verbose
        self.mid_line = False  # whether a progress bar has left the cursor inside a line
        self._held: list[Callable[[], None]] | None = [] if held else None
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def say(self, message: str) -> None:
        """Print one line."""
        self.print(f"keras-gpuwatch: {printable(message)}")

    def say_once(self, message: str) -> None:
        """Print one line, unless a fit of this process has. A line held for good does not count."""

        def first_time() -> None:
            if message not in _said_once:
                _said_once.add(message)
                self.say(message)

        with self._lock:
            if not self.verbose or message in self._warned:
                return
            self._warned.add(message)
        self._emit(first_time)

    def print(self, text: str) -> None:
        if self.verbose:
            self._emit(lambda: show("\n" + text if self.mid_line else text))

    def warn(self, topic: str, message: str) -> None:
        """Warn, once per `topic`."""
        with self._lock:
            if topic in self._warned:
                return
            self._warned.add(topic)
        self._emit(lambda: warn(printable(message)))

    def failed(self, part: str, error: BaseException) -> None:
        logger.debug("%s failed", part, exc_info=error)
        cause = f"{type(error).__name__}: {error}"
        if cause not in self._warned:  # one fault may take several parts down
            self.warn(part, f"{part} is off for this fit ({cause}).")
            self._warned.add(cause)

    @contextlib.contextmanager
    def guard(self, part: str, turn_off: Callable[[], object] | None = None) -> Iterator[None]:
        """Turn a failure of `part` into one warning and a call to `turn_off`."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.failed(part, error)
            if turn_off is not None:
                with contextlib.suppress(Exception):
                    turn_off()

    def release(self) -> None:
        with self._lock:
            held, self._held = self._held or [], None
        for action in held:
            self._emit(action)

    def _emit(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self._held is not None:
                self._held.append(action)
                return
        with contextlib.suppress(OSError, ValueError):  # a closed pipe or stream
            action()
