"""Finds the user's Keras, and reaches into calls that were given no callback of ours."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.console import Console

if TYPE_CHECKING:
    from keras_gpuwatch.record.report import CallKind

MISSING_FRAMEWORK = (
    "keras-gpuwatch needs Keras and a framework. Install one with an extra: "
    "keras-gpuwatch[tensorflow], keras-gpuwatch[jax] or keras-gpuwatch[torch]. "
    "For the last two, also set KERAS_BACKEND."
)


def import_keras() -> ModuleType:
    """Return the Keras that the program uses, or raise an `ImportError` that names the extras."""
    legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True") or (
        "tf_keras" in sys.modules and "keras" not in sys.modules
    )
    try:
        return importlib.import_module("tf_keras" if legacy else "keras")
    except ModuleNotFoundError as error:
        raise ImportError(f"{MISSING_FRAMEWORK} ({error})") from error


def patch_keras(
    around_call: Callable[..., Any], on_begin: Callable[["CallKind", Any], Any]
) -> None:
    """Once Keras is imported, send every `fit`, `evaluate` and `predict` through `around_call`.

    Args:
        around_call: Takes the kind, Keras's own method, the model, the arguments and the keywords.
        on_begin: Takes the kind and the `CallbackList`, before its first hook, and returns the
            list to run that on. A subclass's own `fit` gets only this far.
    """

    def patch_kind(keras: ModuleType, kind: "CallKind", mode: str) -> None:
        list_class = keras.callbacks.CallbackList
        name = f"on_{mode}_begin"
        method = getattr(keras.Model, kind)
        hook = getattr(list_class, name)

        @functools.wraps(method)
        def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
            return around_call(kind, method, self, args, kwargs)

        @functools.wraps(hook)
        def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            return hook(on_begin(kind, self), *args, **kwargs)

        setattr(keras.Model, kind, watched)
        setattr(list_class, name, begin)

    def patch(keras: ModuleType) -> None:
        with Console().guard("Watching every fit"):
            from keras_gpuwatch.backends.keras.call import MODES

            for kind, mode in MODES.items():
                patch_kind(keras, kind, mode)

    for name in ("keras", "tf_keras"):
        after_import(name, patch)
