"""Input wait against compute."""

import os

from keras_gpuwatch import options
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.watch.plan import Plan


class StepTimer(WatchCallback):
    """Logs each step's input wait, compute and other time, and samples per second.

    Args:
        log_dir: Where TensorBoard's files and the report go. Defaults to "logs".
        update_freq: Steps per scalar point, as for `GPUWatch`.

    Example:
        >>> model.fit(dataset, callbacks=[StepTimer("logs")])
    """

    def __init__(
        self,
        log_dir: "str | os.PathLike[str] | None" = None,
        *,
        update_freq: int | str = options.AUTO,
    ) -> None:
        super().__init__(options.check(log_dir, update_freq=update_freq))

    def plan(self) -> Plan:
        return Plan((self.log_dir,), update_freq=options.resolve(self._given).update_freq)
