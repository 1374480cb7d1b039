"""Runs the user's command once, guarded, and ends it when it has given what was ordered."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import psutil

from keras_gpuwatch.tune.contain import processes
from keras_gpuwatch.tune.contain.guard import Guard, Launched, guarding
from keras_gpuwatch.tune.measurement import Call, Made, Measurement
from keras_gpuwatch.tune.orders import Message, Order
from keras_gpuwatch.tune.progress import BASELINE, SearchProgress

_POLL_S = 0.05
_HUNG_S = 15.0  # with no step, and with next to no use of the CPU
_LEAST_CPU_S = 0.5  # in that time
_SLOW_DISK_S = 300.0
_GRACE_S = 5.0  # past the time for trials, and for a script to exit
_STATUS_S = 1.0
_LEAST_WAIT_S = 60.0  # for the code between two Keras calls
_LEAST_LOOP_WAIT_S = 10.0  # for a loop to make its next call


class CommandFailed(Exception):
    """The command gave nothing to go by. The message says why, and `output` is its last output."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


@dataclass
class Ending:
    """How one run went.

    Attributes:
        how: `exited` is by the script itself, `late` is past a limit of ours, and the others are
            as in `Message`.
        value: A refusal, a traceback, or why the script was done early.
        in_call: Whether a Keras call had begun and not returned.
    """

    how: Literal["done", "refused", "failed", "exited", "hung", "late"] = "exited"
    value: str | None = None
    status: int | None = None
    output: str = ""
    in_call: bool = False
    calls: list[Call] = field(default_factory=list)
    later_places: tuple[str, ...] = ()
    trace: Any = None
    took_s: float = 0.0

    @property
    def has_error(self) -> bool:
        if self.how == "exited":
            return self.in_call or bool(self.status or self.value)
        return self.how in ("refused", "failed", "hung")

    @property
    def last_words(self) -> str:
        """End a sentence about a process that failed, with its status and its last line."""
        if self.status == -9:
            return ", by signal 9. That is usually for memory."
        if self.status is not None and self.status < 0:
            return f", by signal {-self.status}."
        status = f" with exit status {self.status}" if self.status else ""
        lines = (self.value or self.output).strip().splitlines()
        return f"{status}: {lines[-1]:.300}" if lines else f"{status}."


@dataclass(frozen=True)
class Command:
    """The user's command. Use `contained` to get one.

    Attributes:
        only_fit: The one fit to measure, counted from 1. With None, the whole script is.
        is_held_back: Whether that is the first only since going on would not be safe.
    """

    words: Sequence[str]
    guard: Guard
    only_fit: int | None = None
    is_held_back: bool = False

    def run(
        self,
        order: Order,
        progress: dict[int, SearchProgress] | None = None,
        on_trials: Callable[[SearchProgress], None] = lambda progress: None,
        shows_output: bool = False,
    ) -> Ending:
        """Run it once. However this ends, its processes are gone and the files are as they were.

        Args:
            progress: Of the trials, by line. It is kept up to date, even after an interruption.
        """
        order = replace(
            order,
            only_fit=self.only_fit,
            scratch=self.guard.scratch,
            allow_network=self.guard.allow_network,
        )
        began = time.time()
        run = _Run(order, {} if progress is None else progress, on_trials)
        environment = {"MPLBACKEND": "Agg"}  # or a plot between two fits would wait in its window
        with self.guard.launch(
            self.words, run.answer, environment=environment, shows_output=shows_output
        ) as script:
            run.follow(script, lambda: bool(self.guard.stopped))
        run.ending.output, run.ending.took_s = script.output(), time.time() - began
        return run.ending

    def measurement(self, ending: Ending) -> Measurement:
        """Return the calls that a run made, and name those that it did not get to."""
        why = self._stopped_by(ending)
        not_reached = ending.later_places if why else ()
        stopped_by = why if not_reached else None
        return Measurement(
            tuple(ending.calls), ending.took_s, not_reached, stopped_by, ending.trace
        )

    def failure(self, ending: Ending, which: str = "the command") -> CommandFailed:
        """Say why a run gave no measurement."""
        message, output = self._what_went_wrong(ending, which), ending.output
        if ending.how == "failed":
            output = ending.value or ""
        elif ending.how == "refused":
            output = ""
        return CommandFailed(" ".join([message, *self.guard.stopped[:3]]), output)

    def _stopped_by(self, ending: Ending) -> str | None:
        """Return a clause that says why a run ended early, or None if it did not."""
        if ending.how == "hung":
            return "the script hung, or waited for something that never came"
        if ending.how == "late":
            return "the code before the next call ran for too long. Allow more seconds"
        if ending.how in ("failed", "exited"):
            return f"the script failed{ending.last_words}".rstrip(".") if ending.has_error else None
        if self.is_held_back:
            return (
                "connections by native code cannot be stopped here, so the code after the first "
                "fit could send something. To run it all the same, add `--all-fits`"
            )
        if self.only_fit:
            return f"`--fit {self.only_fit}` ends the script at that fit"
        return ending.value and ending.value.rstrip(".")

    def _what_went_wrong(self, ending: Ending, which: str) -> str:
        if ending.how == "refused":
            return f"{which} cannot be measured, since {ending.value}"
        if ending.how == "failed":
            return f"the fit in {which} failed, with the error above."
        if ending.how == "late":
            return f"{which} took too long to be measured. Allow more seconds."
        if ending.how == "hung":
            return f"{which} hung {'in' if ending.in_call else 'after'} its fit."
        if ending.in_call:
            return f"{which} crashed in its fit{ending.last_words}"
        if ending.calls:
            return f"{which} failed after a fit{ending.last_words}"
        if ending.status:
            return f"{which} failed with exit status {ending.status} before it reached its fit."
        fit = f"fit number {self.only_fit}" if (self.only_fit or 1) > 1 else "a fit"
        return (
            f"{which} ended without reaching {fit}. It must call `model.fit` or "
            "`GPUWatch().training`. A search or a training that resumes from its own files does "
            "not, once it has finished."
        )


@contextlib.contextmanager
def contained(
    words: Sequence[str], only_fit: int | None, allow_network: bool, all_fits: bool
) -> Iterator[Command]:
    with guarding(allow_network) as guard:
        is_held_back = only_fit is None and not all_fits and not guard.stops_native_connections
        yield Command(words, guard, 1 if is_held_back else only_fit, is_held_back)


class _Run:
    """Answers the script's messages, on their threads, while `follow` waits for its end."""

    def __init__(
        self,
        order: Order,
        progress: dict[int, SearchProgress],
        on_trials: Callable[[SearchProgress], None],
    ) -> None:
        self.ending = Ending()
        self._order, self._progress, self._on_trials = order, progress, on_trials
        self._script: Launched | None = None
        self._trainer: psutil.Process | None = None
        self._started, self._ended = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._fits = 0  # that any of its processes has reached
        self._sign_of_life = time.monotonic()
        self._cpu_s = 0.0  # that it had used by then
        self._deadline = math.inf
        self._is_in_trial = self._is_exiting = False

    def answer(self, message: Message) -> Any:
        """Act on one of the script's messages, and return what it is to be told."""
        self._started.wait()
        self._sign_of_life = time.monotonic()
        match message.kind:
            case "hello":
                return replace(self._order, is_worker=self._trainer is not None)
            case "fit":
                return self._reached_fit(message.value)
            case "progress":
                return self._progress.get(message.value, SearchProgress())
            case "alive" if not self.ending.in_call:
                self.ending.in_call, self._deadline = True, math.inf
            case "trials":
                self._note_trials(*message.value)
            case "call":
                self._note_call(message.value)
            case "exit":
                self.ending.trace, self.ending.value = message.value
                self._is_exiting, self._deadline = True, time.monotonic() + _GRACE_S
            case "done" | "refused" | "failed" if not self._ended.is_set():
                self.ending.how, self.ending.value = message.kind, message.value
                self._ended.set()
        return None

    def follow(self, script: Launched, was_stopped: Callable[[], bool]) -> None:
        """Wait for the run to end. `was_stopped` says whether the guard has refused it anything."""
        # The job begins here, and not before the proof of the guard that a first launch waits for.
        self._script, self._order = script, replace(self._order, launched_at=time.time())
        self._started.set()
        while not self._ended.wait(_POLL_S):
            if script.poll() is not None:
                self.ending.how, self.ending.status = "exited", script.poll()
                return
            if self._trainer and not processes.is_running(self._trainer):
                # Its status takes a moment to arrive, and never does from under a launcher.
                self._is_exiting = True
                self._deadline = min(self._deadline, time.monotonic() + _STATUS_S)
            is_overdue = time.time() > self._order.launched_at + self._order.most_s
            if is_overdue or time.monotonic() > self._deadline:
                self.ending.how = "exited" if self._is_exiting else "late"
                return
            if self._trainer and self._hangs(script, was_stopped):
                self.ending.how = "hung"
                return

    def _note_trials(self, line: int, progress: SearchProgress) -> None:
        self._progress[line] = progress
        self._is_in_trial = progress.running not in (None, BASELINE)
        self._deadline = math.inf
        if progress.left_s is not None and not progress.finished:
            self._deadline = time.monotonic() + progress.left_s + _GRACE_S
        self._on_trials(progress)

    def _note_call(self, made: Made) -> None:
        """Note a call, and set how long to wait for the next.

        Only time tells whether a library that owns the fit has made its last call.
        """
        ending = self.ending
        ending.calls.append(made.call)
        ending.later_places = made.later_places
        ending.trace = made.trace
        ending.in_call = False
        wait_s = max(self._order.seconds, _LEAST_WAIT_S)
        gaps_s = [call.before_s for call in ending.calls if call.place == made.call.place][1:]
        if gaps_s and made.later_places == (made.call.place,):
            wait_s = max(3 * max(gaps_s), _LEAST_LOOP_WAIT_S)
        self._deadline = time.monotonic() + wait_s

    def _hangs(self, script: Launched, was_stopped: Callable[[], bool]) -> bool:
        """Say whether it has long been silent and idle. A compilation is silent too, but busy."""
        silent_s = time.monotonic() - self._sign_of_life
        if silent_s < _HUNG_S / 3:
            return False
        cpu_s = processes.cpu_seconds(script.processes())
        if abs(cpu_s - self._cpu_s) > _LEAST_CPU_S:
            self._sign_of_life, self._cpu_s = time.monotonic(), cpu_s
            return False
        # The user's own first steps may wait long for a slow disk.
        is_suspect = self._is_in_trial or was_stopped()
        return silent_s > (_HUNG_S if is_suspect else _SLOW_DISK_S)

    def _reached_fit(self, pid: int) -> bool:
        """Say whether measuring begins at this fit. A process that comes later never returns."""
        assert self._script is not None
        with self._lock:
            self._fits += 1
            number = self._fits
        first = self._order.only_fit or 1
        if number > first:  # as a spawned worker does, if the script has no main guard
            threading.Event().wait()
        if number == first:
            self._script.reached_keras(pid)
            self._trainer, self.ending.in_call = psutil.Process(pid), True
        return number == first
