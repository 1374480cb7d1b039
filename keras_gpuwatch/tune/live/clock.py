"""Times epochs, and cuts one that is too long once its pace is known."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

_LEAST_CALLS = 3  # timed in an epoch that is cut, after its first


class OutOfTime(Exception):
    """The deadline came before there was anything to report."""


@dataclass(frozen=True)
class Limits:
    """How long to go on. Seconds count from the end of the first step, which compiles."""

    seconds: float  # stop at the first end of an epoch after this
    cut_s: float  # cut an epoch's training that has lasted this long
    validation_cut_s: float
    deadline: float = math.inf  # on `time.monotonic`'s clock
    least_epochs: int = 1
    most_epochs: int = 100_000
    least_steps: int = 0  # in all, if that takes no longer than `cut_s`
    enough_s: float = math.inf  # after which two epochs do, in place of `least_epochs`
    expects_cut: bool = True


@dataclass
class EpochPart:
    """An epoch's training steps, or its validation."""

    seconds: float = 0.0
    steps: int = 0
    first_s: float = 0.0  # until the second step began
    step_s: float | None = None  # the steady pace, if it was cut
    each: int = 1  # steps in one call of the backend

    @property
    def pace_s(self) -> float:
        """The time of a step after the first."""
        return self.step_s or (self.seconds - self.first_s) / max(self.steps - self.each, 1)

    @property
    def starting_s(self) -> float:
        """How much longer the first step took than the others, as by compiling."""
        return max(self.first_s - self.each * self.pace_s, 0.0)

    def rest_s(self, planned_steps: int) -> float:
        """Return what it lacks of that many steps. With none planned, it is taken as it is."""
        if self.step_s is None or not planned_steps:
            return 0.0
        return self.step_s * (planned_steps - self.steps)


@dataclass
class Epoch:
    seconds: float = 0.0  # since the end of the one before, with callbacks and validation
    training: EpochPart = field(default_factory=EpochPart)
    validation: EpochPart = field(default_factory=EpochPart)


class Meter:
    """Times one part of an epoch.

    Args:
        queued: Batches that may be ready at once. They are not timed, and fewer are no pace.
        settle: Waits until the device has finished.
    """

    def __init__(
        self,
        limits: Limits,
        queued: int,
        settle: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.part = EpochPart()
        self._limits, self._queued, self._settle, self._clock = limits, queued, settle, clock
        self._began = clock()
        self._calls = 0
        self._mark: tuple[int, int, float] | None = None  # calls, steps and time

    def step_begins(self, batches: int) -> bool:
        """Return whether this call, of that many batches, is to be the last."""
        part, limits = self.part, self._limits
        done = part.steps
        part.steps += batches
        self._calls += 1
        if self._calls == 1:
            part.each = batches
            return False
        is_power_of_two = self._calls.bit_count() == 1
        if limits.expects_cut and is_power_of_two:
            self._settle()  # now and then, or the host could queue minutes of steps
        now = self._clock()
        part.first_s = part.first_s or now - self._began
        if self._mark is None:
            if done > self._queued and now - self._began - part.first_s >= limits.cut_s / 4:
                self._settle()
                self._mark = self._calls, done, self._clock()
            return now > limits.deadline
        calls, steps, marked = self._mark
        is_enough = self._calls - calls >= _LEAST_CALLS and done - steps >= self._queued
        # Workers deliver in bursts, so only whole rounds of them give their pace.
        is_enough &= batches > 1 or (done - steps) % max(self._queued, 1) == 0
        if is_enough and now - marked >= 0.75 * limits.cut_s:
            self._settle()
            part.step_s = (self._clock() - marked) / (done - steps)
        return part.step_s is not None or now > limits.deadline

    def end(self) -> EpochPart:
        self.part.seconds = self._clock() - self._began
        self.part.first_s = self.part.first_s or self.part.seconds
        return self.part


class EpochClock:
    """Told of each epoch's end, it says when to stop."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.epochs: list[Epoch] = []
        self._limits, self._clock = limits, clock
        self._last_end = clock()

    def restart(self) -> None:
        self._last_end = self._clock()

    def epoch_ended(
        self, training: EpochPart, validation: EpochPart, has_run_out: bool = False
    ) -> bool:
        """Note an epoch, and return whether it is to be the last."""
        now, limits = self._clock(), self._limits
        if now > limits.deadline and training.step_s is None:
            raise OutOfTime
        if has_run_out:
            return True
        self.epochs.append(Epoch(now - self._last_end, training, validation))
        self._last_end = now
        first = self.epochs[0]
        spent_s = sum(epoch.seconds for epoch in self.epochs)
        spent_s -= first.training.first_s + first.validation.first_s
        steps = sum(epoch.training.steps for epoch in self.epochs)
        has_steps = steps >= limits.least_steps or spent_s >= limits.cut_s
        least_epochs = limits.least_epochs if spent_s < limits.enough_s else 2
        is_enough = spent_s >= limits.seconds and len(self.epochs) >= least_epochs and has_steps
        return is_enough or training.step_s is not None or len(self.epochs) >= limits.most_epochs
