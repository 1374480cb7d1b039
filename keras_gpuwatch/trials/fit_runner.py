"""Trains through the model's own `fit`."""

import contextlib
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.call import optimizer_steps
from keras_gpuwatch.backends.keras.state import snapshot
from keras_gpuwatch.backends.keras.variants import NotInForce, Variant, Variants
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.callbacks.base import Callback
from keras_gpuwatch.trials.job import Failed, Setup, Skip
from keras_gpuwatch.trials.window import Diagnosis, Window

_MANY_EPOCHS = 100_000


class FitRunner:
    is_loop = False

    def __init__(self, model: Any, fit: Callable[..., Any], on_step: Callable[[], None]) -> None:
        """`fit` takes a model and `fit`'s arguments. `on_step` is called as each step begins."""
        self._variants, self._fit, self._on_step = Variants(model), fit, on_step
        self._model = model
        self._rewind: Callable[[], None] | None = None
        self._steps_optimizer = False  # whether the baseline does: a GAN steps others

    def watch(self, setup: Setup, watch: Any, seconds: float) -> None:
        self._steps_optimizer = (
            self._train(setup, lambda _: Diagnosis(setup, seconds), watch)[1] > 0
        )

    def step_s(self, setup: Setup, window_s: float, epoch_steps: int | None) -> float:
        def window(model: Any) -> Window:
            return Window(setup, window_s, epoch_steps is not None, lambda: _settle(model))

        if self._rewind is None and self._model.built:
            self._rewind = snapshot(self._model)
        try:
            timed, trained = self._train(setup, window)
        except Exception as error:
            if self._rewind is not None and not isinstance(error, Skip):
                self._rewind()  # or weights that it ruined would fail the later trials too
            raise
        per_call = setup.variant.steps_per_execution
        if self._steps_optimizer and trained == 0:
            raise Failed("the optimizer took no step")
        if self._steps_optimizer and per_call and trained <= timed.calls and (epoch_steps or 2) > 1:
            raise Failed("each call still trained one step")
        return timed.step_s(epoch_steps, is_counted=self._steps_optimizer)

    def forget_variants(self) -> None:
        self._variants.forget(keep=Variant())

    def _train(
        self, setup: Setup, window: Callable[[Any], Window], *more: Any
    ) -> tuple[Window, int]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(options.suspended())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            try:
                model = stack.enter_context(self._variants.use(setup.variant))
            except NotInForce as why:
                raise Skip(str(why)) from None
            if setup.torch_threads:
                torch = sys.modules["torch"]
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(setup.torch_threads)
            clock = _Clock(window(model), model, self._on_step)
            callbacks = [*setup.callbacks, *more, clock]
            arguments = {**setup.arguments, "epochs": _MANY_EPOCHS, "verbose": 0}
            history = self._fit(model, x=setup.data, callbacks=callbacks, **arguments).history
            if not all(math.isfinite(loss) for loss in history.get("loss", ())[-1:]):
                raise Failed("the loss is not finite")
            return clock.window, clock.trained()


def _settle(model: Any) -> None:
    """Reading a variable waits for the steps before it."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()
    optimizer_steps(model)
    for metric in model.metrics[:1]:
        metric.variables[0].numpy()


class _Clock(Callback):  # type: ignore[misc]
    """It has no hook for a batch's end, so Keras waits for the device no more than it would."""

    def __init__(self, window: Window, model: Any, on_step: Callable[[], None]) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self.window, self._trained, self._on_step = window, model, on_step
        self._batches, self._first = adapter_for(model, float).spe, optimizer_steps(model)
        self._trained_before = 0

    def trained(self) -> int:
        return optimizer_steps(self._trained) - self._first

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self.window.calls:
            self.window.begin()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._on_step()
        if self.window.step_begins(self._batches):
            self._trained.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        before, trained = self.window.steps, self.trained()
        has_run_out = trained == self._trained_before if trained else not before
        self._trained_before = trained
        if self.window.epoch_ended(trained or None) or has_run_out:
            self._trained.stop_training = True
