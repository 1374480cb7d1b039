"""Observes a fit for the judge: its settings, its callbacks, its samples, and its early losses."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.observation import Computation, Conduct, Observation, Stream
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.judge.judge import judge
from keras_gpuwatch.tune.judge.settings import differing_settings
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.job import Job, clause_of
from keras_gpuwatch.tune.observe import streams
from keras_gpuwatch.tune.observe.fit_settings import settings_of, with_schedule
from keras_gpuwatch.tune.observe.last_read import LastRead
from keras_gpuwatch.tune.observe.reach import has_own_code
from keras_gpuwatch.tune.observe.rehearsal import rehearse
from keras_gpuwatch.tune.observe.replay import batches_for
from keras_gpuwatch.tune.observe.runs import Runs
from keras_gpuwatch.tune.observe.starting_point import weights_of

_SLOW_STEP_S = 0.25


@dataclass
class Reference:
    """What the original hands to the version that is compared with it, so that both start alike."""

    is_slow: bool = False  # whether its steps are, so that runs have fewer
    on_gpu: bool = False
    pace: streams.Pace | None = None  # of a loader that is known to be slow
    extents: streams.Extents = field(default_factory=dict)
    seen: dict[Data, streams.Seen] = field(default_factory=dict)
    weights: dict[str, list[Any]] | None = None
    computation: Computation | None = None


class Observer:
    """Observes one version of a fit, or judges changes to it.

    Args:
        reference: It is filled in by looking at the original, here or in another process.
        seconds: For one pass over the original's data.
    """

    def __init__(self, job: Job, reference: Reference, seconds: float) -> None:
        self._job, self.reference, self._seconds = job, reference, seconds
        self._conducts: dict[int, Conduct] = {}  # by the id of a callback

    @staticmethod
    def reference_for(step_s: float, on_gpu: bool) -> Reference:
        return Reference(step_s > _SLOW_STEP_S, on_gpu)

    def judge(self, changes: Sequence[Change], deadline: float) -> Sameness:
        """Compare the fit with those changes against the fit as it is, on what they can touch."""
        try:
            before, after = self._settings(), self._settings(changes)
            if any(differing_settings(before, after)):
                return judge(before, after)
            self._see_original(deadline)
            seen = self.reference.seen
            if any(isinstance(change, (kinds.DataChange, kinds.BatchSize)) for change in changes):
                seen = streams.observe(self._job, changes, self.reference.extents, deadline)
                before, after = self._with_streams(before, after, changes, seen, deadline)
            if any(change.touches_model for change in changes) and self._job.weights and seen:
                before = replace(before, computation=self._original_computation(deadline))
                after = replace(after, computation=self._computation(changes, seen, deadline))
            if not seen:
                after = replace(after, obstacle="the fit has no batches to compare")
            return judge(before, after)
        except OutOfTime:
            raise
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            return Sameness("unknown", f"They could not be compared: {clause_of(error)}.")

    def whole(
        self, is_original: bool, first_epoch: int, deadline: float, last: LastRead | None = None
    ) -> Observation:
        """Observe all of one version of a script's fit.

        Args:
            last: What this run of the script has read for an earlier fit.
        """
        job = self._job
        assert job.weights is not None
        streams.stop_reading_ahead()
        found = Observation()
        try:
            found = with_schedule(self._settings(first_epoch=first_epoch), job.model)
            found = replace(found, weights=weights_of(job.model, job.weights))
            seen = self._read(is_original, deadline, last or LastRead())
            if not (seen and self.reference.seen):
                return replace(found, obstacle="the batches could not be compared")
            for which, part in seen.items():
                stream = part.stream
                if is_original or not self._is_made_alike(which, stream):
                    stream = self._with_replay(stream, which, (), deadline)
                found = found.with_stream(which, stream)
            if is_original:
                return replace(found, computation=self._original_computation(deadline))
            if self.reference.weights and job.weights.adopt(self.reference.weights):
                return replace(found, computation=self._computation((), seen, deadline))
            return replace(found, obstacle="the two models cannot be given the same weights")
        except OutOfTime:
            return replace(found, obstacle="the time ran out. Allow more seconds")
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            return replace(found, obstacle=f"the fit could not be observed: {clause_of(error)}")

    def _read(self, is_original: bool, deadline: float, last: LastRead) -> dict[Data, streams.Seen]:
        """Read this version's data, unless an earlier fit had the very same."""
        job, reference = self._job, self.reference
        if last.stands_for(job) and (is_original or last.extents == reference.extents):
            seen, extents = last.seen, last.extents
        elif is_original:
            seen, extents = streams.observe_original(job, self._seconds, deadline, reference.pace)
        else:
            seen, extents = streams.observe(job, (), reference.extents, deadline), reference.extents
        if is_original:
            reference.seen, reference.extents = seen, extents
        training = seen.get("training")
        if training and (is_original or not self._is_made_alike("training", training.stream)):
            remade = streams.with_remade_batch(job, training.stream, deadline)
            seen["training"] = replace(training, stream=remade)
        last.note(job, seen, extents)
        return seen

    def _is_made_alike(self, which: Data, stream: Stream) -> bool:
        """Whether the edit leaves that data's loader alone, so that its draws need no check."""
        original = self.reference.seen.get(which)
        return original is not None and original.stream.is_made_like(stream)

    def _settings(self, changes: Sequence[Change] = (), first_epoch: int = 0) -> Observation:
        """Describe the fit with those changes, and rehearse each of the user's callbacks once."""
        job = self._job
        if not isinstance(job.runner, FitRunner) or job.weights is None:
            return Observation()
        dropped = {change.name for change in changes if isinstance(change, kinds.WithoutCallback)}
        callbacks = [found for found in job.all_callbacks if type(found).__name__ not in dropped]
        for callback in job.all_callbacks:
            if has_own_code(callback) and id(callback) not in self._conducts:
                self._conducts[id(callback)] = rehearse(job, callback, first_epoch)
        job.objects.restore()
        job.weights.restore()
        with job.runner.variants.use(job.variant(changes)):
            found = settings_of(job, callbacks)
        described = (
            replace(description, conduct=self._conducts.get(id(callback)))
            for description, callback in zip(found.callbacks, callbacks, strict=True)
        )
        return replace(found, callbacks=tuple(described))

    def _see_original(self, deadline: float) -> None:
        reference = self.reference
        if not reference.seen:
            reference.seen, reference.extents = streams.observe_original(
                self._job, self._seconds, deadline, reference.pace
            )

    def _with_streams(
        self,
        before: Observation,
        after: Observation,
        changes: Sequence[Change],
        seen: dict[Data, streams.Seen],
        deadline: float,
    ) -> tuple[Observation, Observation]:
        """Add both versions' data. Draws are replayed only where a change touches the samples."""
        for which in self.reference.seen.keys() & seen.keys():
            old, new = self.reference.seen[which].stream, seen[which].stream
            if old.code != new.code:
                old = self._with_replay(old, which, (), deadline)
                new = self._with_replay(new, which, changes, deadline)
            before = before.with_stream(which, old)
            after = after.with_stream(which, new)
        return before, after

    def _with_replay(
        self, stream: Stream, which: Data, changes: Sequence[Change], deadline: float
    ) -> Stream:
        if which not in self.reference.seen:
            return stream
        count = batches_for(self._seconds, self.reference.seen[which].batch_s)
        return streams.with_replay(self._job, changes, which, stream, count, deadline)

    def _original_computation(self, deadline: float) -> Computation:
        reference = self.reference
        if reference.computation is None:
            assert self._job.weights is not None
            reference.weights = self._job.weights.export()
            reference.computation = self._runs((), reference.seen, deadline).of_original()
        return reference.computation

    def _computation(
        self, changes: Sequence[Change], seen: dict[Data, streams.Seen], deadline: float
    ) -> Computation:
        assert self.reference.computation is not None
        return self._runs(changes, seen, deadline).against(self.reference.computation)

    def _runs(
        self, changes: Sequence[Change], seen: dict[Data, streams.Seen], deadline: float
    ) -> Runs:
        if time.monotonic() > deadline:
            raise OutOfTime
        reference = self.reference
        setup = self._job.setup(changes)
        return Runs(
            self._job, setup, reference.seen, seen, reference.is_slow, reference.on_gpu, deadline
        )
