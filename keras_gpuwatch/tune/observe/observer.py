"""Observes a fit for the judge: its settings, its samples, and its early losses."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_gpuwatch.backends.randomness import seed_globally, watching_draws
from keras_gpuwatch.console import ignoring, pass_on_interruption
from keras_gpuwatch.diagnosis.sameness.evidence import in_same_order
from keras_gpuwatch.diagnosis.sameness.losses import runs_agree
from keras_gpuwatch.measure.step import shapes_of
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.observation import Computation, Observation, Run
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.judge.judge import differing_settings, judge
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.callbacks import callback_for, only_writes
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Job, clause_of
from keras_gpuwatch.tune.observe import streams
from keras_gpuwatch.tune.observe.fit_settings import doubts_of, learning_rate, settings_of
from keras_gpuwatch.tune.observe.sketch import sketch

_RUNS = 4  # with other random draws, where the step draws any
_SLOW_STEP_S = 0.25
_LEAVE_DATA = (kinds.Compile, kinds.Policy, kinds.WithoutCallback)
_TOUCH_MODEL = (*_LEAVE_DATA, kinds.StepsPerExecution, kinds.ValidationBatch)


@dataclass
class Reference:
    """What the original hands to the version that is compared with it, so that both start alike."""

    is_slow: bool = False  # whether its steps are, so that runs have fewer
    on_gpu: bool = False
    pace: tuple[float, int] | None = None  # of a loader known to be slow: a batch's time and size
    extents: streams.Extents = field(default_factory=dict)
    seen: dict[Data, streams.Seen] = field(default_factory=dict)
    weights: dict[str, list[Any]] | None = None
    computation: Computation | None = None


class Observer:
    """`reference` is filled in by `original`, or comes from the process that did so.

    Args:
        seconds: For one pass over the original's data.
    """

    def __init__(self, job: Job, reference: Reference, seconds: float) -> None:
        self._job, self.reference, self._seconds = job, reference, seconds

    @staticmethod
    def reference_for(step_s: float, on_gpu: bool) -> Reference:
        return Reference(step_s > _SLOW_STEP_S, on_gpu)

    def judge(self, changes: Sequence[Change], deadline: float) -> Sameness:
        """Compare the fit with those changes against the fit as it is."""
        before, after = self.settings(), self.settings(changes)
        if any(differing_settings(before, after)):
            return replace(judge(before, after), covered="The fit's settings were compared.")
        try:
            before = self.original(deadline, touches_model(changes))
            return judge(before, self.changed(changes, deadline))
        except OutOfTime:
            raise
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            return Sameness("unknown", f"They could not be compared: {clause_of(error)}.")

    def settings(self, changes: Sequence[Change] = ()) -> Observation:
        job = self._job
        if not isinstance(job.runner, FitRunner) or job.weights is None:
            return Observation()
        dropped = {one.name for one in changes if isinstance(one, kinds.WithoutCallback)}
        callbacks = [one for one in job.all_callbacks if type(one).__name__ not in dropped]
        job.weights.restore()
        with job.runner.variants.use(job.variant(changes)):
            return Observation(settings_of(job, callbacks), doubts_of(job, callbacks))

    def original(self, deadline: float, with_model: bool = True) -> Observation:
        job, reference = self._job, self.reference
        if not reference.seen:
            reference.seen, reference.extents = streams.observe_original(
                job, self._seconds, deadline, reference.pace
            )
        if with_model and reference.computation is None and job.weights and reference.seen:
            reference.weights = job.weights.export()
            reference.computation = self._computation(job.setup(), reference.seen, deadline)
        return self._observation((), reference.seen, reference.computation)

    def changed(self, changes: Sequence[Change], deadline: float) -> Observation:
        """Only what those changes can touch is observed. With none, as for `verify`, all is."""
        job, reference, computation = self._job, self.reference, None
        leaves_data = changes and all(isinstance(one, _LEAVE_DATA) for one in changes)
        seen = (
            reference.seen
            if leaves_data
            else streams.observe(job, changes, reference.extents, deadline)
        )
        if touches_model(changes) and job.weights and reference.weights and seen:
            initial = job.weights.statistics()
            if not job.weights.adopt(reference.weights):
                return self._observation(changes, seen, None)  # its settings say why
            computation = replace(
                self._computation(job.setup(changes), seen, deadline), initial_weights=initial
            )
        return self._observation(changes, {} if leaves_data else seen, computation)

    def _observation(
        self,
        changes: Sequence[Change],
        seen: dict[Data, streams.Seen],
        computation: Computation | None,
    ) -> Observation:
        found = {which: one.stream for which, one in seen.items()}
        obstacle = None if found or computation else "the fit has no batches to compare"
        return replace(self.settings(changes), **found, computation=computation, obstacle=obstacle)  # type: ignore[arg-type]

    def _computation(
        self, setup: FitSetup, seen: dict[Data, streams.Seen], deadline: float
    ) -> Computation:
        job, reference = self._job, self.reference
        assert isinstance(job.runner, FitRunner) and job.weights is not None
        count, epochs = (2, 2) if reference.is_slow else (4, 3)
        shared, own = (one["training"].batches[:count] for one in (reference.seen, seen))
        original = reference.computation and reference.computation.runs
        runs: list[Run] = []
        own_run = None
        with job.runner.variants.use(setup.variant):
            if not _are_alike(shared, own):
                own_run = self._run(setup, own, seen, epochs, 0)
            same_form = seen["training"].stream.form == reference.seen["training"].stream.form
            while len(runs) < _RUNS and (same_form or not own_run):
                if time.monotonic() > deadline:
                    raise OutOfTime
                runs.append(self._run(setup, shared, seen, epochs, len(runs)))
                firsts = filter(None, (own_run, runs[0])) if original else ()
                agrees = any(
                    runs_agree(original[0], one, reference.on_gpu) for one in firsts if original
                )
                if agrees or (len(runs) == 2 and runs[0] == runs[1]):
                    break
            validation = self._validate(seen)
        steps = len(shared) * epochs
        return Computation(
            tuple(runs), steps, own_run, validation, job.weights.statistics(), reference.on_gpu
        )

    def _run(
        self,
        setup: FitSetup,
        batches: list[Any],
        seen: dict[Data, streams.Seen],
        epochs: int,
        draw: int,
    ) -> Run:
        job = self._job
        assert isinstance(job.runner, FitRunner) and job.weights is not None
        job.objects.restore() if not draw else None
        job.weights.restore(seeds=not draw)
        seed_globally(draw)
        held_out = seen.get("validation")
        arguments = {
            "x": self._as_data(batches),
            "validation_data": held_out and self._as_data(held_out.batches[:1]),
            "shuffle": False,
            "verbose": 0,
        }
        callbacks = tuple(one for one in setup.callbacks if not only_writes(one))
        rates, draws = [], []
        generators = [one for one in job.objects.generators if not one.is_torch]
        with watching_draws(generators) as has_drawn:

            def epoch_ends() -> None:
                rates.append(learning_rate(job.model.optimizer))
                draws.append(has_drawn())
                job.model.stop_training = False

            last = callback_for(job.model, on_epoch_end=epoch_ends)
            history = job.runner.fit(
                replace(setup, arguments=arguments, callbacks=callbacks), epochs, [last]
            )
        # A model with its own `train_step` may name its losses as it likes.
        names = (
            ["loss"]
            if "loss" in history
            else [name for name in history if not name.startswith("val_")]
        )
        losses = np.sum([history[name] for name in names], axis=0) if names else ()
        return Run(tuple(map(float, losses)), tuple(rates), job.weights.distance(), draws[-1])

    def _validate(self, seen: dict[Data, streams.Seen]) -> dict[str, float]:
        """On its own batches, since a loss or a metric may depend on how those are cut."""
        job = self._job
        assert isinstance(job.runner, FitRunner) and job.weights is not None
        if "validation" not in seen or "validation" not in self.reference.seen:
            return {}
        original, own = self.reference.seen["validation"], seen["validation"]
        count = 2 if self.reference.is_slow else len(original.batches)
        left, batches = sum(original.stream.passes[0].batch_sizes[:count]), []
        for batch, size in zip(own.batches, own.stream.passes[0].batch_sizes, strict=False):
            batches += (
                [batch if size <= left else fit_setup.first_rows(batch, left)] if left > 0 else []
            )
            left -= size
        job.weights.restore()
        with ignoring(Exception):
            figures = job.runner.evaluate(self._as_data(batches)) if left <= 0 else {}
            return {name: float(value) for name, value in figures.items() if np.ndim(value) == 0}
        return {}

    def _as_data(self, batches: list[Any]) -> Any:
        on_tensorflow = self._job.adapter.name == "tensorflow"
        return fit_setup.replayed(self._job.model, batches, len(batches), on_tensorflow)


def touches_model(changes: Sequence[Change]) -> bool:
    return not changes or any(isinstance(one, _TOUCH_MODEL) for one in changes)


def _are_alike(first: list[Any], second: list[Any]) -> bool:
    return list(map(shapes_of, first)) == list(map(shapes_of, second)) and all(
        in_same_order(sketch(a)[0], sketch(b)[0]) for a, b in zip(first, second, strict=True)
    )
