"""Decides which steps are timed, and when to stop."""

import time
from collections.abc import Callable

from keras_gpuwatch.trials.job import Failed, Setup

_WARM_UP_STEPS, _LEAST_STEPS = 3, 4
_DIAGNOSIS_STEPS, _DIAGNOSIS_S = 24, 3.0


class Window:
    """Told of each step's beginning and each epoch's end. Either returns True once it is done.

    Args:
        whole_epochs: Whether to time epochs with their starts, or else steps past a warm-up.
        settle: Waits until the device has finished.
    """

    def __init__(
        self, setup: Setup, seconds: float, whole_epochs: bool, settle: Callable[[], object]
    ) -> None:
        self._seconds, self._whole_epochs, self._settle = seconds, whole_epochs, settle
        self._factor, self._skipped = setup.batch_factor, _WARM_UP_STEPS + setup.queued
        self._least = max(_LEAST_STEPS, setup.queued)  # workers deliver in bursts
        self.calls = self.steps = self.epochs = 0
        self._first_step: int | None = None
        self._began = time.perf_counter()
        self._result: tuple[float, int] | None = None  # seconds, and steps or epochs

    def begin(self) -> None:
        self._began = time.perf_counter()

    def step_begins(self, batches: int) -> bool:
        steps, self.steps, self.calls = self.steps, self.steps + batches, self.calls + 1
        if self._whole_epochs or self._result:
            return self._result is not None
        if self._first_step is None:
            if steps >= self._skipped and self.calls > 2:
                self._settle()
                self._first_step, self._began = steps, time.perf_counter()
        elif steps - self._first_step >= self._least and self._age_s() >= self._seconds:
            self._settle()
            self._result = self._age_s(), steps - self._first_step
        return self._result is not None

    def epoch_ended(self, steps: int | None = None) -> bool:
        """`steps` corrects the count so far, where an epoch's last call trained fewer."""
        self.epochs += 1
        self.steps = self.steps if steps is None else steps
        if self._whole_epochs and self._age_s() >= self._seconds:
            self._settle()
            self._result = self._age_s(), self.epochs
        return self._result is not None

    def step_s(self, epoch_steps: int | None, is_counted: bool = True) -> float:
        """`is_counted` says that the steps are those trained, and not just those asked for."""
        if self._result is None:
            raise Failed("training stopped too soon to be timed, as when the data runs out")
        seconds, count = self._result
        if epoch_steps is None:
            return seconds / count / self._factor
        if is_counted and abs(self.steps / self.epochs - epoch_steps / self._factor) > 1:
            raise Failed(f"an epoch had {self.steps / self.epochs:.0f} steps, not {epoch_steps}")
        return seconds / count / epoch_steps

    def _age_s(self) -> float:
        return time.perf_counter() - self._began


class Diagnosis(Window):
    """For the watched baseline: enough steps and seconds after compilation, within a limit."""

    def __init__(self, setup: Setup, most_s: float) -> None:
        super().__init__(setup, min(_DIAGNOSIS_S, most_s), False, lambda: None)
        self._most_s = most_s

    def step_begins(self, batches: int) -> bool:
        self._least = _LEAST_STEPS if self._age_s() > self._most_s else _DIAGNOSIS_STEPS
        return super().step_begins(batches)
