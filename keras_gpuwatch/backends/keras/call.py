"""What can be learned about a running `fit` from its frame, its model and its callbacks."""

import gc
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from keras_gpuwatch.backends.keras.callback_timer import is_empty_hook

_ARGUMENTS = ("x", "steps_per_epoch", "validation_freq", "workers", "use_multiprocessing")
_ITERATORS = ("epoch_iterator", "data_handler")  # Keras 3's and Keras 2's
_PROFILER_NAMES = frozenset(["profiler", "start_trace", "profiler_v2"])


@dataclass(frozen=True)
class FitCall:
    callback_list: Any  # None where the hooks are called by something we don't recognise
    frame: FrameType | None  # `fit`'s own; it leaves the stack however the fit ends
    arguments: dict[str, Any]  # and the iterator that it made of them
    end_shows: bool  # whether this Python marks the frame as `has_ended` expects

    def has_ended(self) -> bool:
        """Whether `fit` has returned or raised. For any thread.

        CPython hands a frame to the garbage collector only when its function ends. Searching the
        stack instead can crash (see `system/stacks.py`), and misses a suspended greenlet.
        """
        return self.end_shows and gc.is_tracked(self.frame)

    @property
    def is_stock(self) -> bool:
        """Whether the loop is Keras's own, so that we know where it fetches."""
        return _is_keras(self.frame.f_globals.get("__name__") if self.frame else None)


def evaluates_as_stock(model: Any) -> bool:
    return _is_keras(getattr(getattr(model, "evaluate", None), "__module__", None))


def _is_keras(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("keras", "tf_keras")


def find_fit(callback: Any, callback_list: Any = None) -> FitCall:
    """Look up the stack from `on_train_begin` for the list that holds `callback`, and for `fit`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "fit":
        if callback_list is None and frame.f_code.co_name == "on_train_begin":
            owner = frame.f_locals.get("self")
            members = vars(owner).get("callbacks") if hasattr(owner, "__dict__") else None
            if isinstance(members, list) and any(member is callback for member in members):
                callback_list = owner
        frame = frame.f_back
    known = frame.f_locals if frame else {}
    arguments = {name: known[name] for name in _ARGUMENTS + _ITERATORS if name in known}
    end_shows = frame is not None and not gc.is_tracked(frame)
    return FitCall(callback_list, frame, arguments, end_shows)


def model_of(callback_list: Any) -> Any:
    """Keras 3's `model` property would force a state sync on JAX."""
    fields = vars(callback_list)
    return fields.get("_model", fields.get("model"))


def is_keras2(callback_list: Any) -> bool:
    return hasattr(callback_list, "_supports_tf_logs")


def keras_waits_for_device(callback_list: Any) -> bool:
    """Whether Keras copies each step's logs to the host before it goes on."""
    return not is_keras2(callback_list) and not getattr(callback_list, "_async_train", False)


def draws_progress_bar(callback_list: Any) -> bool:
    return (getattr(callback_list, "params", None) or {}).get("verbose") in (1, "auto")


def sync_forced_by(callbacks: Iterable[Any]) -> tuple[str, ...]:
    """Name the callbacks whose batch-end hooks turn off Keras's asynchronous dispatch."""
    return tuple(
        type(callback).__name__
        for callback in callbacks
        if not getattr(callback, "async_safe", False)
        and type(callback).__name__ != "ProgbarLogger"  # Keras adds it after deciding
        and not is_empty_hook(callback, "on_train_batch_end")
    )


def plans_to_profile(callback: Any) -> bool:
    """Whether a callback has a `profile_batch`, or code of its own that mentions a profiler."""
    if getattr(callback, "_stop_batch", 0):
        return True
    members = list(vars(callback).values()) if hasattr(callback, "__dict__") else []
    for kind in type(callback).__mro__:
        if kind.__module__.partition(".")[0] not in ("keras", "tf_keras", "builtins"):
            members += vars(kind).values()
    codes = [member.__code__ for member in members if type(member).__name__ == "function"]
    return any(_PROFILER_NAMES & set(c.co_names) for c in codes if isinstance(c, CodeType))


def optimizer_steps(model: Any) -> int:
    """Batches that the optimizer has seen. `iterations` is divided under gradient accumulation."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    count = getattr(optimizer, "_iterations", None)
    # Keras 2's older optimizers create the variable when asked, and only then restore it.
    restoring = "iter" in getattr(optimizer, "_deferred_dependencies", ())
    if count is None and (restoring or not hasattr(optimizer, "_iterations")):
        count = getattr(optimizer, "iterations", None)
    return 0 if count is None else int(count.numpy())
