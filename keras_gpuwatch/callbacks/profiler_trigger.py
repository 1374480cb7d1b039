"""Profiler captures."""

import os
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.watch.plan import Plan


class ProfilerTrigger(WatchCallback):
    """Runs the backend's profiler on chosen steps, with the step markers that XProf needs.

    Args:
        log_dir: Where the captures and the report go. Defaults to "logs".
        profile_steps: The steps to capture, as for `GPUWatch`.

    Example:
        >>> model.fit(dataset, callbacks=[ProfilerTrigger("logs", "10-14, 200")])
    """

    def __init__(
        self, log_dir: "str | os.PathLike[str] | None" = None, profile_steps: Any = options.AUTO
    ) -> None:
        super().__init__(options.check(log_dir, profile_steps))

    def plan(self) -> Plan:
        steps = options.resolve(self._given).profile_steps or ()
        return Plan((self.log_dir,), profile_steps=steps, capture_dir=self.log_dir)
