"""Describes one of Keras's objects by the values that its arguments resolved to."""

import copy
import inspect
import re
from typing import Any

from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.observation import Part

OPTIMIZERS = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2")

_CONFIGURED = ("Layer", "Operation", "Loss", "Metric", "Callback", *OPTIMIZERS)
# Arguments that choose a name, a draw, a kernel or what is printed, and never what is computed.
_INERT = frozenset(
    [
        "name",
        "seed",
        "verbose",
        "unroll",
        "use_cudnn",
        "implementation",
        "jit_compile",
        "is_legacy_optimizer",
        "batch_shape",
        "batch_input_shape",
        "input_length",
        "input_shape",
        "build_input_shape",
        "module",
        "registered_name",
        "shared_object_id",
        "loss_scale_factor",
    ]
)
# Arguments that hold code or other layers, which are described in their own right.
_ELSEWHERE = frozenset(
    [
        "function",
        "output_shape",
        "mask",
        "fn",
        "schedule",
        "layer",
        "backward_layer",
        "layers",
        "cell",
        "cells",
        "inner_optimizer",
    ]
)


def is_configured(value: Any) -> bool:
    return is_keras(value, *_CONFIGURED)


def is_variable(value: Any) -> bool:
    return is_keras(value, "Variable", "KerasVariable") or is_a(value, "tensorflow", "Variable")


def part_of(value: Any) -> Part:
    name = type(value).__name__
    if not is_configured(value):
        return Part("function", getattr(value, "__name__", str(value)))
    kind = _keras_class(value).__name__
    if function := getattr(value, "fn", None) or private(value, "_fn"):
        kind = name = getattr(function, "__name__", name)  # "mse" and its class are one loss
    draws = re.search("Random|Dropout|Noise|Mix|Augment", kind) is not None
    has_weights = is_keras(value, "Layer") and value.built and bool(value.trainable_weights)
    has_penalty = getattr(value, "activity_regularizer", None) is not None
    return Part(kind, name, config_of(value), draws or has_weights or has_penalty)


def config_of(value: Any) -> dict[str, str]:
    """Return the arguments of the nearest class of Keras's that `value` has."""
    if is_keras(value, "Model"):
        return {}
    config = _callback_config(value) if is_keras(value, "Callback") else _serialised_config(value)
    return {key: text_of(config[key]) for key in sorted(config.keys() - _INERT - _ELSEWHERE)}


def text_of(value: Any) -> str:
    """Return an argument as text that is the same in every run."""
    if isinstance(value, dict) and isinstance(value.get("config"), dict):
        return f"{value.get('class_name')}({text_of(value['config'])})"
    if isinstance(value, dict):
        keys = sorted(value.keys() - _INERT, key=str)
        return ", ".join(f"{key}={text_of(value[key])}" for key in keys)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(text_of, value))}]"
    if isinstance(value, float) or type(value).__name__ == "float32":
        return f"{value:.6g}"
    return str(value).partition(" at 0x")[0]


def _keras_class(value: Any) -> Any:
    return next(base for base in type(value).__mro__ if is_keras_own(base))


def _serialised_config(value: Any) -> dict[str, Any]:
    config = {}
    with ignoring(Exception):  # an argument may be one that Keras cannot serialise
        config = _keras_class(value).get_config(value)
    if _keras_class(value).__name__ == "Layer":  # its own arguments are among its attributes
        config = {key: config.get(key) for key in ("trainable", "activity_regularizer")}
    if is_keras(value, "Layer") and not is_keras(value, "Metric"):
        config["dtype"] = value.dtype_policy.name
    elif is_keras(value, "Loss"):
        reduction = str(config.get("reduction"))
        config["reduction"] = reduction.replace("auto", "sum_over_batch_size")
        config.pop("dtype", None)
    return config


def _callback_config(callback: Any) -> dict[str, Any]:
    names = inspect.signature(_keras_class(callback).__init__).parameters
    config = {name: vars(callback)[name] for name in names if name in vars(callback)}
    config = {name: value for name, value in config.items() if not callable(value)}
    if "min_delta" in config:  # Keras gives it the sign of the mode
        config["min_delta"] = abs(config["min_delta"])
    if "initial_value_threshold" in names:
        best = vars(callback).get("best")
        config["initial_value_threshold"] = best if best and abs(best) < float("inf") else None
    if "mode" in names:
        config["mode"] = _mode(callback)
    return config


def _mode(callback: Any) -> str:
    """Return "min" or "max", as Keras resolves "auto". It needs the callback to have a model."""
    twin = copy.copy(callback)
    with ignoring(Exception):
        if getattr(twin, "monitor_op", None) is None:
            private(twin, "_set_monitor_op")()
        return "min" if twin.monitor_op(0.0, 1e9) else "max"
    return str(getattr(callback, "mode", "auto"))
