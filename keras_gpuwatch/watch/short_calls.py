"""Many short calls on one model from one line get one summary and one report.

The first few are watched in full, since it is not yet known that they are many. Under the flag,
their reports then give way to a shared one, and further calls are only counted.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

from keras_gpuwatch.backends.keras.call import model_of
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.diagnosis.thresholds import MANY_CALLS
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.per_model import PerModel
from keras_gpuwatch.record.report import CallKind, Report
from keras_gpuwatch.record.timing import Calls
from keras_gpuwatch.store.folder import ReportFile
from keras_gpuwatch.system.background import in_forked_child
from keras_gpuwatch.watch.call_ledger import CallLedger
from keras_gpuwatch.watch.call_sites import CallSite, place_of

SHORT_S = 1.0  # a call, without its compilation
_TIMED_EVERY = 16  # of the calls of `evaluate` or `predict` that are only counted


class ShortCalls:
    """The sums of the short calls on one model from one line."""

    def __init__(self, kind: CallKind, frame: FrameType) -> None:
        self.site: CallSite | None = None  # once they are folded
        self._kind = kind
        self._place = place_of(frame)
        self._code = frame.f_code  # so that its id, which is in the key, is not used again
        self._fence: list[Fence | None] = []
        self._on_call: Callable[[], None] = lambda: None
        self._restart()

    def _restart(self) -> None:
        self._ledger = CallLedger()
        self._most_steps = 0  # of any one call
        self._timed_s = self._timed_steps_s = 0.0
        self.files: list[ReportFile] = []  # of the calls that were watched in full

    @property
    def is_folded(self) -> bool:
        """Whether further calls are only counted."""
        return self.site is not None

    def fold(self, site: CallSite, on_call: Callable[[], None]) -> None:
        """Only count further calls, and tell `on_call` of each."""
        self.site = site
        self._on_call = on_call

    def figures(self) -> tuple[Calls, ...]:
        """Return the record of these calls, or nothing while they are few."""
        ledger = self._ledger
        if ledger.count < MANY_CALLS:
            return ()
        share_in_steps = self._timed_steps_s / self._timed_s if self._timed_s else 0.0
        steps_s = share_in_steps * ledger.total_s
        return (
            Calls(self._kind, self._place, ledger.count, ledger.steps, ledger.total_s, steps_s),
        )

    def times_next(self) -> bool:
        """Whether to time the next call's steps. A fit's always are, since it may stop early."""
        return self._kind == "fit" or self._ledger.count % _TIMED_EVERY == 0

    def is_like(self, planned_steps: int | None) -> bool:
        """Whether a call of that many steps is about as short as these."""
        return planned_steps is not None and planned_steps <= 2 * self._most_steps

    def fence(self, callback_list: Any) -> Fence | None:
        """Return the way to wait for the model's device, which is looked for only once."""
        if not self._fence:
            self._fence.append(adapter_for(model_of(callback_list), float).fence())
        return self._fence[0]

    def add(self, steps: int, total_s: float, steps_s: float | None) -> None:
        """Add a call. `steps_s` is its time inside steps, if that was measured."""
        self._ledger.add(count=1)
        self._most_steps = max(self._most_steps, steps)
        if self._ledger.count > 1:  # the first one compiled
            self._ledger.add(steps=steps, total_s=total_s)
            if steps_s is not None:
                self._timed_s += total_s
                self._timed_steps_s += steps_s
        self._on_call()

    def add_watched(self, report: Report, steps_s: float) -> bool:
        """Add a call that was watched in full, if it was short. Return whether it was."""
        time = report.time_s
        total_s = time.total - (time.watcher or 0.0)
        if total_s - (time.compile or 0.0) > SHORT_S:
            if not self.is_folded:
                self._restart()
            return False
        self.add(report.steps, total_s, min(steps_s, total_s))
        return True


_by_model: PerModel[dict[tuple[CallKind, int, int], ShortCalls]] = PerModel()
forget_all = _by_model.clear
in_forked_child(forget_all)


def short_calls_of(model: Any, kind: CallKind, frame: FrameType) -> ShortCalls:
    """Return the short calls on `model` from the line at which the user's `frame` stands."""
    by_line = _by_model.get(model) or _by_model.set(model, {})
    key = kind, id(frame.f_code), frame.f_lasti
    return by_line.get(key) or by_line.setdefault(key, ShortCalls(kind, frame))
