"""NVML and host figures."""

import os
from collections.abc import Sequence

from keras_gpuwatch import options
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.system.monitor_options import monitor_options
from keras_gpuwatch.watch.plan import Plan


class GPUMonitor(WatchCallback):
    """Logs GPU utilization, memory, power and more, and the host's load, from a background thread.

    Args:
        log_dir: Where TensorBoard's files and the report go. Defaults to "logs".
        devices: The cards to watch, by NVML index or UUID. By default, those that the model is
            on; if it is on none, every card.
        interval_s: Seconds between samples.

    Example:
        >>> model.fit(dataset, callbacks=[GPUMonitor("logs", interval_s=0.5)])
    """

    def __init__(
        self,
        log_dir: "str | os.PathLike[str] | None" = None,
        devices: int | str | Sequence[int | str] | None = None,
        interval_s: float = 1.0,
    ) -> None:
        super().__init__(options.check(log_dir))
        self._monitor = monitor_options(devices, interval_s)

    def plan(self) -> Plan:
        return Plan((self.log_dir,), monitor=self._monitor)
