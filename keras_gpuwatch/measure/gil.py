"""Finds input wait that hides in Python's global interpreter lock (GIL).

A loader that runs pure Python on another thread makes the training thread wait one switch
interval, 5 ms, each time it needs the GIL back. Those stalls fall in the train function and the
callbacks, yet they would vanish if the batch were ready. To size them, the switch interval is cut
for a few steps, once per fit and only under such a loader.
"""

import collections
import itertools
import statistics
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType

from keras_gpuwatch.measure.stalls import RUN, Stalls, Steps, sized
from keras_gpuwatch.measure.step import Split, Step
from keras_gpuwatch.measure.ticks import PROMPT_S
from keras_gpuwatch.measure.worker_cpu import WorkerCpu
from keras_gpuwatch.system.stacks import threads_inside
from keras_gpuwatch.system.threads import blocked, native_ids, runnable

LAG_S = 0.002
# Long enough for a waiting thread to get a core. On Windows, any sleep may last 15 ms.
_YIELD_S = 0.0 if sys.platform == "win32" else 0.0002
_LEAST_PROBES, _ENOUGH_PROBES, _LEAST_HITS = 8, 100, 3
_LONGEST_PROBE_GAP_S = 0.5  # the most time that one probe stands for
_TRIAL_INTERVAL_S, _TRIAL_LIMIT_S = 0.0001, 2.0


def gil_wait_s() -> float:
    """Let go of the GIL, and time how long it takes to come back."""
    start = time.perf_counter()
    time.sleep(_YIELD_S)
    return time.perf_counter() - start


def is_contended() -> bool:
    """Whether another thread keeps the GIL until forced to give it back."""
    return _was_forced(gil_wait_s())


def _was_forced(wait_s: float) -> bool:
    return wait_s > max(0.8 * sys.getswitchinterval(), LAG_S)


class LoaderGil:
    """Made on the training thread, and used off it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.loader_code: frozenset[CodeType] = frozenset()  # through which batches are made
        self.worker_cpu = WorkerCpu()
        self._clock, self._training_thread = clock, threading.get_ident()
        self._probes = self._hits = self._runnable = self._blind_probes = self._at_work = 0
        self._free = self._tails = 0  # probes that saw a call without the GIL, or just letting go
        self._was_at_work = False  # on training data, at the probe before
        self._beside_work = self._taken = 0  # probes after such a one, and those kept waiting
        self._blocked: list[int] = []  # per probe, from the first hit on
        self._idle_at: collections.deque[float] = collections.deque(maxlen=4096)  # latest probes
        self._work_s, self._probed = 0.0, clock()
        self._rival: collections.deque[bool] = collections.deque(maxlen=20)  # the latest probes
        self._recent: collections.deque[tuple[Step, Split]] = collections.deque(maxlen=256)
        self._trial: Steps = []
        self._trial_began: float | None = None
        self._usual_interval_s: float | None = None  # set while the trial runs
        self._stalls: Stalls | None = None

    def share(self, least_at_work: float = 0.0) -> float | None:
        """Of the time, how much the loader held the GIL.

        Probes miss the last 5 ms of each hold, which is much of a short call. For a loader that
        seldom lets go, `least_at_work` makes up for that: the share of time it is known to work.
        """
        if self._probes < _LEAST_PROBES:
            return None
        held = self._hits + self._tails
        while_at_work = held / (held + self._free) if self._outnumber_free(held) else 0.0
        return max(self._hits / self._probes, while_at_work * least_at_work)

    @property
    def taken(self) -> float | None:
        """Of the training time, how much any thread held the GIL with 1 ms or more to go.

        A short call is over before the probe that it kept waiting can see it, so `share` misses it.
        """
        return self._taken / self._beside_work if self._beside_work >= _LEAST_PROBES else None

    @property
    def at_work(self) -> float | None:
        """Of the time, how much the loader's code was running or waiting, on any thread."""
        return self._at_work / self._probes if self._probes >= _LEAST_PROBES else None

    @property
    def work_s(self) -> float | None:
        """The time inside the training loader's code, summed over threads."""
        return self._work_s if self._probes >= _LEAST_PROBES else None

    @property
    def cores(self) -> float | None:
        """How many cores the loader's threads asked for, on average."""
        seen = self._probes - self._blind_probes
        known = seen >= max(_LEAST_PROBES, 0.9 * self._probes)
        return self._runnable / seen if known else None

    @property
    def blocked(self) -> float | None:
        """How many threads of a loader that holds the GIL slept or waited for I/O, on average."""
        return statistics.fmean(self._blocked) if len(self._blocked) >= _LEAST_PROBES else None

    @property
    def longest_stall_s(self) -> float:
        """The most that the loader is taken to add to one batch's compute."""
        return self._stalls.compute.most_s if self._stalls else 0.0

    def wants_probes(self, starved: bool = False) -> bool:
        """Whether the GIL has been seen held, and the shares are still too rough to judge by."""
        seen = self._hits > 0 or (starved and self._taken > 0)
        return seen and self._probes < _ENOUGH_PROBES

    def probe(self, validating: bool = False, kept_waiting: bool = False) -> None:
        """Look at the loader once. `kept_waiting` is whether this thread waited for the GIL."""
        before, self._probed = self._probed, self._clock()
        if self._usual_interval_s is not None:
            self.worker_cpu.probe(set(), 0.0)
            if self._clock() - (self._trial_began or 0.0) > _TRIAL_LIMIT_S:
                self.restore()
        elif self.loader_code and (self._recent or self._probes):
            inside = threads_inside(self.loader_code)
            workers = [] if validating else [t for t in inside if t != self._training_thread]
            self.worker_cpu.probe(native_ids(workers), self._probed - before)
            if self.wants_probes() and (count := blocked(inside)) is not None:
                self._blocked.append(count)
            # Before any file is read that would yield the GIL.
            hit, is_rival = self._read_call(inside, kept_waiting) if inside else (False, False)
            running = runnable(inside) if inside and not hit else int(hit)
            self._blind_probes += running is None
            self._runnable += running or 0
            self._probes += 1
            self._beside_work += self._was_at_work
            self._taken += self._was_at_work and kept_waiting
            self._was_at_work = bool(inside) and not validating
            self._at_work += bool(inside)
            if not inside:
                self._idle_at.append(self._probed)
            if not validating:  # that data may well be made by the same code
                self._work_s += len(inside) * min(self._probed - before, _LONGEST_PROBE_GAP_S)
            self._hits += hit
            self._rival.append(is_rival)
            ready = sum(self._rival) >= _LEAST_HITS and len(self._recent) >= _LEAST_HITS
            if ready and self._trial_began is None:
                self._trial_began, self._usual_interval_s = self._clock(), sys.getswitchinterval()
                sys.setswitchinterval(_TRIAL_INTERVAL_S)

    def leave_out(self, start: float, end: float) -> None:
        """Forget the probes of a break in training that found the loader with nothing to do."""
        while self._idle_at and self._idle_at[0] < end:
            self._probes -= self._idle_at.popleft() > start

    def _read_call(self, inside: list[int], kept_waiting: bool) -> tuple[bool, bool]:
        """Whether a call that is under way holds the GIL, and whether it surely stalls training."""
        wait_s = gil_wait_s()
        still_inside = [] if _was_forced(wait_s) else threads_inside(self.loader_code)
        goes_on = any(thread in still_inside for thread in inside)
        hit = not goes_on and wait_s > PROMPT_S  # it held on until forced, or to its end
        # A probe that was kept waiting arrives just as the call lets go, however seldom that is.
        self._tails += kept_waiting and not hit
        self._free += goes_on and not kept_waiting
        if not hit or self._training_thread in inside:
            return hit, False
        # Busy cores make a thread late too, but not in most probes, and seldom twice in a row.
        return True, self._outnumber_free(self._hits) or (_was_forced(wait_s) and is_contended())

    def _outnumber_free(self, held: int) -> bool:
        return held >= _LEAST_HITS and held > 2 * self._free

    def restore(self) -> None:
        usual_s, self._usual_interval_s = self._usual_interval_s, None
        if usual_s is not None and sys.getswitchinterval() <= _TRIAL_INTERVAL_S:
            sys.setswitchinterval(usual_s)

    def corrected(self, step: Step, split: Split) -> Split:
        """Move a step's stalls into its input wait."""
        return self._stalls.moved(step, split) if self._stalls and any(self._rival) else split

    def learn(self, step: Step, split: Split) -> list[tuple[Step, Split, Split]]:
        """Note a step after warm-up. On a new estimate, return recent steps' old and new splits."""
        if not self.loader_code or split.wait is None:
            return []
        if self._stalls is not None:
            self._recent.append((step, split))
            run = list(itertools.islice(reversed(self._recent), RUN))
            stalls = self._stalls.after_rest(run, self._trial) if len(run) == RUN else self._stalls
            return [] if stalls is self._stalls else self._correct_with(stalls)
        if self._trial_began is None or step.start < self._trial_began:
            self._recent.append((step, split))
            return []
        if step.end <= self._trial_began + _TRIAL_LIMIT_S:
            self._trial.append((step, split))
            if len(self._trial) < RUN:
                return []
        self.restore()
        # Steps too long for the trial lose little to stalls.
        stalls = sized(list(self._recent), self._trial) if self._trial else Stalls()
        self._recent += self._trial
        return self._correct_with(stalls)

    def _correct_with(self, stalls: Stalls) -> list[tuple[Step, Split, Split]]:
        self._stalls = stalls
        changes = [(step, old, self.corrected(step, old)) for step, old in self._recent]
        self._recent.clear()
        self._recent += [(step, new) for step, _, new in changes]
        return changes
