"""Runs the user's command once, contained, and ends it when its fit has been measured."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from keras_gpuwatch.tune.child import LOG
from keras_gpuwatch.tune.contain import kernel, processes
from keras_gpuwatch.tune.contain.channel import Server
from keras_gpuwatch.tune.contain.effects import Answer, Effect
from keras_gpuwatch.tune.contain.keeper import Keeper, keeping
from keras_gpuwatch.tune.orders import VARIABLE, Message, Order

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
    keeper: Keeper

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
        with contextlib.ExitStack() as stack:
            stack.callback(self.keeper.put_back)
            server = Server(run.answer)
            stack.callback(server.close)
            stack.callback(run.end)
            run.start(
                {
                    **os.environ,
                    **(environment or {}),
                    "KERAS_GPUWATCH": "1",
                    VARIABLE: server.address,
                },
                shows_output,
            )
            run.follow(should_stop)
        return run.ending

    def failure(self, ending: Ending, which: str = "the command") -> CommandFailed:
        """Why a run gave no measurement."""
        stopped = "".join(f" {note}" for note in self.keeper.stopped[:3])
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
    with (
        tempfile.TemporaryDirectory(
            prefix="keras-gpuwatch-", ignore_cleanup_errors=True
        ) as scratch,
        keeping(scratch, allow_network) as keeper,
    ):
        yield Command(words, fit, keeper)


class _Run:
    def __init__(
        self, command: Command, order: Order, progress: Any, on_news: Callable[[Any], None]
    ):
        self.ending = Ending()
        self._command, self._keeper = command, command.keeper
        self._order, self._progress, self._on_news = order, progress, on_news
        self._log = Path(self._keeper.scratch, LOG)
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: kernel.Supervisor | None = None
        self._trainer: psutil.Process | None = None
        self._started, self._ended, self._lock = (
            threading.Event(),
            threading.Event(),
            threading.Lock(),
        )
        self._fits, self._address, self._is_over = 0, "", False
        self._sign_of_life = time.monotonic()

    def start(self, environment: dict[str, str], shows_output: bool) -> None:
        # Windows would look beside the base interpreter first, and so miss a virtual environment.
        words = self._command.words
        program = shutil.which(words[0]) or words[0]
        self._address = environment[VARIABLE]
        self._log.write_bytes(b"")

        def launch(supervisor: kernel.Supervisor | None) -> None:
            self._supervisor, self._keeper.sees_programs = supervisor, supervisor is not None
            self._order = replace(
                self._order, launched_at=time.time(), watch_files=supervisor is None
            )
            # Standard output is ours. In a session of its own, Ctrl-C reaches only us.
            self._process = subprocess.Popen(
                [program, *words[1:]],
                env=environment,
                stdout=2 if shows_output else log,
                stderr=None if shows_output else log,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self._keeper.script = functools.partial(processes.family, self._process.pid)
            self._started.set()

        try:
            with self._log.open("ab") as log:
                kernel.supervised(launch, functools.partial(self._decide, can_discard=True))
        except OSError as error:
            raise CommandFailed(f"cannot run {words[0]!r}: {error.strerror}.") from None

    def answer(self, question: Effect | Message) -> Any:
        self._started.wait()
        assert self._process is not None
        if isinstance(question, Effect):
            return self._decide(question)
        keeper, kind = self._keeper, question.kind
        if kind == "hello":
            order = replace(self._order, scratch=keeper.scratch, root=self._process.pid)
            return replace(order, allow_network=keeper.allow_network, is_worker=keeper.in_trials)
        if kind == "fit":
            return self._reached_fit(self._process.pid, question.value)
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

    def follow(self, should_stop: Callable[[], bool]) -> None:
        assert self._process is not None
        ending, cpu_s = self.ending, 0.0
        while not self._ended.wait(_POLL_S):
            trainer = self._trainer
            if self._process.poll() is not None or (trainer and not processes.is_running(trainer)):
                ending.how, ending.status = "crashed" if trainer else "no_fit", self._process.poll()
                return
            if should_stop():
                ending.how = "stopped"
                return
            if trainer and time.monotonic() > self._sign_of_life + _HUNG_S / 3:
                # A compilation takes no step either, but it keeps a core busy.
                earlier_s, cpu_s = cpu_s, processes.cpu_seconds(self._keeper.script())
                if abs(cpu_s - earlier_s) > _LEAST_CPU_S:
                    self._sign_of_life = time.monotonic()
                elif time.monotonic() > self._sign_of_life + self._patience_s():
                    ending.how = "hung"
                    return
                else:
                    cpu_s = earlier_s

    def end(self) -> None:
        self._is_over = True
        self._ended.set()
        if self._process is not None:
            every = [
                *processes.family(self._process.pid),
                *processes.marked(VARIABLE, self._address),
            ]
            processes.end(every)
            self._process.wait()
            deadline = time.monotonic() + _HUNG_S
            while any(map(processes.is_running, every)) and time.monotonic() < deadline:
                time.sleep(_POLL_S / 5)
        if self._supervisor is not None:
            self._supervisor.stop()
        self._keeper.script = list
        self.ending.output = self._log.read_text("utf-8", "replace")[-6000:]

    def _patience_s(self) -> float:
        """The user's own first steps may wait for a slow disk for as long as they need."""
        is_baseline = getattr(self._progress, "report", None) is None
        return _HUNG_S * (20 if is_baseline and not self._keeper.stopped else 1)

    def _decide(self, effect: Effect, can_discard: bool = False) -> Answer:
        return Answer.REFUSE if self._is_over else self._keeper.decide(effect, can_discard)

    def _reached_fit(self, root: int, pid: int) -> bool:
        with self._lock:
            self._fits += 1
            number = self._fits
        if number == 1 and self._order.task == "try":
            self._keeper.keep_downloads()
        if number > self._command.fit:  # as a spawned worker does, if nothing guards the script
            threading.Event().wait()
        if number == self._command.fit:
            processes.hold_launchers(root, pid)
            self._keeper.begin_trials()
            self._trainer, self._sign_of_life = psutil.Process(pid), time.monotonic()
        return number == self._command.fit
