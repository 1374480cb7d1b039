"""Walks a Keras 2 or 3 model, a `torch.nn.Module` or a `tf.Module`, importing none of them."""

import collections
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.record.devices import LayerNote, ModelTraits

Row = tuple[str, str, list[Any]]  # a layer's name, class and weights

_MAX_NOTES = 20
_CUDNN_NEEDS = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0,
    "unroll": False,
    "use_bias": True,
    "reset_after": True,
}


@functools.lru_cache(maxsize=256)
def _keras_bases(kind: type) -> frozenset[str]:
    packages = ("keras.", "tf_keras.", "tensorflow.python.keras.")
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.startswith(packages))


def _is_keras(value: Any, *class_names: str) -> bool:
    kind: type = type(value)
    return not _keras_bases(kind).isdisjoint(class_names)


def stored_value(variable: Any) -> Any:
    """The framework's tensor. Keras 3's public `value` would run the initializer if it has none."""
    return variable._value if _is_keras(variable, "Variable", "KerasVariable") else variable


def weights_by_layer(model: Any) -> Iterator[Row]:
    """Yield each layer that has weights. A shared weight counts for the first that holds it."""
    seen: set[int] = set()
    for name, kind, weights in _rows(model):
        if fresh := [weight for weight in weights if id(weight) not in seen]:
            seen.update(map(id, fresh))
            yield name, kind, fresh


def _rows(model: Any) -> Iterator[Row]:
    if _is_keras(model, "Layer"):
        yield from _keras_rows(model, model.name, "")
    elif hasattr(model, "named_modules"):
        for name, module in model.named_modules():
            kind = type(module).__name__
            yield name or kind, kind, list(module.parameters(recurse=False))
    elif hasattr(model, "submodules"):
        for module in sorted((*model.submodules, model), key=lambda m: len(m.submodules)):
            yield module.name, type(module).__name__, list(module.variables)


def _keras_rows(layer: Any, name: str, prefix: str) -> Iterator[Row]:
    if _is_keras(layer, "Model"):
        for inner in layer.layers:
            yield from _keras_rows(inner, prefix + inner.name, f"{prefix}{inner.name}/")
        if not layer.built:  # Keras 2 refuses to list its weights
            return
    yield name, type(layer).__name__, layer.weights


def optimizer_variables(model: Any) -> list[Any]:
    variables = getattr(getattr(model, "optimizer", None), "variables", ())
    return list(variables() if callable(variables) else variables)  # a method in older Keras 2


def traits(model: Any, backend: str | None) -> ModelTraits | None:
    if not _is_keras(model, "Layer"):
        return None
    every = list(model._flatten_layers())
    recurrent = [layer for layer in every if _recurrent_kind(layer)]
    off_cudnn = [
        LayerNote(layer.name, type(layer).__name__, arguments)
        for layer in recurrent
        if _has_cudnn_kernel(layer, backend) and (arguments := _cudnn_obstacles(layer))
    ]
    without_xla = [
        LayerNote(layer.name, type(layer).__name__)
        for layer in every
        if not getattr(layer, "supports_jit", True) and not _recurrent_kind(layer)
    ]
    return ModelTraits(
        dtype_policy=_main_policy(every),
        recurrent_layers=len(recurrent),
        off_cudnn=tuple(off_cudnn[:_MAX_NOTES]),
        without_xla=tuple(without_xla[:_MAX_NOTES]),
    )


def _main_policy(every: list[Any]) -> str | None:
    parameters: collections.Counter[str] = collections.Counter()
    for layer in every:
        own = vars(layer).get("_trainable_variables", vars(layer).get("_trainable_weights", ()))
        for weight in own:
            shape = getattr(weight, "shape", ())
            parameters[layer.dtype_policy.name] += math.prod(int(n or 0) for n in shape)
    return parameters.most_common(1)[0][0] if parameters else None


def _recurrent_kind(layer: Any) -> str | None:
    cell = layer.cell if _is_keras(layer, "RNN") else None
    return next((kind for kind in ("LSTM", "GRU") if _is_keras(cell, f"{kind}Cell")), None)


def _has_cudnn_kernel(layer: Any, backend: str | None) -> bool:
    """Whether other arguments would help: on JAX and torch, that depends on the Keras release."""
    if backend == "tensorflow":
        return True
    name = str(_recurrent_kind(layer)).lower()
    kernel = getattr(sys.modules.get(f"keras.src.backend.{backend}.rnn"), name, None)
    if kernel is None or (backend, name) == ("jax", "gru"):
        return False
    return "kernel" in inspect.signature(kernel).parameters  # a stub takes only *args


def _cudnn_obstacles(layer: Any) -> tuple[str, ...]:
    if not _is_keras(layer, "LSTM", "GRU"):
        return (f"cell={type(layer.cell).__name__}",)
    found = ["use_cudnn=False"] if getattr(layer, "use_cudnn", True) is False else []
    for argument, needed in _CUDNN_NEEDS.items():
        value = getattr(layer, argument, needed)
        if callable(value):
            value = getattr(value, "__name__", type(value).__name__)
        if value != needed:
            found.append(f"{argument}={value!r}")
    return tuple(found)
