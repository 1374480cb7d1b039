"""Decides when `profile_steps="auto"` has something to see."""

import collections
import statistics

from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.totals import Totals
from keras_gpuwatch.measure.wait import Split

_BOUND_SHARE, _BOUND_AFTER_S = 0.20, 0.1
_WAITING_SHARE, _WAITING_AFTER_S = 0.10, 3.0  # a milder wait has to last longer
_LEAST_WAIT_S = 0.0005  # per step; a capture shows nothing of a shorter one

# Of compute: for any model, and for one whose layers are of a kind that often wastes time.
_LOOK_INSIDE_AFTER_S, _LOOK_SOONER_AFTER_S = 10.0, 0.5
# A loop's small ops leave half a million events in a second.
_LONGEST_STEP_S, _LONGEST_STEP_WITH_LOOPS_S = 10.0, 2.0

_BLOCK_STEPS, _BLOCK_S = 5, 0.1
_SLOWER_BY, _SLOWER_FOR_S, _SLOWER_BLOCKS = 2.0, 1.0, 2


class Triggers:
    def __init__(self) -> None:
        self.input_competes = self.may_waste = self.may_loop = False
        self.has_seen_inside = self.asked_inside = False
        self._saw_input_bound = self._looked_again = False
        self._step_s = 0.0
        self._block = Totals()
        self._usual: collections.deque[float] = collections.deque(maxlen=64)
        self._slow: list[float] = []

    @property
    def why_not_inside(self) -> str:
        """Why no capture of the layers has been asked for so far."""
        if self._step_s > self._longest_step_s:
            return f"Its steps take over {self._longest_step_s:g} s, too long for a small capture."
        return f"An automatic capture is taken only after {self._look_after_s:g} s of compute."

    @property
    def _look_after_s(self) -> float:
        return _LOOK_SOONER_AFTER_S if self.may_waste or self.may_loop else _LOOK_INSIDE_AFTER_S

    @property
    def _longest_step_s(self) -> float:
        return _LONGEST_STEP_WITH_LOOPS_S if self.may_loop else _LONGEST_STEP_S

    def reason(self, step: Step, split: Split, steady: Totals) -> str | None:
        """Note a steady step, and return why a capture should be taken now, if it should."""
        self._block.add(step, split)
        if self._block.total_s < _BLOCK_S or self._block.steps < _BLOCK_STEPS:
            return None
        slowed = self._slowed(self._block)
        self._step_s = (split.compute or 0.0) / step.calls
        self._block = Totals()
        if not self._saw_input_bound and (self.input_competes or _is_input_bound(steady)):
            self._saw_input_bound = True
            return "input_bound"
        if slowed:
            return "slowdown"
        is_due = steady.compute_s >= self._look_after_s and self._step_s <= self._longest_step_s
        if is_due and not (self.asked_inside or self.has_seen_inside):
            return "layers"
        return None

    def look_again(self) -> None:
        """Allow one more capture of the input: a break between epochs can hide its slow stage."""
        if self._saw_input_bound and not self._looked_again:
            self._saw_input_bound = False
            self._looked_again = True

    def _slowed(self, block: Totals) -> bool:
        """Note a block of steps, and return whether the fit has now been slower for a while."""
        rate = block.samples_per_s or block.steps / block.total_s
        if len(self._usual) < 3 or rate * _SLOWER_BY > statistics.median(self._usual):
            self._usual.append(rate)
            self._slow.clear()
            return False
        self._slow.append(block.total_s)
        if len(self._slow) < _SLOWER_BLOCKS or sum(self._slow) < _SLOWER_FOR_S:
            return False
        self._usual.clear()
        return True


def _is_input_bound(steady: Totals) -> bool:
    if steady.wait_s < _LEAST_WAIT_S * steady.steps:
        return False
    share = steady.wait_share or 0.0
    is_bound = share >= _BOUND_SHARE and steady.total_s >= _BOUND_AFTER_S
    keeps_waiting = share >= _WAITING_SHARE and steady.total_s >= _WAITING_AFTER_S
    return is_bound or keeps_waiting
