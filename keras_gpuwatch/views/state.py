"""Whether a fit has finished, is running, hangs, raised or was killed."""

import contextlib
import os
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views import words

Phase = Literal["Finished", "Running", "Stalled", "Ended early", "Killed", "Incomplete"]

_FILE_SILENT_S = 60  # a running fit replaces its report every few seconds
_CLOCKS_AGREE_S = 900  # also longer than between two writes to an object store
_STALLED_S, _STALLED_STEPS = 20, 10  # without a step for longer than both
_LONGEST_COMPILE_S = 300  # before the first step, unless the time is known to be in callbacks


class State(NamedTuple):
    phase: Phase
    last_step: str | None = None  # its time, for a fit that has not finished
    waited_s: float = 0.0  # since then, as the report was made


def state_of(report: Report, paths: Sequence[str] = ()) -> State:
    """Return a call's state, by its report and by how long ago that was written.

    `paths` are the report's files. A copied file is new, so the report's clock counts too.
    """
    if report.complete:
        return State("Finished")
    started, updated = _seconds(report.started_at), _seconds(report.updated_at)
    last_step = words.moment(report.last_step_at) if report.last_step_at else None
    if report.ended_early:
        return State("Ended early", last_step)
    written = updated or (started and started + report.time_s.total)
    if written is None:
        return State("Incomplete", last_step)
    if time.time() - written > _CLOCKS_AGREE_S or _silent_s(paths) > _FILE_SILENT_S:
        # The oldest reports, which have no `updated_at`, did not note an exception either.
        return State("Killed" if updated else "Ended early", last_step)
    if (waited_s := _held_up_s(report, written)) is not None:
        return State("Stalled", last_step, waited_s)
    return State("Running", last_step)


def _held_up_s(report: Report, written: float) -> float | None:
    """Return how long a running fit has gone without a step, if that is too long."""
    if (last_step := _seconds(report.last_step_at)) is not None:
        waited_s = written - last_step
        steps_s = (report.step_ms.total or 0.0) / 1000
        if waited_s > max(_STALLED_S, _STALLED_STEPS * steps_s):
            return waited_s
        return None
    if report.steps:  # the oldest reports do not say when their last step was
        return None
    in_callbacks_s = report.time_s.callbacks or 0.0
    age_s = report.time_s.total
    if in_callbacks_s > _STALLED_S or age_s > _LONGEST_COMPILE_S:
        return age_s
    return None


def _seconds(moment: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(moment or "").timestamp()
    return None


def _silent_s(paths: Sequence[str]) -> float:
    """Return the seconds since any of these files was written, or 0 if that is not known."""
    with contextlib.suppress(OSError):  # as for a remote folder
        return min((time.time() - os.path.getmtime(path) for path in paths), default=0.0)
    return 0.0
