"""Times one setup of a job against another, as whole epochs of the user's fit."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.tune.live.clock import Limits
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Failed, Job
from keras_gpuwatch.tune.progress import JobSeconds

_WHOLE_EPOCH_S = 2.5  # the most, for a part of an epoch to be timed whole
_WINDOW_S = (0.2, 1.0)
_OF_ONE_PART = (kinds.Workers, kinds.ParallelMap, kinds.Move, kinds.Cache, kinds.Prefetch)


def whole_epoch_s(seconds: float) -> float:
    return min(_WHOLE_EPOCH_S, seconds / 40)


class Timing:
    """Only the part of an epoch that the changes touch is run. The baseline gives the rest.

    Args:
        changes: All that either side has.
        seconds: Of all trials, and `share_s` of this one.
    """

    def __init__(
        self,
        job: Job,
        report: Report,
        whole: JobSeconds,
        changes: Sequence[Change],
        seconds: float,
        share_s: float,
        deadline: float,
    ) -> None:
        self._job, self._part = job, _only_part(report, changes)
        callbacks_s = (report.time_s.callbacks or 0.0) / max(report.time_detail.epochs, 1)
        rests = {"training": whole.validation_s + callbacks_s, "validation": whole.training_s}
        self._rest_s = rests[self._part] if self._part else 0.0
        most_s = whole_epoch_s(seconds)
        self._is_long: dict[Data, bool] = {
            "training": whole.training_s > most_s and self._part != "validation",
            "validation": whole.validation_s > most_s and self._part != "training",
        }
        window_s = min(max(share_s / 40, _WINDOW_S[0]), _WINDOW_S[1])
        cut_s, held_s = (window_s if one else 4 * most_s for one in self._is_long.values())
        # A stall of the autotuner's falls between two epochs.
        least = 4 if any(isinstance(one, kinds.NoAutotune) for one in changes) else 1
        is_long = any(self._is_long.values())
        self._limits = Limits(
            0.0 if is_long else window_s, cut_s, held_s, deadline, least, expects_cut=is_long
        )

    def prepare(self, changes: Sequence[Change]) -> tuple[FitSetup, float]:
        """Return the setup, compiled and with its caches full, and what its first steps took."""
        job, setup = self._job, self._job.setup(changes)
        if self._part == "training" and not job.runner.is_loop:
            setup = replace(setup, callbacks=()).with_data("validation", None)
        elif self._part == "validation":
            setup = replace(job.with_ready_batches(setup, steps=2), callbacks=())
        setup = job.with_full_caches(setup, self._is_long)
        if setup.variant == job.users.variant and not changes and not job.has_cache:
            return setup, 0.0
        epochs = job.runner.time(setup, replace(self._limits, seconds=0.0, least_epochs=1)).epochs
        return setup, sum(one.training.first_s + one.validation.first_s for one in epochs[:1])

    def epoch_s(self, setup: FitSetup) -> float:
        job, timed = self._job, self._job.runner.time(setup, self._limits)
        expected = job.steps(setup, "training") or 3
        if not timed.epochs or timed.epochs[0].training.steps < 2 < expected:
            raise Failed("training stopped too soon to be timed, as when the data runs out")
        if not timed.is_finite:
            raise Failed("the loss is not finite")
        # The first has no epoch before it, whose iterator may be slow to free.
        parts = [job.parts_s(setup, one) for one in timed.epochs[len(timed.epochs) > 2 :]]
        seconds = (one[1] if self._part == "validation" else sum(one) for one in parts)
        return statistics.fmean(seconds) + self._rest_s


def _only_part(report: Report, changes: Sequence[Change]) -> Data | None:
    """A callback that works between steps gives a loader time, so with one, all must run."""
    in_steps_s = sum(one.in_hooks_s("on_train_batch") for one in report.time_detail.callbacks)
    if in_steps_s > 0.02 * report.time_s.total or report.environment.settings.sync_forced_by:
        return None
    parts = {
        one.data
        if isinstance(one, _OF_ONE_PART)
        else "training"
        if one == kinds.ReadyBatches()
        else None
        for one in changes
    }
    return parts.pop() if len(parts) == 1 else None
