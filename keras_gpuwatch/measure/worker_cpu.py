"""How many cores a loader's worker threads keep busy."""

from collections.abc import Callable, Iterable

from keras_gpuwatch.system.threads import cpu_seconds

_LEAST_S = 0.2


class WorkerCpu:
    """Reads their clocks: counting the running ones at a few dozen probes is far too rough for a
    loader that mostly sleeps."""

    def __init__(self, read: Callable[[Iterable[int]], dict[int, float]] = cpu_seconds) -> None:
        self._read = read
        self._cpu_s = self._wall_s = 0.0
        self._clocks: dict[int, float] = {}  # of the living threads that were ever seen at work
        self._were_at_work = False

    @property
    def cores(self) -> float | None:
        return self._cpu_s / self._wall_s if self._wall_s >= _LEAST_S else None

    def probe(self, at_work: set[int], elapsed_s: float) -> None:
        """The time since the last probe counts if some worker was at work at both."""
        before, self._clocks = self._clocks, self._read(at_work | self._clocks.keys())
        if at_work and self._were_at_work and (both := before.keys() & self._clocks.keys()):
            self._cpu_s += sum(self._clocks[thread] - before[thread] for thread in both)
            self._wall_s += elapsed_s
        self._were_at_work = bool(at_work)
