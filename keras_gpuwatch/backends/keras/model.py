"""Plain facts about a model, on either Keras."""

import importlib
from types import ModuleType
from typing import Any

from keras_gpuwatch.backends.keras.imports import import_keras
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.measure.step import leaves


def keras_of(model: Any) -> ModuleType:
    """The Keras that a model is from: a program may have imported `tf_keras` and Keras 3."""
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    name = next((package for package in packages if package in ("keras", "tf_keras")), None)
    return importlib.import_module(name) if name else import_keras()


def is_keras2(model: Any) -> bool:
    return str(keras_of(model).__version__).startswith("2.")


def is_jit_compiled(model: Any) -> bool:
    """Whether the model's `jit_compile` is on.

    Keras 2.10 and 2.11 have only the private name.
    """
    return bool(private(model, "jit_compile", "_jit_compile"))


def last_layers(model: Any) -> list[Any]:
    """Return the layers that make the model's outputs, or else its last one."""
    outputs = leaves(getattr(model, "outputs", None) or ())
    named = [history[0] for output in outputs if (history := private(output, "_keras_history"))]
    return named or model.layers[-1:]
