"""Lets a run of quick, ordinary calls of the train function be one step.

Each call then costs a few additions, and everything else is done once for the run. A call that
stands out, by its length or by its batch's shapes, ends the run and is a step of its own.
"""

from keras_gpuwatch.measure.step import QUICK_S, Shapes

_LONGEST_RUN_S = 0.05
_LEAST_RUNS = 8  # a run is at most this part of the calls so far, so that a short fit has many
_STANDS_OUT = 3  # times the call before the run


class QuickCalls:
    """The sums of the run so far. Only the training thread uses it."""

    def __init__(self) -> None:
        self.room = 0  # how many more calls may join
        self.end = 0.0  # of the latest call
        self._all_calls = 0
        self._limit_s = 0.0
        self._seen: tuple[Shapes, ...] | None = None
        self.clear()

    def clear(self) -> None:
        self.room = self.calls = 0
        self.fetch_s = self.busy_s = self.sync_s = self.hooks_s = 0.0

    def join(
        self,
        end: float,
        seen: tuple[Shapes, ...],
        fetch_s: float,
        busy_s: float,
        sync_s: float,
        hooks_s: float,
    ) -> bool:
        """Add a call to the run, unless it stands out. `seen` are the shapes of its batches."""
        if end - self.end >= self._limit_s or seen != self._seen:
            return False
        self.end = end
        self.room -= 1
        self.calls += 1
        self._all_calls += 1
        self.fetch_s += fetch_s
        self.busy_s += busy_s
        self.sync_s += sync_s
        self.hooks_s += hooks_s
        return True

    def follow(self, start: float, end: float, seen: tuple[Shapes, ...], most: float) -> None:
        """Note a call that was a step of its own, and let up to `most` like it form a run."""
        self._all_calls += 1
        total_s = max(end - start, 1e-9)
        is_usual = seen == self._seen
        self.end = end
        self._seen = seen
        self._limit_s = min(_STANDS_OUT * total_s, QUICK_S)
        if is_usual and total_s < QUICK_S:
            self.room = int(min(most, _LONGEST_RUN_S / total_s, self._all_calls // _LEAST_RUNS))
