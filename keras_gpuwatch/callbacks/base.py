"""What the callbacks share: they name a plan, and the run does the work."""

import sys
from typing import TYPE_CHECKING, Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.call import list_being_made
from keras_gpuwatch.backends.keras.hooks import before_first_hook
from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.console import Console
from keras_gpuwatch.record.report import CallKind, Report
from keras_gpuwatch.store import files
from keras_gpuwatch.watch import flag
from keras_gpuwatch.watch.attach import Member, attach
from keras_gpuwatch.watch.run import Outcome

if TYPE_CHECKING:
    from keras.callbacks import Callback as Callback
else:
    Callback = import_keras().callbacks.Callback


class WatchCallback(Member, Callback):  # type: ignore[misc]
    """Starts or joins the run that watches a call, and gives its report."""

    async_safe = True  # or Keras would wait for the device after every step
    _has_attached = False  # to the fit that is about to begin

    def __init__(self, given: options.Options) -> None:
        super().__init__()
        self._supports_tf_logs = True  # Keras 2's equivalent of `async_safe`
        self._given = given
        self.outcome = Outcome()

    @property
    def log_dir(self) -> str:
        """The log folder that a fit would use now."""
        return files.resolve(options.resolve(self._given).log_dir or "")

    @property
    def report(self) -> Report | None:
        """The last call's report; during one, the report so far. None before the first."""
        return self.outcome.report()

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self.trained = model  # reading `self.model` would force a state sync on JAX

    def set_params(self, params: Any) -> None:
        """Arrange to watch from before the first hook, so that earlier callbacks are timed too."""
        super().set_params(params)
        self._has_attached = False
        with Console().guard("Watching"):
            callback_list = list_being_made(sys._getframe(1))
            if callback_list is not None and self.enabled and not flag.is_in_a_call():
                before_first_hook(callback_list, self._attach_early)

    def _attach_early(self, callback_list: Any) -> None:
        self._has_attached = True
        self._attach("fit", callback_list)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._has_attached:
            self._attach("fit")
        self._has_attached = False

    def on_test_begin(self, logs: Any = None) -> None:
        if self.bare_hooks and self.outcome.run:
            self.bare_hooks.listener.validation_began()
        else:
            self._attach("evaluate")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._attach("predict")

    def _attach(self, kind: CallKind, callback_list: Any = None) -> None:
        with Console().guard("Watching"):
            attach(kind, self, callback_list)

    # These hooks matter only where the run could not hook into Keras's callback list.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.bare_hooks:
            self.bare_hooks.listener.epoch_began()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.bare_hooks:
            self.bare_hooks.batch_ended()

    def on_test_end(self, logs: Any = None) -> None:
        if self.bare_hooks:
            self.bare_hooks.listener.validation_ended()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.bare_hooks and logs is not None:
            logs.update(self.bare_hooks.listener.epoch_figures())

    def on_train_end(self, logs: Any = None) -> None:
        bare_hooks, self.bare_hooks = self.bare_hooks, None
        if bare_hooks:
            bare_hooks.listener.finished()

    # Keras 2 asks these of every callback.

    def _implements_train_batch_hooks(self) -> bool:
        return self.bare_hooks is not None

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def __getstate__(self) -> dict[str, Any]:
        """Return a copy's state: the options and the last report, without the model or a run."""
        state = dict(vars(self), outcome=Outcome(self.outcome.final), bare_hooks=None)
        for name in state.keys() & {"trained", "_model", "model"}:
            state[name] = None
        return state
