"""The flag, `enable()` and `disable()`: watching calls that name no callback.

With KERAS_GPUWATCH set, `keras_gpuwatch.pth` calls `from_environment` as Python starts, and from
Python 3.15 `keras_gpuwatch.start` does. Other packages may not be on the path by then, so nothing
but the standard library is imported until the program imports Keras.
"""

import atexit
import functools
import os
import sys
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.console import Console, notebook

_enabled: bool | None = None  # None follows the flag


def enable(*, enabled: bool = True, **settings: Any) -> None:
    """Watch every later `fit`, `evaluate` and `predict`, as if it had a `GPUWatch`.

    Args:
        enabled: False is the same as `disable()`.
        **settings: `log_dir`, `profile_steps`, `update_freq`, `verbose` and `epoch_logs`, as for
            `GPUWatch`. They also become the defaults of explicit callbacks.

    Example:
        >>> keras_gpuwatch.enable(log_dir="logs/run1")
        >>> model.fit(x, y)
    """
    global _enabled
    known = vars(options.Options())
    if unknown := settings.keys() - known:
        raise TypeError(
            f"enable() has no option {min(unknown)!r}. It takes {', '.join(known)} and enabled."
        )
    checked = options.check(**settings)
    if loaded := sys.modules.get("keras_gpuwatch.watch.summaries"):  # or no summary is owed
        loaded.summaries.end()
    options.set_for_process(checked if enabled else options.Options())
    _enabled = bool(enabled)
    if enabled:
        _hook_keras()


def disable() -> None:
    """Stop watching calls that have no callback of ours, and forget `enable()`'s options."""
    enable(enabled=False)


@functools.cache  # Python reads a virtual environment's .pth files twice
def from_environment() -> None:
    """Start what the environment asks for: a process under `try`, or watching by the flag."""
    with Console().guard("KERAS_GPUWATCH"):
        if os.environ.get("KERAS_GPUWATCH_TRY"):
            from keras_gpuwatch.tune.child import take_over

            take_over()
        elif options.flag():
            _hook_keras()
            atexit.register(_say_if_nothing_was_watched)


@functools.cache
def _hook_keras() -> None:
    from keras_gpuwatch.backends.keras.imports import patch_keras

    patch_keras(_around_call, _on_begin)


def _around_call(kind: Any, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Run one call of `fit`, `evaluate` or `predict`, watched if calls are watched now."""
    if flag := _flag_module():
        return flag.around_call(kind, method, model, args, kwargs)
    return method(model, *args, **kwargs)


def _on_begin(kind: Any, callback_list: Any) -> Any:
    """Return the callback list that a call is to use, with the watcher if calls are watched."""
    if flag := _flag_module():
        return flag.on_begin(kind, callback_list)
    return callback_list


def _say_if_nothing_was_watched() -> None:
    """Say so, if a script imported Keras and ran to its end without a call to watch."""
    call_sites = sys.modules.get("keras_gpuwatch.watch.call_sites")
    if _enabled is False or hasattr(sys, "last_value") or notebook() is not None:
        return
    if sys.modules.keys().isdisjoint({"keras", "tf_keras"}) or (call_sites and call_sites.sites()):
        return
    if _is_helper_process():
        return
    with Console().guard("KERAS_GPUWATCH"):
        Console(bool(options.resolve(options.Options()).verbose)).say(
            "nothing was watched, as this script never called `fit`, `evaluate` or `predict`. To "
            "watch a loop of your own, put it under `with keras_gpuwatch.GPUWatch().training(model)"
            " as run:` and take its batches from `run.batches(data)`."
        )


def _is_helper_process() -> bool:
    """Whether `multiprocessing` started this one: a loader's worker, or their fork server."""
    processes = sys.modules.get("multiprocessing.process")
    is_worker = processes is not None and processes.parent_process() is not None
    return is_worker or sys.modules["__main__"].__name__ == "__mp_main__"


def _flag_module() -> Any:
    """Return `watch/flag.py`, or None while calls are not watched.

    It is imported late, to keep Python's start quick.
    """
    flag = options.flag()
    is_wanted = flag if _enabled is None else _enabled
    if options.is_suspended() or flag is False or not is_wanted:
        return None
    return _imported_flag_module()


@functools.cache
def _imported_flag_module() -> Any:
    with Console().guard("Watching"):
        from keras_gpuwatch.watch import flag

        return flag
