"""The one callback that most people need."""

import functools
import os
import sys
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.console import Console
from keras_gpuwatch.watch.loop import Loop
from keras_gpuwatch.watch.origin import CallOrigin
from keras_gpuwatch.watch.plan import Plan, full_plan
from keras_gpuwatch.watch.run import Run


class GPUWatch(WatchCallback):
    """Shows where a model runs, where each step's time goes, and what to change.

    It combines `StepTimer`, `GPUMonitor`, `DevicePlacement` and `ProfilerTrigger`, and ends the
    fit with a summary. An option that is not given comes from `enable()`, else from
    its variable, such as KERAS_GPUWATCH_LOG_DIR, else from its default. It watches `evaluate` and
    `predict` too.

    Args:
        log_dir: Where TensorBoard's files and the report go. Defaults to "logs".
        enabled: False makes this callback do nothing, and keeps the flag from adding another.
        profile_steps: Steps to capture, counted from 1 across epochs: a step, an inclusive pair,
            a list of pairs, or text such as "10-14, 200". "auto" takes a short capture when
            there is something to see, and None takes none.
        update_freq: Steps per scalar point. "auto" is every step of 10 ms or more, and an
            average of faster ones.
        verbose: 1, the default, prints the device and the summary, to standard error. 0 prints
            only warnings.
        epoch_logs: True adds a few figures under `gpuwatch/` to each epoch's `logs`, for
            `History`, `CSVLogger` and other trackers.

    Example:
        >>> watch = GPUWatch(log_dir="logs/run1")
        >>> model.fit(dataset, epochs=5, callbacks=[watch])
        >>> watch.report.verdict
    """

    replaces_flag = True

    def __init__(
        self,
        log_dir: "str | os.PathLike[str] | None" = None,
        *,
        enabled: bool = True,
        profile_steps: Any = options.AUTO,
        update_freq: int | str = options.AUTO,
        verbose: int = options.VERBOSE,
        epoch_logs: bool | int = options.EPOCH_LOGS,
    ) -> None:
        super().__init__(options.check(log_dir, profile_steps, update_freq, verbose, epoch_logs))
        if enabled not in (True, False):
            raise ValueError(f"enabled={enabled!r} is not valid. Use True or False.")
        self.enabled = bool(enabled)

    def training(self, model: Any = None) -> Loop:
        """Watch a hand-written training loop.

        Args:
            model: The model being trained. It names the run, and tells which device to watch.

        Example:
            >>> with watch.training(model) as run:
            ...     for epoch in range(5):
            ...         for batch in run.batches(dataset):
            ...             train_step(batch)
        """
        return Loop(functools.partial(self._start_loop, model))

    def plan(self) -> Plan:
        return full_plan(self._given)

    def _start_loop(self, model: Any) -> Run | None:
        if self.enabled and options.flag() is not False:
            with Console().guard("Watching"):
                run = Run(
                    self.plan(), model, CallOrigin(None, sys._getframe()), stands_for_model=self
                )
                run.start()
                self.outcome = run.outcome
                return run
        return None
