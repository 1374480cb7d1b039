"""The user's callbacks as a trial runs them, and callbacks of our own for either Keras."""

import copy
import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.keras.call import has_hook
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.tune.contain.hooks import repeated_code

BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")
HOOKS = [
    f"on_{what}_{side}"
    for what in ("train", "epoch", "train_batch", "test", "test_batch")
    for side in ("begin", "end")
]
# Where Keras's own callbacks write. A real run beside a trial then never meets a trial's files.
_PATHS = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "BackupAndRestore": "backup_dir",
    "OrbaxCheckpoint": "directory",
}
_MADE_ANEW = ("BackupAndRestore", "OrbaxCheckpoint")  # they work out their paths as they are made


def callback_for(model: Any, **hooks: Callable[[], None]) -> Any:
    """Make a callback for that model's Keras, from hooks that take no arguments."""
    callback = keras_of(model).callbacks.Callback()
    for name, hook in hooks.items():
        vars(callback)[name] = functools.partial(lambda hook, *_, **__: hook(), hook)
    vars(callback)["_supports_tf_logs"] = True
    return callback


def is_stock(callback: Any) -> bool:
    """Say whether it runs none of the user's code."""
    return is_keras_own(type(callback)) and not is_keras(callback, "LambdaCallback")


def _made_anew(callback: Any, **changed: Any) -> Any:
    """Make a callback again from its arguments, which Keras's own keep under the same names."""
    names = inspect.signature(type(callback)).parameters
    kept = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
    return type(callback)(**kept | changed)


class Callbacks:
    """Makes a fresh copy of each for every run. One that fails is left out from then on.

    Attributes:
        failed: By the name of each of those, its error.
    """

    def __init__(self, scratch: str, epochs: int | None) -> None:
        self._scratch, self._epochs = scratch, epochs
        self.failed: dict[str, str] = {}

    def copies(self, callbacks: Iterable[Any]) -> list[Any]:
        return [self._copy(callback) for callback in self.working(callbacks)]

    def working(self, callbacks: Iterable[Any]) -> list[Any]:
        return [callback for callback in callbacks if type(callback).__name__ not in self.failed]

    def _copy(self, callback: Any) -> Any:
        twin = copy.copy(callback)
        for kind, attribute in _PATHS.items():
            if is_keras(callback, kind):
                folder = tempfile.mkdtemp(dir=self._scratch)
                if kind in _MADE_ANEW:
                    return _made_anew(callback, **{attribute: folder})
                name = os.path.basename(os.path.normpath(getattr(twin, attribute)))
                setattr(twin, attribute, os.path.join(folder, name))
        for name in HOOKS:
            if has_hook(twin, name):
                setattr(twin, name, functools.partial(self._run, twin, name, getattr(twin, name)))
        return twin

    def _run(self, twin: Any, name: str, hook: Any, *args: Any, **kwargs: Any) -> None:
        if type(twin).__name__ in self.failed:
            return
        if name.startswith("on_epoch") and self._epochs:  # trials may run more than were planned
            args = (args[0] % self._epochs, *args[1:])
        try:
            with repeated_code():
                hook(*args, **kwargs)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            pass_on_interruption(error)
            self.failed[type(twin).__name__] = f"{type(error).__name__}: {error}"
