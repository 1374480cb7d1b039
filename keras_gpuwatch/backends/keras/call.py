"""What can be learned about a running `fit`, `evaluate` or `predict` from its frame."""

import gc
import numbers
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.places import in_framework
from keras_gpuwatch.backends.private import private, require
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.record.timing import Progress

MODES: dict[CallKind, str] = {"fit": "train", "evaluate": "test", "predict": "predict"}

_ARGUMENTS = frozenset(
    {"x", "val_x", "epochs", "steps", "steps_per_epoch", "validation_freq"}
    | {"workers", "use_multiprocessing", "use_cached_eval_dataset"}
    | {"epoch_iterator", "data_handler"}  # what Keras 3 and Keras 2 made of them
)


@dataclass(frozen=True)
class KerasCall:
    """A running call. It holds the model and the data, so only what ends with it may hold it."""

    kind: CallKind
    callback_list: Any  # None where the hooks are called by something we don't recognise
    frame: FrameType | None  # the call's own; None for a hand-written loop
    arguments: dict[str, Any]
    is_stock: bool  # whether the loop is Keras's own, so that we know where it fetches

    @property
    def is_validation(self) -> bool:
        return bool(self.arguments.get("use_cached_eval_dataset"))


class FrameEnd:
    """Tells any thread whether a function has returned or raised.

    CPython hands a frame to the garbage collector only when its function ends.
    """

    def __init__(self, frame: FrameType | None) -> None:
        self._frame = None if gc.is_tracked(frame) else frame

    def __call__(self) -> bool:
        return gc.is_tracked(self._frame)


def find_call(kind: CallKind, callback: Any, callback_list: Any = None) -> KerasCall:
    """Look up the stack, from the first hook, for the outermost list and for the call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != kind:
        if frame.f_code.co_name == f"on_{MODES[kind]}_begin":
            owner = frame.f_locals.get("self")
            inner = callback if callback_list is None else callback_list
            if any(member is inner for member in _own_members(owner)):
                callback_list = owner
        frame = frame.f_back
    known = frame.f_locals if frame else {}
    is_stock = frame is not None and in_framework(frame.f_code.co_filename)
    if is_stock and known.get("callbacks") is not callback_list:  # a loop inside a callback
        known = {}
        is_stock = False
    arguments = {name: known[name] for name in _ARGUMENTS if name in known}
    return KerasCall(kind, callback_list, frame, arguments, is_stock)


def list_being_made(frame: FrameType) -> Any:
    """Return the `CallbackList` that Keras's own `fit` is making, if `frame` is its method's."""
    constructor = frame.f_back
    maker = constructor.f_back if constructor else None
    if maker is None or maker.f_code.co_name != "fit":
        return None
    is_keras = in_framework(maker.f_code.co_filename) and in_framework(frame.f_code.co_filename)
    if is_keras and type(owner := frame.f_locals.get("self")).__name__ == "CallbackList":
        return owner
    return None


def plan_of(call: KerasCall) -> Progress | None:
    """Return what the call means to do, where Keras's own loop will do it."""
    params = getattr(call.callback_list, "params", None) or {}
    epochs, steps = params.get("epochs"), params.get("steps")
    if not call.is_stock or not isinstance(epochs, numbers.Integral):
        return None
    is_known = isinstance(steps, numbers.Integral) and int(steps) > 0
    return Progress(
        planned_epochs=int(epochs),
        planned_epoch_steps=int(params["steps"]) if is_known else None,
        validates=call.arguments.get("val_x") is not None,
    )


def is_for_validation(keywords: dict[str, Any]) -> bool:
    """Whether these are the keywords with which `fit` calls `evaluate`."""
    return bool(keywords.get("_use_cached_eval_dataset"))


def running_callback(stack: Iterable[FrameType]) -> tuple[str | None, str | None]:
    """The class of the innermost callback that Keras is running on this stack, and the hook."""
    for frame in stack:
        hook = frame.f_code.co_name.lstrip("_")
        if hook.startswith("on_") and in_framework(frame.f_code.co_filename):
            if (callback := frame.f_locals.get("callback")) is not None:
                return type(callback).__name__, hook
        elif hook in MODES and in_framework(frame.f_code.co_filename):
            break
    return None, None


def weight_shapes(model: Any) -> int:
    """A hash that is the same for two models that were built alike."""
    return hash(tuple(tuple(weight.shape) for weight in getattr(model, "weights", ())))


def members_of(callback_list: Any) -> Iterator[Any]:
    """The callbacks in a list, and in any lists inside it."""
    for member in _own_members(callback_list):
        if type(member).__name__ == "CallbackList":
            yield from members_of(member)
        else:
            yield member


def _own_members(owner: Any) -> list[Any]:
    members = getattr(owner, "__dict__", {}).get("callbacks")
    return members if isinstance(members, list) else []


def model_of(callback_list: Any) -> Any:
    """Return the model of a list's callbacks.

    Keras 3's `model` property would force a state sync on JAX.
    """
    return private(callback_list, "model" if is_keras2_list(callback_list) else "_model")


def is_keras2_list(callback_list: Any) -> bool:
    return private(callback_list, "_supports_tf_logs") is not None


def keras_waits_for_device(callback_list: Any, kind: CallKind) -> bool:
    """Whether Keras copies each step's logs to the host before it goes on."""
    if is_keras2_list(callback_list) or kind == "predict":
        return False
    return not private(callback_list, f"_async_{MODES[kind]}")


def draws_progress_bar(callback_list: Any) -> bool:
    return (getattr(callback_list, "params", None) or {}).get("verbose") in (1, "auto")


def planned_steps(callback_list: Any) -> int | None:
    """Return the steps of all of a call's epochs, or None where Keras does not know them."""
    params = getattr(callback_list, "params", None) or {}
    if not params.get("steps"):
        return None
    steps: int = params["steps"] * params.get("epochs", 1)
    return steps


def has_hook(callback: Any, hook: str) -> bool:
    """Whether a callback overrides the hook, or the older name that Keras calls from it."""
    names = (hook, hook.replace("train_batch", "batch"))
    methods = (getattr(callback, name, None) for name in names)
    return any(method and not _is_empty_hook(method) for method in methods)


def _is_empty_hook(method: Any) -> bool:
    """Whether a method is that of Keras's base class, which does nothing."""
    return is_keras_own(method) and getattr(method, "__qualname__", "").startswith("Callback.")


def with_batch_hooks(callbacks: Iterable[Any], *hooks: str) -> list[Any]:
    return [
        callback
        for callback in callbacks
        if type(callback).__name__ != "ProgbarLogger"  # Keras allows for its own
        and any(has_hook(callback, hook) for hook in hooks)
    ]


def reads_validation(callback: Any) -> bool:
    """Whether a callback may act on `val_` figures. One of the user's own may do anything."""
    if isinstance(monitor := getattr(callback, "monitor", None), str):
        return monitor.startswith("val")
    name = type(callback).__name__
    is_known = is_keras_own(type(callback)) and name != "LambdaCallback"
    return not is_known and not is_keras_own(getattr(callback, "on_epoch_end", None))


def plans_to_profile(callback: Any) -> bool:
    """Whether it is a `TensorBoard` callback with a `profile_batch`."""
    return bool(private(callback, "_stop_batch"))


def optimizer_steps(model: Any) -> int:
    """Batches that the optimizer has seen. `iterations` is divided under gradient accumulation."""
    require(Feature.STEP_AXIS)
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    count = private(optimizer, "_iterations")
    # Keras 2's older optimizers create the variable when asked, and only then restore it.
    is_older = private(optimizer, "_hyper") is not None
    restoring = "iter" in (private(optimizer, "_deferred_dependencies") or ())
    if count is None and (restoring or not is_older):
        count = getattr(optimizer, "iterations", None)
    return 0 if count is None else int(count.numpy())
