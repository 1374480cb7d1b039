"""The one listener that every driver tells. It runs on the training thread, so it does little."""

from typing import Any

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.losses import Losses
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.watch.steps import Owner, StepListener


class RunListener(StepListener):
    """Implements `measure.listener.Listener`. Here is what happens around the steps."""

    def __init__(self, owner: Owner, stopwatch: Stopwatch, adapter: Adapter, console: Console):
        super().__init__(owner, stopwatch, adapter, console)
        self.losses = Losses()
        self._began = False

    def epoch_began(self, epoch: int | None = None) -> None:
        self._leave_open_step(counts=False)
        self.failure = None
        if not self._began:
            self._began = True
            self._stopwatch.first_epoch = epoch
            with self._stopwatch.watcher_time():
                self._owner.before_first_epoch()
        self._owner.before_epoch()
        self._stopwatch.begin_epoch()

    def input_ran_out(self) -> None:
        self._stopwatch.input_ran_out()

    def input_restarted(self, since: float) -> None:
        self._stopwatch.restart_input(since)

    def steps_ended(self) -> None:
        self._leave_open_step(counts=True)  # Keras 2 trains a last, partial call
        self.failure = None
        self._stopwatch.end_input()
        self.captures.end_marker()

    def validation_began(self) -> None:
        self._leave_open_step(counts=False)
        self._stopwatch.begin_validation()

    def validation_ended(self) -> None:
        self._stopwatch.end_validation()

    def validation_went_on(self, seconds: float, only_freeing: bool) -> None:
        self._stopwatch.extend_validation(seconds, only_freeing)

    def epoch_figures(self) -> dict[str, float]:
        return self._owner.epoch_figures()

    def epoch_ended(self, epoch: int, loss: Any, val_loss: Any) -> None:
        self._stopwatch.end_epoch()
        self.losses.add(epoch, loss, val_loss)

    def loader_hook_ran(self, seconds: float) -> None:
        self._stopwatch.loader_hooks_s += seconds

    def finished(self) -> None:
        self._owner.finish(complete=True)

    def close(self) -> None:
        """Drop any open step and release the adapter. For the supervisor, after the call."""
        self._leave_open_step(counts=False)
        self._adapter.release()
        self.failure = self.device_failure or self.failure

    def wait_for_device(self) -> None:
        if self.completions is not None:
            self.completions.catch_up()
            self._stopwatch.skip()
