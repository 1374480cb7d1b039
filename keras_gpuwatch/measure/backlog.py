"""The training steps that an asynchronous device still has queued when validation begins."""

import collections
import statistics
from typing import NamedTuple


class _Trained(NamedTuple):
    end: float
    compute_s: float
    batches: int


class Backlog:
    """Adds up the time for which queued training steps ran on into a validation.

    Their time is not validation's, except what they lose to its compiling on the same cores.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._steps: collections.deque[_Trained] = collections.deque(maxlen=128)
        self._usual_s: float | None = None

    def add(self, end: float, compute_s: float, batches: int) -> None:
        """Note a steady training step."""
        self._steps.append(_Trained(end, compute_s, batches))

    def begin_validation(self, began: float, trained: float) -> None:
        """Note the backlog of a validation. `trained` is when the device finished training."""
        self.seconds += max(trained - began, 0.0)
        alone = [step.compute_s / step.batches for step in self._take(began)]
        self._usual_s = statistics.median(alone) if alone else None

    def lost_s(self, until: float, compiled: bool) -> float:
        """What the steps that ended during a validation call lost to it, if that compiled."""
        steps, usual_s = self._take(until), self._usual_s
        if not compiled or usual_s is None:
            return 0.0
        lost_s = max(sum(step.compute_s - usual_s * step.batches for step in steps), 0.0)
        self.seconds -= lost_s
        return lost_s

    def _take(self, until: float) -> list[_Trained]:
        taken = []
        while self._steps and self._steps[0].end <= until:
            taken.append(self._steps.popleft())
        return taken
