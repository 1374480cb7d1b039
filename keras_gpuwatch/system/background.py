"""The watcher's threads, and the only way in which they meet the user's or each other.

Nothing here or above takes a lock. A signal handler can raise between any two calls on the main
thread, and `threading`'s events, conditions, `start` and `join` then leave a lock held. Instead,
each piece of state has one thread that changes it, and other threads send that one a job.

A fork waits until all of these threads are at rest. The child therefore inherits no file that one
had open, and no lock that one held inside a library.
"""

import _thread
import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_HUNG_AFTER_S = 0.5  # a fork does not wait for work that has lasted longer, as on a stuck disk
_POLL_S = 0.0005

_working_since: dict[int, float] = {}  # by thread, for those of ours that are not at rest
_forks: list[None] = []  # an item for each fork in progress


class Background:
    """A daemon thread, since a call that hangs must not keep the process alive.

    Its target does all its waiting in `serve`. In a forked child it counts as ended.
    """

    def __init__(self, target: Callable[[], None], name: str) -> None:
        self._unstarted = [target]
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._waiters: set[queue.SimpleQueue[Any]] = set()
        self._process: int | None = None
        self._ident: int | None = None
        self._has_ended = False

    def start(self) -> None:
        """Start the thread, unless that was done before."""
        if self._unstarted:
            _thread.start_new_thread(self._launch, (self._unstarted.pop(),))
            self._process = os.getpid()

    def is_alive(self) -> bool:
        return self._process == os.getpid() and not self._has_ended

    def post(self, job: Callable[[], object]) -> None:
        """Have the thread run `job` when it next serves."""
        self._jobs.put(job)

    def wake(self) -> None:
        """End the thread's `serve`, once it has run the jobs posted so far."""
        self._jobs.put(None)

    def ask(self, job: Callable[[], T]) -> T:
        """Return `job()` as run by the thread, or by the caller if there is no such thread."""

        def answer() -> None:
            try:
                answers.put((job(), None))
            except Exception as error:  # noqa: BLE001
                answers.put((None, error))

        with self._waiting() as answers:
            answered = None
            if self._is_elsewhere():
                self.post(answer)
                answered = answers.get()
        if answered is None:
            return job()
        result: T
        result, error = answered
        if error is not None:
            raise error
        return result

    def catch_up(self, timeout_s: float) -> bool:
        """Wait for the jobs posted so far. Return False if the time ran out first."""
        with self._waiting() as answers:
            self.post(functools.partial(answers.put, None))
            return not self._is_elsewhere() or bool(_next(answers, timeout_s))

    def join(self, timeout_s: float) -> bool:
        """Wait for the thread's end. Return whether nothing is left to wait for, as on itself."""
        with self._waiting() as answers:
            if self._is_elsewhere():
                _next(answers, timeout_s)
        return not self._is_elsewhere()

    def serve(self, seconds: float | None) -> bool:
        """On the thread itself: rest for that long, and run jobs. Return whether it was woken."""
        until = None if seconds is None else time.monotonic() + seconds
        while True:
            with resting():
                taken = _next(self._jobs, until and max(until - time.monotonic(), 0.0))
            if not taken:
                return False
            if (job := taken[0]) is None:
                return True
            job()

    def _is_elsewhere(self) -> bool:
        return self.is_alive() and self._ident != threading.get_ident()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator["queue.SimpleQueue[Any]"]:
        """A queue that gets None when the thread ends."""
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._waiters.add(answers)
        try:
            yield answers
        finally:
            self._waiters.discard(answers)

    def _launch(self, target: Callable[[], None]) -> None:
        """Start the real thread, from a bare one on which no signal lands.

        Freeing a `Thread` runs Python code, so that must not be left to the user's thread either.
        """
        self._process = os.getpid()
        try:
            threading.Thread(target=self._run, args=(target,), name=self._name, daemon=True).start()
        except RuntimeError:  # the process may have no more threads
            self._run(target)

    def _run(self, target: Callable[[], None]) -> None:
        self._ident = threading.get_ident()
        _begin_work()
        try:
            target()
        finally:
            _working_since.pop(self._ident, None)
            self._has_ended = True
            self._jobs = queue.SimpleQueue()  # the jobs that are left may refer to our owner
            for answers in self._waiters.copy():
                answers.put(None)


@contextlib.contextmanager
def resting() -> Iterator[None]:
    """Mark a block in which a thread of ours only waits, with no file open, and allows a fork."""
    _working_since.pop(threading.get_ident(), None)
    try:
        yield
    finally:
        _begin_work()


def in_forked_child(forget: Callable[[], object]) -> None:
    """Have each forked child call `forget`, so that it does not go on with its parent's work."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)


def _next(items: "queue.SimpleQueue[T]", timeout_s: float | None) -> list[T]:
    """Return the next item in a list, which is empty if none came in time."""
    try:
        return [items.get(timeout=timeout_s)]
    except queue.Empty:
        return []


def _begin_work() -> None:
    """Mark this thread as working, once no fork is in progress."""
    thread = threading.get_ident()
    _working_since[thread] = time.monotonic()
    while _forks:
        del _working_since[thread]
        time.sleep(_POLL_S)
        _working_since[thread] = time.monotonic()


def _wait_for_rest() -> None:
    while any(time.monotonic() - since < _HUNG_AFTER_S for since in _working_since.copy().values()):
        time.sleep(_POLL_S)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_rest, after_in_child=_working_since.clear)
    # This pair runs no Python code, so no signal can part them. Its first half comes first.
    os.register_at_fork(
        before=functools.partial(_forks.append, None),
        after_in_parent=_forks.pop,
        after_in_child=_forks.clear,
    )
