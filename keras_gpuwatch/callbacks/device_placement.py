"""Where the model is."""

import os

from keras_gpuwatch import options
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.watch.plan import Plan


class DevicePlacement(WatchCallback):
    """Says which device trains the model, and logs a table by layer to TensorBoard's Text tab.

    Args:
        log_dir: Where TensorBoard's files and the report go. Defaults to "logs".

    Example:
        >>> model.fit(dataset, callbacks=[DevicePlacement("logs")])
    """

    def __init__(self, log_dir: "str | os.PathLike[str] | None" = None) -> None:
        super().__init__(options.check(log_dir))

    def plan(self) -> Plan:
        return Plan((self.log_dir,), placement=True)
