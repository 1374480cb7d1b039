"""Finds the user's Keras, and reaches into fits that were given no callback of ours."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from keras_gpuwatch.console import Console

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


def call_before_every_fit(listener: Callable[[Any], None]) -> None:
    """Pass `listener` each fit's `CallbackList` as training begins, once Keras is imported.

    Every Keras calls that list's `on_train_begin`, also from a subclass's own `fit`, so `fit`
    itself and its arguments can be left alone.
    """
    from wrapt import register_post_import_hook

    def patch(keras: ModuleType) -> None:
        with Console().guard("Watching every fit"):
            list_class = keras.callbacks.CallbackList
            original = list_class.on_train_begin

            @functools.wraps(original)
            def on_train_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
                listener(self)
                return original(self, *args, **kwargs)

            list_class.on_train_begin = on_train_begin

    for name in ("keras", "tf_keras"):
        register_post_import_hook(patch, name)
