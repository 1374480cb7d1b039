"""The flag, `enable()` and `disable()`: watching fits that name no callback.

With KERAS_GPUWATCH set, `keras_gpuwatch.pth` calls `from_environment` as Python starts.
"""

from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.console import Console

_enabled: bool | None = None  # None follows the flag
_hooked = False


def enable(*, enabled: bool = True, **settings: Any) -> None:
    """Watch every later `fit` in this process, as if it had a `GPUWatch`.

    Args:
        enabled: False is the same as `disable()`.
        **settings: `log_dir`, `profile_steps`, `update_freq` and `verbose`, as for `GPUWatch`.
            They also become the defaults of explicit callbacks.

    Example:
        >>> keras_gpuwatch.enable(log_dir="logs/run1")
        >>> model.fit(x, y)
    """
    global _enabled
    unknown = settings.keys() - vars(options.Options()).keys()
    if unknown:
        raise TypeError(
            f"enable() has no option {min(unknown)!r}. "
            "It takes log_dir, profile_steps, update_freq, verbose and enabled."
        )
    checked = options.check(**settings)
    options.set_for_process(checked if enabled else options.Options())
    _enabled = bool(enabled)
    if enabled:
        _hook_keras()


def disable() -> None:
    """Stop watching fits that have no callback of ours, and forget `enable()`'s options."""
    enable(enabled=False)


def from_environment() -> None:
    with Console().guard("KERAS_GPUWATCH"):
        if options.flag():
            _hook_keras()


def watching_all() -> bool:
    return bool(options.flag()) if _enabled is None else _enabled


def _hook_keras() -> None:
    global _hooked
    if not _hooked:
        from keras_gpuwatch.backends.keras.imports import call_before_every_fit

        _hooked = True
        call_before_every_fit(_before_fit)


def _before_fit(callback_list: Any) -> None:
    if watching_all():
        with Console().guard("Watching"):
            from keras_gpuwatch.watch.attach import watch_fit

            watch_fit(callback_list=callback_list)
