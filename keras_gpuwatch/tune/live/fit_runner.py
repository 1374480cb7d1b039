"""Trains, or only reads the data, through the model's own `fit`."""

import contextlib
import functools
import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.call import optimizer_steps
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live.callbacks import Callbacks, callback_for
from keras_gpuwatch.tune.live.clock import Epoch, EpochClock, EpochPart, Limits, Meter
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.on_torch import ending_workers, torch_threads
from keras_gpuwatch.tune.live.remembered import Remembered
from keras_gpuwatch.tune.live.variants import Variants, stop_validating

# Takes which data a batch is of, and the batch. Returns whether to stop that pass.
Reader = Callable[[Data, Any], bool]


@dataclass(frozen=True)
class Timed:
    epochs: list[Epoch]
    outside_s: float = 0.0  # the call's set-up and its end
    logs: dict[str, Any] = field(default_factory=dict)  # as the last epoch's end had them

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.logs.get("loss", 0.0))


class FitRunner:
    """Runs short fits of one model.

    Args:
        fit: Takes a model and `fit`'s arguments.
        on_step: Called as each step begins.
    """

    is_loop = False

    def __init__(
        self, model: Any, fit: Callable[..., Any], callbacks: Callbacks, on_step: Callable[[], None]
    ) -> None:
        self.variants, self.callbacks = Variants(model), callbacks
        self._model, self._fit, self._on_step = model, fit, on_step

    def time(self, setup: FitSetup, limits: Limits, watch: Any = None) -> Timed:
        """Time some epochs within the limits, watched by that `GPUWatch` if one is given."""
        gc.collect()  # or the last run's workers and iterators would be freed inside this one
        with self.variants.use(setup.variant):
            began = time.monotonic()
            timer = _Timer(self._model, setup, limits, self._on_step)
            more = [*filter(None, [watch]), timer.callback]
            history = self.fit(setup, limits.most_epochs, more)
        outside_s = time.monotonic() - began - sum(epoch.seconds for epoch in timer.clock.epochs)
        logs = {name: _as_plain(values[-1]) for name, values in history.items()}
        return Timed(timer.clock.epochs, outside_s, logs)

    def read(
        self, setup: FitSetup, epochs: int, reader: Reader, on_epoch: Callable[[], None]
    ) -> None:
        """Give `reader` the batches exactly as the model would get them."""
        model = self._model

        def read(batch: Any, is_training: bool) -> None:
            self._on_step()
            if reader("training" if is_training else "validation", batch):
                if is_training:
                    vars(model).update(stop_training=True)
                else:
                    stop_validating(model, True)

        hooks = callback_for(
            model,
            on_test_end=lambda: stop_validating(model, False),
            on_epoch_end=on_epoch,
        )
        gc.collect()
        with self.variants.only_reading(setup.variant, read), contextlib.ExitStack() as undo:
            # The metrics of a model that has taken no step yet have no result to give.
            overrides = Overrides()
            undo.callback(overrides.remove)
            overrides.set(model, "get_metrics_result", dict)
            self.fit(replace(setup, callbacks=()).with_arguments(verbose=0), epochs, [hooks], True)

    def fit(
        self, setup: FitSetup, epochs: int, more: list[Any], from_start: bool = False
    ) -> dict[str, list[float]]:
        """Fit with `more` callbacks, and return the history. Every epoch is validated."""
        arguments = {**setup.arguments, "epochs": epochs}
        for name, value in arguments.items():
            if isinstance(value, Remembered):
                arguments[name] = value.from_start() if from_start else value.onwards()
        callbacks = [*self.callbacks.copies(setup.callbacks), *more]
        with _quietly(), torch_threads(setup.torch_threads), ending_workers():
            return dict(self._fit(self._model, callbacks=callbacks, **arguments).history)

    def evaluate(self, data: Any) -> dict[str, float]:
        """Evaluate ready batches, which a KerasHub task's own method would preprocess again."""
        evaluate = keras_of(self._model).Model.evaluate
        with _quietly():
            return dict(evaluate(self._model, data, verbose=0, return_dict=True))


def _as_plain(figure: Any) -> Any:
    """Return a logged figure in a form that can be sent to the command, without its framework."""
    with ignoring(TypeError, ValueError):
        return float(figure)
    return np.asarray(figure)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with options.suspended(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _Timer:
    """Times a fit through a callback, and stops it.

    It has no hook for a batch's end, so Keras waits for the device no more than it would.
    """

    def __init__(self, model: Any, setup: FitSetup, limits: Limits, on_step: Callable[[], None]):
        self.clock, self._model, self._on_step = EpochClock(limits), model, on_step
        self._batches = adapter_for(model, float).spe
        settle = functools.partial(_settle, model)
        held_out = replace(limits, cut_s=limits.validation_cut_s)
        self._training = functools.partial(Meter, limits, setup.workers("training")[0], settle)
        self._validation = functools.partial(
            Meter, held_out, setup.workers("validation")[0], settle
        )
        self._meter = self._training()
        self._parts: list[EpochPart] = []
        self._stops = False
        self.callback = callback_for(
            model,
            on_train_begin=self.clock.restart,
            on_epoch_begin=self._epoch_begins,
            on_train_batch_begin=self._step_begins,
            on_test_begin=self._validation_begins,
            on_test_batch_begin=self._validation_step_begins,
            on_test_end=self._validation_ends,
            on_epoch_end=self._epoch_ends,
        )

    def _epoch_begins(self) -> None:
        self._meter, self._parts = self._training(), []

    def _step_begins(self) -> None:
        self._on_step()
        if self._meter.step_begins(self._batches):
            self._stops = self._model.stop_training = True

    def _validation_begins(self) -> None:
        self._parts.append(self._meter.end())
        self._meter = self._validation()

    def _validation_step_begins(self) -> None:
        self._on_step()
        if self._meter.step_begins(self._batches):
            stop_validating(self._model, True)

    def _validation_ends(self) -> None:
        stop_validating(self._model, False)
        self._parts.append(self._meter.end())

    def _epoch_ends(self) -> None:
        training, validation = self._parts or (self._meter.end(), EpochPart())
        # Keras begins one step more than a generator has left.
        earlier = self.clock.epochs
        has_run_out = bool(earlier) and training.steps <= self._batches < earlier[0].training.steps
        # This is the last callback, so it overrules any other that would stop early.
        stops = self.clock.epoch_ended(training, validation, has_run_out)
        self._model.stop_training = stops or self._stops


def _settle(model: Any) -> None:
    """Wait for the steps that the device has queued, by reading a variable."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()
    optimizer_steps(model)
    for metric in model.metrics[:1]:
        metric.variables[0].numpy()
