"""A fit with changes made to its live objects, timed as whole epochs of the user's fit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.tune.live.clock import Limits
from keras_gpuwatch.tune.live.fit_setup import is_arrays
from keras_gpuwatch.tune.live.job import Failed, Job
from keras_gpuwatch.tune.live.warm import with_full_caches
from keras_gpuwatch.tune.measurement import Call, CallTime, Measurement

_WHOLE_EPOCH_S = 1.0  # the most, for a part of an epoch to be timed whole
_WINDOW_S = (0.2, 0.5)  # the least and the most, for a part that is cut
_IN_STEPS_SHARE = 0.02


@dataclass(frozen=True)
class Window:
    """How both sides of one comparison are run.

    Attributes:
        part: The only part of an epoch that the changes touch. With None, all of it is run.
        rest_s: What the rest of an epoch takes, by the baseline.
        long_parts: Those that are too long to run whole.
    """

    part: Data | None
    rest_s: float
    long_parts: frozenset[Data]
    limits: Limits

    @classmethod
    def of(
        cls,
        report: Report,
        parts_s: dict[Data, float],
        changes: Sequence[Change],
        seconds: float,
        deadline: float,
    ) -> "Window":
        """Choose one for all the changes that either side has.

        Args:
            parts_s: What the training and the validation of a full epoch take.
            seconds: For all of this fit's trials.
        """
        part = _only_part(report, changes)
        rest_s = 0.0
        if part == "training":
            callbacks_s = (report.time_s.callbacks or 0.0) / max(report.time_detail.epochs, 1)
            rest_s = parts_s["validation"] + callbacks_s
        elif part == "validation":
            rest_s = parts_s["training"]
        whole_s = min(_WHOLE_EPOCH_S, seconds / 30)
        long_parts = frozenset(
            which for which in parts_s if parts_s[which] > whole_s and part in (None, which)
        )
        window_s = min(max(seconds / 100, _WINDOW_S[0]), _WINDOW_S[1])
        # A stall of the autotuner's falls between two epochs.
        stalls = any(isinstance(change, kinds.NoAutotune) for change in changes)
        limits = Limits(
            seconds=0.0 if long_parts else window_s,
            cut_s=window_s if "training" in long_parts else 4 * whole_s,
            validation_cut_s=window_s if "validation" in long_parts else 4 * whole_s,
            deadline=deadline,
            least_epochs=4 if stalls else 1,
            expects_cut=bool(long_parts),
        )
        return cls(part, rest_s, long_parts, limits)


class Live:
    """One version of a fit. Making it compiles it and fills its caches.

    Attributes:
        first_steps_s: What its first step of training and of validation took then.
    """

    def __init__(self, job: Job, changes: Sequence[Change], window: Window) -> None:
        setup = job.setup(changes)
        if window.part == "training" and not job.runner.is_loop:
            setup = replace(setup, callbacks=()).with_data("validation", None)
        elif window.part == "validation" and is_arrays(setup.data("training")):
            # Validation may be split off from these arrays, and go by their `batch_size`.
            setup = replace(setup.with_step_limit("training", 2), callbacks=())
        elif window.part == "validation":
            setup = replace(job.with_ready_batches(setup, steps=2), callbacks=())
        self._job, self._window = job, window
        self._setup = with_full_caches(job, setup, window.long_parts) or setup
        warming = replace(window.limits, seconds=0.0, least_epochs=1)
        first = job.runner.time(self._setup, warming).epochs[:1]
        self.first_steps_s = sum(
            epoch.training.first_s + epoch.validation.first_s for epoch in first
        )

    def measure(self) -> Measurement:
        """Time a later epoch once, or raise `Failed`."""
        job, setup = self._job, self._setup
        began = time.monotonic()
        timed = job.runner.time(setup, self._window.limits)
        expected_steps = job.steps(setup, "training") or 3
        if not timed.epochs or timed.epochs[0].training.steps < 2 < expected_steps:
            raise Failed("training stopped too soon to be timed, as when the data runs out")
        if not timed.is_finite:
            raise Failed("the loss is not finite")
        if len(timed.epochs) > 2:
            # The first has no epoch before it, whose iterator may be slow to free.
            epochs = timed.epochs[1:]
        else:
            epochs = job.as_later_epochs(timed.epochs)
        if self._window.part == "validation":
            epochs_s = [job.parts_s(setup, epoch)[1] for epoch in epochs]
        else:
            epochs_s = [job.full_s(setup, epoch) for epoch in epochs]
        epoch = CallTime(later_s=tuple(seconds + self._window.rest_s for seconds in epochs_s))
        return Measurement((Call(time=epoch),), took_s=time.monotonic() - began)


def _only_part(report: Report, changes: Sequence[Change]) -> Data | None:
    """Return the one part of an epoch that the changes touch, or None if all of it must run.

    A callback that works between steps gives a loader time, so with one, all must run.
    """
    callbacks = report.time_detail.callbacks
    in_steps_s = sum(callback.in_hooks_s("on_train_batch") for callback in callbacks)
    if in_steps_s > _IN_STEPS_SHARE * report.time_s.total:
        return None
    if report.environment.settings.sync_forced_by:
        return None
    touched = {change.touches for change in changes}
    if touched == {"training"}:
        return "training"
    if touched == {"validation"}:
        return "validation"
    return None
