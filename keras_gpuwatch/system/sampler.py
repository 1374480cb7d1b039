"""A thread that samples at an interval, and the running statistics of what it read."""

import time
from collections.abc import Callable

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.devices import Stat
from keras_gpuwatch.system.background import Background

# A short fit needs samples too. NVML averages over a sixth of a second at the least.
_EARLY_INTERVAL_S, _EARLY_SAMPLES = 0.2, 15


class Tally:
    """Statistics by metric. One thread adds; any may read."""

    def __init__(self) -> None:
        self._early: dict[str, Stat] = {}
        self._steady: dict[str, Stat] = {}

    def add(self, values: dict[str, float], steady: bool) -> None:
        stats = self._steady if steady else self._early
        for name, value in values.items():
            old = stats.get(name, Stat(0.0, value, value, 0))
            count = old.samples + 1
            stats[name] = Stat(
                old.mean + (value - old.mean) / count, max(old.max, value), value, count
            )

    def stats(self) -> dict[str, Stat]:
        """Return each metric's statistics.

        Samples from first compilation count only for a metric that has no later one.
        """
        return self._early.copy() | self._steady.copy()


class Sampler:
    """Calls `sample(steady)` at once, at each interval, after `settle` and after `stop`.

    The `early_samples` after `settle` come sooner. `steady` is true once the time since the
    previous sample lies wholly after `settle`. A failure of `sample` is one warning about `part`,
    and ends the thread.
    """

    def __init__(
        self,
        part: str,
        sample: Callable[[bool], None],
        interval_s: float | None,
        console: Console,
        close: Callable[[], None] = lambda: None,
        early_samples: int = _EARLY_SAMPLES,
    ) -> None:
        self._early_samples = early_samples
        self._settled = False
        self._stopping = False
        self._busy_since: float | None = None
        self.thread = Background(
            lambda: self._run(part, sample, interval_s, console, close), f"gpuwatch {part}"
        )

    def settle(self) -> None:
        self._settled = True
        self.thread.wake()

    def stop(self) -> None:
        self._stopping = True
        self.thread.wake()

    def busy_s(self) -> float:
        """How long the sample in progress has taken."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def join(self, deadline: float) -> bool:
        """Wait for the thread until `deadline`, and return whether it is done."""
        return self.thread.join(max(deadline - time.monotonic(), 0.0))

    def _run(
        self,
        part: str,
        sample: Callable[[bool], None],
        interval_s: float | None,
        console: Console,
        close: Callable[[], None],
    ) -> None:
        steady = False
        early_left = self._early_samples
        with console.guard(part):
            while True:
                while self.thread.serve(0):  # this sample answers every wake so far
                    pass
                stopping, settled = self._stopping, self._settled
                self._busy_since = time.monotonic()
                sample(steady)
                self._busy_since = None
                if stopping:
                    break
                steady = settled
                if settled and early_left > 0 and interval_s is not None:
                    early_left -= 1
                    self.thread.serve(min(interval_s, _EARLY_INTERVAL_S))
                else:
                    self.thread.serve(interval_s)
        self._busy_since = None
        with console.guard(part):
            close()
