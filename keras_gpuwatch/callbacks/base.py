"""What the callbacks share: they name a plan, and the run does the work."""

import threading
from typing import TYPE_CHECKING, Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.console import Console
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store import files
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.run import Outcome, Run

if TYPE_CHECKING:
    from keras.callbacks import Callback
else:
    Callback = import_keras().callbacks.Callback

_batch_end_lock = threading.Lock()  # that hook may come on any thread


class WatchCallback(Callback):  # type: ignore[misc]
    async_safe = True  # or Keras would wait for the device after every step

    def __init__(self, given: options.Options) -> None:
        super().__init__()
        self.enabled = True
        self._supports_tf_logs = True  # Keras 2's equivalent of `async_safe`
        self._given = given
        self._trained: Any = None
        self._outcome = Outcome()
        self._drives = False

    @property
    def log_dir(self) -> str:
        """The log folder that a fit would use now."""
        return files.resolve(options.resolve(self._given).log_dir or "")

    @property
    def report(self) -> Report | None:
        """The last fit's report; during a fit, the report so far. None before the first."""
        return self._outcome.report()

    @property
    def _run(self) -> Run | None:
        return self._outcome.run

    def _plan(self) -> Plan:
        raise NotImplementedError

    def _join(self, run: Run, drives: bool) -> None:
        self._outcome = run.outcome
        self._drives = drives

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._trained = model  # reading `self.model` would force a state sync on JAX

    def on_train_begin(self, logs: Any = None) -> None:
        from keras_gpuwatch.watch.attach import watch_fit

        with Console().guard("Watching"):
            watch_fit(self)

    # These hooks matter only where the run could not hook into Keras's callback list.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._drives and (run := self._run):
            run.begin_epoch()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._drives and (run := self._run):
            with _batch_end_lock:  # all that can be known is when a step ended
                step = run.begin_step(fetched_already=True)
                step.batches = run.adapter.spe
                run.end_step(step, run.stopwatch.clock())

    def on_test_begin(self, logs: Any = None) -> None:
        if self._drives and (run := self._run):
            run.stopwatch.begin_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._drives and (run := self._run):
            run.stopwatch.end_validation()

    def on_train_end(self, logs: Any = None) -> None:
        if self._drives and (run := self._run):
            run.finish(complete=True)
        self._drives = False

    # Keras 2 asks these of every callback.

    def _implements_train_batch_hooks(self) -> bool:
        return self._drives

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the options and the last report, but neither the model nor a live run."""
        state = dict(vars(self), _outcome=Outcome(self._outcome.final), _drives=False)
        return state | dict.fromkeys(state.keys() & {"_trained", "_model", "model"})
