"""Trains for a few steps from the same weights, batches and seeds, and notes the losses."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from keras_gpuwatch.backends.randomness import seed_globally, watching_draws
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.diagnosis.sameness.evidence import in_same_order
from keras_gpuwatch.diagnosis.sameness.losses import runs_agree
from keras_gpuwatch.measure.step import leaves, shapes_of
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.observation import Computation, Run
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.callbacks import callback_for
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.observe.fit_settings import learning_rate
from keras_gpuwatch.tune.observe.sketch import inputs_in, sketch
from keras_gpuwatch.tune.observe.streams import Seen

_DRAWS = 3  # runs with other random draws, where the step draws any


class Runs:
    """Makes one version's seeded runs, without the user's callbacks, which are rehearsed.

    Args:
        original: The batches of the version that this one is compared with, and `own` its own.
        is_slow: Whether the steps are, so that a run has fewer.
    """

    def __init__(
        self,
        job: Job,
        setup: FitSetup,
        original: dict[Data, Seen],
        own: dict[Data, Seen],
        is_slow: bool,
        on_gpu: bool,
        deadline: float,
    ) -> None:
        assert isinstance(job.runner, FitRunner) and job.weights is not None
        self._job = job
        self._runner = job.runner
        self._weights = job.weights
        self._setup = setup
        self._original = original
        self._own = own
        self._is_slow = is_slow
        self._on_gpu = on_gpu
        self._deadline = deadline
        self._epochs = 2 if is_slow else 3
        count = 2 if is_slow else 4
        self._shared_batches = original["training"].batches[:count]
        self._own_batches = own["training"].batches[:count]

    def of_original(self) -> Computation:
        """Run it against itself too, to learn how far rounding and other draws move its losses."""
        batches = self._shared_batches
        with self._runner.variants.use(self._setup.variant):
            runs = self._with_other_draws(self._run(batches), batches)
            nudged = self._run(batches, is_nudged=True)
            first_step = self._run(batches[:1], epochs=1)
            is_padded = _ends_in_zeros(self._own_batches)
            return replace(self._result(runs, is_padded), nudged=nudged, first_step=first_step)

    def against(self, original: Computation) -> Computation:
        """Run it no more than it takes to agree with the original."""
        batches = self._shared_batches
        own_run = first_step = None
        runs: tuple[Run, ...] = ()

        def agrees(run: Run | None) -> bool:
            return run is not None and runs_agree(original.runs[0], run, self._on_gpu)

        with self._runner.variants.use(self._setup.variant):
            if not _are_alike(batches, self._own_batches):
                own_run = self._run(self._own_batches)
            if not agrees(own_run):
                try:
                    runs = (self._run(batches),)
                except Exception as error:
                    if own_run is None or isinstance(error, OutOfTime):
                        raise
                    batches = self._own_batches  # the model takes only batches of its own form
                    runs = (own_run,)
            if runs and not agrees(runs[0]):
                runs = self._with_other_draws(runs[0], batches)
                first_step = self._run(batches[:1], epochs=1)
            result = self._result(runs, is_padded=original.padded_loss is not None)
        return replace(result, own_run=own_run, first_step=first_step)

    def _result(self, runs: tuple[Run, ...], is_padded: bool) -> Computation:
        steps = len(self._shared_batches) * self._epochs
        padded = self._evaluate(self._own_batches) if is_padded else {}
        validation = self._evaluate(self._validation_batches())
        return Computation(
            runs, steps, None, validation, self._on_gpu, padded_loss=padded.get("loss")
        )

    def _with_other_draws(self, first: Run, batches: list[Any]) -> tuple[Run, ...]:
        """Add runs with other random draws, or only one if that shows that the step draws none."""
        runs = [first, self._run(batches, draw=1)]
        while len(runs) < _DRAWS and runs[0] != runs[1]:
            runs.append(self._run(batches, draw=len(runs)))
        return tuple(runs)

    def _run(
        self, batches: list[Any], draw: int = 0, epochs: int | None = None, is_nudged: bool = False
    ) -> Run:
        """Train from the starting weights. `draw` chooses the seeds, and 0 has the model's own."""
        if time.monotonic() > self._deadline:
            raise OutOfTime
        job = self._job
        if not draw:
            job.objects.restore()
        self._weights.restore(seeds=not draw)
        if is_nudged:
            self._weights.nudge()
        seed_globally(draw)
        arguments = {"x": self._as_data(batches), "shuffle": False, "verbose": 0}
        setup = replace(self._setup, arguments=arguments, callbacks=())
        rates, draws = [], []
        generators = [found for found in job.objects.generators if not found.is_torch]
        with watching_draws(generators) as has_drawn:

            def epoch_ends() -> None:
                rates.append(learning_rate(job.model.optimizer))
                draws.append(has_drawn())

            last = callback_for(job.model, on_epoch_end=epoch_ends)
            history = self._runner.fit(setup, epochs or self._epochs, [last])
        # A model with its own `train_step` may name its losses as it likes.
        names = ["loss"] if "loss" in history else list(history)
        losses = np.sum([history[name] for name in names], axis=0) if names else ()
        return Run(tuple(map(float, losses)), tuple(rates), self._weights.distance(), draws[-1])

    def _validation_batches(self) -> list[Any]:
        """Return its own that hold the original's samples, since a metric may go by their cut."""
        if "validation" not in self._own or "validation" not in self._original:
            return []
        original, own = self._original["validation"], self._own["validation"]
        count = 2 if self._is_slow else len(original.batches)
        left = sum(original.stream.passes[0].batch_sizes[:count])
        batches = []
        for batch, size in zip(own.batches, own.stream.passes[0].batch_sizes, strict=False):
            if left > 0:
                batches.append(batch if size <= left else fit_setup.first_rows(batch, left))
            left -= size
        return batches if left <= 0 else []

    def _evaluate(self, batches: list[Any]) -> dict[str, float]:
        if batches:
            self._weights.restore()
            seed_globally()
            with ignoring(Exception):  # a model with its own `train_step` may have no `test_step`
                figures = self._runner.evaluate(self._as_data(batches)).items()
                return {name: float(value) for name, value in figures if np.ndim(value) == 0}
        return {}

    def _as_data(self, batches: list[Any]) -> Any:
        on_tensorflow = self._job.adapter.name == "tensorflow"
        return fit_setup.replayed(self._job.model, batches, len(batches), on_tensorflow)


def _are_alike(first: list[Any], second: list[Any]) -> bool:
    return list(map(shapes_of, first)) == list(map(shapes_of, second)) and all(
        in_same_order(sketch(old)[0], sketch(new)[0])
        for old, new in zip(first, second, strict=True)
    )


def _ends_in_zeros(batches: list[Any]) -> bool:
    """Whether the inputs of some sample may be a padded sequence."""
    inputs = leaves([inputs_in(batch) for batch in batches])
    sequences = [
        array for array in inputs if isinstance(array, np.ndarray) and array.ndim in (2, 3)
    ]
    ends = (array[:, -2:].reshape(len(array), -1) for array in sequences if array.dtype != object)
    return any(not end.any(axis=1).all() for end in ends)
