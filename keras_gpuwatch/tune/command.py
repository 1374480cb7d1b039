"""Runs the user's command once, contained, and ends it when its fit has been measured."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import psutil

from keras_gpuwatch.tune.contain import processes
from keras_gpuwatch.tune.contain.guard import Guard, Script, guarding
from keras_gpuwatch.tune.orders import Message, Order

_POLL_S = 0.05
_HUNG_S = 15.0  # with no step, and with next to no use of the CPU
_LEAST_CPU_S = 0.5  # in that time


class CommandFailed(Exception):
    """The command gave nothing to go by. The message says why, and `output` is its last output."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


@dataclass
class Ending:
    how: Literal["done", "refused", "failed", "crashed", "hung", "stopped", "no_fit"] = "no_fit"
    value: Any = None  # a result, a refusal or a traceback
    status: int | None = None
    output: str = ""
    used: set[str] = field(default_factory=set)  # of the order's sources

    @property
    def last_words(self) -> str:
        """For a process that ended by itself."""
        lines = (self.value or self.output).strip().splitlines()
        if self.status is not None and self.status < 0:
            return f", by signal {-self.status}." + (
                " That is usually for memory." if self.status == -9 else ""
            )
        status = f" with exit status {self.status}" if self.status else ""
        return status + (f": {lines[-1]:.300}" if lines else ".")


@dataclass(frozen=True)
class Command:
    """Use `contained` to get one."""

    words: Sequence[str]
    fit: int  # which of its fits, counted from 1
    guard: Guard

    def run(
        self,
        order: Order,
        *,
        progress: Any = None,
        on_news: Callable[[Any], None] = lambda news: None,
        should_stop: Callable[[], bool] = lambda: False,
        environment: Mapping[str, str] | None = None,
        shows_output: bool = False,
    ) -> Ending:
        """However this ends, the processes are gone and the files are back as they were."""
        run = _Run(self, order, progress, on_news)
        with self.guard.launch(
            self.words, run.answer, environment=environment, shows_output=shows_output
        ) as script:
            run.follow(script, should_stop)
        run.ending.output = script.output()
        return run.ending

    def failure(self, ending: Ending, which: str = "the command") -> CommandFailed:
        """Why a run gave no measurement."""
        stopped = "".join(f" {note}" for note in self.guard.stopped[:3])
        if ending.how == "refused":
            return CommandFailed(f"{which} cannot be measured, since {ending.value}{stopped}")
        if ending.how == "failed":
            return CommandFailed(
                f"the fit in {which} failed, with the error above.{stopped}", ending.value
            )
        if ending.how == "hung":
            return CommandFailed(f"{which} hung in its fit.{stopped}", ending.output)
        if ending.how != "no_fit":
            return CommandFailed(
                f"{which} crashed in its fit{ending.last_words}{stopped}", ending.output
            )
        if ending.status:
            failed = f"{which} failed with exit status {ending.status} before it reached its fit."
            return CommandFailed(failed + stopped, ending.output)
        fit = "a fit" if self.fit == 1 else f"fit number {self.fit}"
        return CommandFailed(
            f"{which} ended without reaching {fit}. It must call `model.fit` or "
            "`GPUWatch().training`, in a Python that has keras-gpuwatch installed.",
            ending.output,
        )


@contextlib.contextmanager
def contained(words: Sequence[str], fit: int, allow_network: bool) -> Iterator[Command]:
    with guarding(allow_network) as guard:
        yield Command(words, fit, guard)


class _Run:
    def __init__(
        self, command: Command, order: Order, progress: Any, on_news: Callable[[Any], None]
    ):
        self.ending = Ending()
        self._command, self._guard = command, command.guard
        self._order = replace(
            order,
            scratch=self._guard.scratch,
            launched_at=time.time(),
            allow_network=self._guard.allow_network,
        )
        self._progress, self._on_news = progress, on_news
        self._script: Script | None = None
        self._trainer: psutil.Process | None = None
        self._started, self._ended = threading.Event(), threading.Event()
        self._lock, self._fits = threading.Lock(), 0
        self._sign_of_life = time.monotonic()

    def answer(self, question: Message) -> Any:
        self._started.wait()
        assert self._script is not None
        kind = question.kind
        if kind == "hello":
            return replace(self._order, is_worker=self._trainer is not None)
        if kind == "fit":
            return self._reached_fit(self._script, question.value)
        if kind == "used":
            self.ending.used.add(question.value)
        elif kind == "news":
            self._sign_of_life = time.monotonic()
            self._progress = question.value or self._progress
            self._on_news(question.value)
        elif kind != "progress" and not self._ended.is_set():
            self.ending.how, self.ending.value = kind, question.value
            self._ended.set()
        return self._progress if kind == "progress" else None

    def follow(self, script: Script, should_stop: Callable[[], bool]) -> None:
        self._script = script
        self._started.set()
        ending, cpu_s = self.ending, 0.0
        while not self._ended.wait(_POLL_S):
            trainer = self._trainer
            if script.poll() is not None or (trainer and not processes.is_running(trainer)):
                ending.how, ending.status = "crashed" if trainer else "no_fit", script.poll()
                return
            if should_stop():
                ending.how = "stopped"
                return
            if trainer and time.monotonic() > self._sign_of_life + _HUNG_S / 3:
                # A compilation takes no step either, but it keeps a core busy.
                earlier_s, cpu_s = cpu_s, processes.cpu_seconds(script.processes())
                if abs(cpu_s - earlier_s) > _LEAST_CPU_S:
                    self._sign_of_life = time.monotonic()
                elif time.monotonic() > self._sign_of_life + self._patience_s():
                    ending.how = "hung"
                    return
                else:
                    cpu_s = earlier_s

    def _patience_s(self) -> float:
        """The user's own first steps may wait for a slow disk for as long as they need."""
        is_baseline = getattr(self._progress, "report", None) is None
        return _HUNG_S * (20 if is_baseline and not self._guard.stopped else 1)

    def _reached_fit(self, script: Script, pid: int) -> bool:
        with self._lock:
            self._fits += 1
            number = self._fits
        if number > self._command.fit:  # as a spawned worker does, if nothing guards the script
            threading.Event().wait()
        if number == self._command.fit:
            script.reached_keras(pid)
            self._trainer, self._sign_of_life = psutil.Process(pid), time.monotonic()
        return number == self._command.fit
