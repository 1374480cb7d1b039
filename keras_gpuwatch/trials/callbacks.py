"""Which of the user's callbacks a trial may run. None of them may write anything."""

import functools
import os
import re
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.keras.state import own_copy
from keras_gpuwatch.trials import guard

TRACKERS = re.compile(r"wandb|mlflow|neptune|comet|clearml|optuna|requests|urllib|socket|boto3")

_MAY_WRITE = re.compile(r"write|save|dump|upload|send|post|^log(_|$)|summary|subprocess|^system$")
_HOOKS = [
    *(f"on_{what}_{side}" for what in ("train", "epoch", "batch") for side in ("begin", "end")),
    *(f"on_train_batch_{side}" for side in ("begin", "end")),
]
# Keras's own that take time, and the attribute that says where each one writes.
_PATHS = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}


def sorted_out(callbacks: list[Any], scratch: str, guarded: bool) -> tuple[list[Any], list[Any]]:
    """Return harmless copies of those that can run, and the others that might take time.

    The user's own run only where `guard` is installed. Keras's others only steer training.
    """
    running, unrun = [], []
    for callback in callbacks:
        name = type(callback).__name__
        if is_keras_own(type(callback)) and name in _PATHS:
            running.append(_redirected(callback, _PATHS[name], scratch))
        elif is_keras_own(type(callback)) and name not in ("LambdaCallback", "BackupAndRestore"):
            continue
        elif guarded and name != "BackupAndRestore" and not _may_write(callback):
            running.append(_under_guard(callback))
        else:
            unrun.append(callback)
    return running, unrun


def names_in(code: CodeType, scope: dict[str, Any], depth: int = 3) -> Iterator[str]:
    """The names in a function, and in the functions of its module that it names."""
    yield from code.co_names
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    for name in code.co_names if depth else ():
        if getattr(scope.get(name), "__globals__", None) is scope:
            inner.append(scope[name].__code__)
    for other in inner:
        yield from names_in(other, scope, max(depth - 1, 0))


def _redirected(callback: Any, attribute: str, scratch: str) -> Any:
    twin, folder = own_copy(callback), os.path.join(scratch, os.urandom(4).hex())
    os.mkdir(folder)
    ending = "".join(re.findall(r"(?:\.weights)?\.\w+$", str(getattr(callback, attribute))))
    setattr(twin, attribute, os.path.join(folder, f"trial{ending}"))
    if getattr(twin, "save_best_only", False):  # there is no validation, and so no best
        twin.monitor = "loss"
    return twin


def _may_write(callback: Any) -> bool:
    """A library's callback may, and so may one whose code has a name that suggests it."""
    own_classes = [kind for kind in type(callback).__mro__[:-1] if not is_keras_own(kind)]
    if any(
        is_keras_own(kind) and kind.__name__ != "Callback" for kind in type(callback).__mro__[1:]
    ):
        return True
    members = [*vars(callback).values(), *(m for kind in own_classes for m in vars(kind).values())]
    functions = [getattr(member, "__func__", member) for member in members]
    for function in (one for one in functions if type(one).__name__ == "function"):
        code = function.__code__
        if code.co_filename.startswith(sysconfig.get_path("purelib")):
            return True
        names = names_in(code, function.__globals__)
        if any(_MAY_WRITE.search(name) or TRACKERS.search(name) for name in names):
            return True
    return False


def _under_guard(callback: Any) -> Any:
    twin = own_copy(callback)

    def guarded(hook: Any) -> Any:
        @functools.wraps(hook)
        def call(*args: Any, **kwargs: Any) -> Any:
            with guard.no_writing():
                return hook(*args, **kwargs)

        return call

    for name in _HOOKS:
        if not is_keras_own(hook := getattr(twin, name, None)) and hook is not None:
            setattr(twin, name, guarded(hook))
    return twin
