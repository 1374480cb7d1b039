"""Walks a Keras 2 or 3 model, a `torch.nn.Module` or a `tf.Module`, importing none of them."""

import collections
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.private import private, why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.devices import LayerNote, ModelTraits
from keras_gpuwatch.record.model import ModelParts, Sequences

Row = tuple[str, str, list[Any]]  # a layer's name, class and weights

_MAX_NOTES = 20
_AUGMENTING = ("Random", "RandAugment", "AugMix", "CutMix", "MixUp")
_ALONG_SEQUENCE = (
    "RNN",
    "Conv1D",
    "MultiHeadAttention",
    "GroupedQueryAttention",
    "Attention",
    "GlobalAveragePooling1D",
    "GlobalMaxPooling1D",
)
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
    return frozenset(
        base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(packages)
    )


def is_keras(value: Any, *class_names: str) -> bool:
    """Whether `value` is of one of these classes of either Keras, or of a subclass."""
    kind: type = type(value)
    return not _keras_bases(kind).isdisjoint(class_names)


def stored_value(variable: Any) -> Any:
    """The framework's tensor. Keras 3's public `value` would run the initializer if it has none."""
    if is_keras(variable, "Variable", "KerasVariable"):
        return private(variable, "_value")
    return variable


def weights_by_layer(model: Any) -> Iterator[Row]:
    """Yield each layer that has weights. A shared weight counts for the first that holds it."""
    seen: set[int] = set()
    for name, kind, weights in _rows(model):
        if fresh := [weight for weight in weights if id(weight) not in seen]:
            seen.update(map(id, fresh))
            yield name, kind, fresh


def _rows(model: Any) -> Iterator[Row]:
    if is_keras(model, "Layer"):
        yield from _keras_rows(model, model.name, "")
    elif hasattr(model, "named_modules"):
        for name, module in model.named_modules():
            kind = type(module).__name__
            yield name or kind, kind, list(module.parameters(recurse=False))
    elif hasattr(model, "submodules"):
        for module in sorted((*model.submodules, model), key=lambda part: len(part.submodules)):
            yield module.name, type(module).__name__, list(module.variables)


def _keras_rows(layer: Any, name: str, prefix: str) -> Iterator[Row]:
    if is_keras(layer, "Model"):
        for inner in layer.layers:
            yield from _keras_rows(inner, prefix + inner.name, f"{prefix}{inner.name}/")
        if not layer.built:  # Keras 2 refuses to list its weights
            return
    yield name, type(layer).__name__, layer.weights


def optimizer_variables(model: Any) -> list[Any]:
    variables = getattr(getattr(model, "optimizer", None), "variables", ())
    return list(variables() if callable(variables) else variables)  # a method in older Keras 2


def traits(model: Any, backend: str | None) -> ModelTraits | None:
    """Return what the rules need to know of a Keras model's layers, or None for any other."""
    if why_off(Feature.MODEL) or not is_keras(model, "Layer"):
        return None
    every = every_layer(model)
    # On JAX and torch, any mask rules cuDNN out, whatever the arguments are.
    masks = any(is_keras(layer, "Masking") or getattr(layer, "mask_zero", False) for layer in every)
    recurrent = [layer for layer in every if _recurrent_kind(layer)]
    off_cudnn = [
        LayerNote(layer.name, type(layer).__name__, arguments)
        for layer in recurrent
        if _has_cudnn_kernel(layer, backend, masks) and (arguments := _cudnn_obstacles(layer))
    ]
    without_xla = [
        LayerNote(layer.name, type(layer).__name__)
        for layer in every
        if not getattr(layer, "supports_jit", True) and not _recurrent_kind(layer)
    ]
    metrics = private(model, "_compile_metrics._user_metrics", "compiled_metrics._user_metrics")
    return ModelTraits(
        dtype_policy=_main_policy(every),
        recurrent_layers=len(recurrent),
        off_cudnn=tuple(off_cudnn[:_MAX_NOTES]),
        without_xla=tuple(without_xla[:_MAX_NOTES]),
        augmenting=_holding(model, augments),
        own_layers=_holding(model, is_users_code),
        own_metrics=tuple(map(_name, filter(is_users_code, leaves(metrics))))[:_MAX_NOTES],
        own_loss=any(map(is_users_code, leaves(getattr(model, "loss", None)))),
        under_strategy=is_under_strategy(model),
        xla_is_refused=_refuses_xla_for_any_model(),
    )


def _refuses_xla_for_any_model() -> bool:
    """Whether Keras would turn XLA off even for an empty model.

    Keras 3 does so under op determinism and on Apple's GPUs.
    """
    supports = private(sys.modules.get("keras.src.trainers.trainer"), "model_supports_jit")
    return supports is not None and not supports(SimpleNamespace(_flatten_layers=tuple))


def is_under_strategy(model: Any) -> bool:
    return private(model, "_distribute_strategy", "_distribution_strategy") is not None


def parts(model: Any, frozen: tuple[str, ...] = ()) -> ModelParts | None:
    """Return the names by which a capture's ops can be traced to the parts of a Keras model."""
    if why_off(Feature.MODEL) or not is_keras(model, "Model"):
        return None
    losses = private(model, "compiled_loss._losses") or ()  # Keras 2 scopes each by its name
    return ModelParts(
        model.name,
        {layer.name: type(layer).__name__ for layer in model.layers},
        optimizer=private(getattr(model, "optimizer", None), "name", "_name"),
        losses=tuple(_name(loss) for loss in leaves(losses) if loss is not None),
        stock_step=is_keras_own(model.train_step),
        frozen=frozen,
    )


def sequences(model: Any) -> Sequences | None:
    """Return how the model takes sequences, or None if no layer works along one."""
    if why_off(Feature.MODEL) or not is_keras(model, "Model"):
        return None
    every = every_layer(model)
    tokens = [layer for layer in every if is_keras(layer, "Embedding")]
    flattened = any(is_keras(layer, "Flatten") for layer in every)
    works_along = any(is_keras(layer, *_ALONG_SEQUENCE) for layer in every)
    if not (works_along or (tokens and flattened)):
        return None
    masking = [layer for layer in every if is_keras(layer, "Masking")]
    starts = (made for layer, _, made in graph_nodes(model) if is_keras(layer, "InputLayer"))
    shapes = [tuple(made[0].shape) for made in starts]
    return Sequences(
        are_tokens=bool(tokens),
        masked=bool(masking) or any(layer.mask_zero for layer in tokens),
        pad_value=float(masking[0].mask_value) if masking else 0.0,
        fixed_length=any(shape[1] is not None for shape in shapes if shape[1:]),
        flattened=flattened,
        ignore_masks=tuple(
            dict.fromkeys(type(layer).__name__ for layer in every if _drops_mask(layer))
        ),
    )


def _drops_mask(layer: Any) -> bool:
    """Whether it mixes time steps, and says that it takes no mask."""
    mixes = is_keras(layer, *_ALONG_SEQUENCE, "Flatten", "SeparableConv1D", "MaxPooling1D")
    return mixes and not layer.supports_masking


def has_loops(model: Any) -> bool:
    return any(is_keras(layer, "RNN") for layer in every_layer(model))


def graph_nodes(model: Any) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each call of a layer or an op, in order, with its tensors. A subclassed model has none."""
    by_depth = private(private(model, "_functional") or model, "_nodes_by_depth") or {}
    for node in (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]):
        inputs = private(node, "keras_inputs", "input_tensors")
        yield private(node, "operation", "layer"), list(leaves(inputs)), list(leaves(node.outputs))


def timed_parts(model: Any) -> list[tuple[Any, str, str]]:
    """On torch: each object and method to mark in a capture, with the scope to give it."""
    if not is_keras(model, "Model") or model.jit_compile:  # that would compile again
        return []
    found = [(layer, "forward", f"{model.name}/{path}") for path, layer in timed_layers(model)]
    found += [(model, "compute_loss", "compile_loss"), (model, "compute_metrics", "metrics")]
    return [*found, (getattr(model, "optimizer", None), "apply", "optimizer")]


def timed_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the model's layers by path. A nested one that is partly frozen yields its own."""
    for layer in model.layers:
        is_divided = is_keras(layer, "Model") and not _is_frozen(layer)
        inner = list(timed_layers(layer)) if is_divided else []
        if any(_is_frozen(part) for _, part in inner):
            yield from ((f"{layer.name}/{path}", part) for path, part in inner)
        else:
            yield layer.name, layer


def _is_frozen(layer: Any) -> bool:
    if not layer.built:  # Keras 2 refuses to list its weights
        return False
    return not layer.trainable_weights and bool(layer.weights or not layer.trainable)


def every_layer(model: Any) -> list[Any]:
    """`model` and the layers inside it, at any depth."""
    flatten = private(model, "_flatten_layers")
    return list(flatten()) if flatten else []


def _holding(model: Any, test: Callable[[Any], bool]) -> tuple[str, ...]:
    """Return the names of the model's own layers that pass `test`, or hold one that does."""
    own = getattr(model, "layers", ())
    return tuple(layer.name for layer in own if any(map(test, every_layer(layer))))[:_MAX_NOTES]


def augments(layer: Any) -> bool:
    kind: type = type(layer)
    return any(name.startswith(_AUGMENTING) for name in _keras_bases(kind))


def is_users_code(part: Any) -> bool:
    if not callable(part):
        return False
    if is_keras(part, "Lambda"):
        return True
    return not is_keras_own(part if inspect.isroutine(part) else type(part))


def _name(part: Any) -> str:
    return str(getattr(part, "name", None) or getattr(part, "__name__", type(part).__name__))


def _main_policy(every: list[Any]) -> str | None:
    """Return the name of the dtype policy that most trainable parameters are under."""
    parameters: collections.Counter[str] = collections.Counter()
    for layer in every:
        own = private(layer, "_trainable_variables", "_trainable_weights") or ()
        for weight in own:
            shape = getattr(weight, "shape", ())
            parameters[layer.dtype_policy.name] += math.prod(int(length or 0) for length in shape)
    return parameters.most_common(1)[0][0] if parameters else None


def _recurrent_kind(layer: Any) -> str | None:
    cell = layer.cell if is_keras(layer, "RNN") else None
    return next((kind for kind in ("LSTM", "GRU") if is_keras(cell, f"{kind}Cell")), None)


def _has_cudnn_kernel(layer: Any, backend: str | None, masks: bool) -> bool:
    """Whether other arguments would help: on JAX and torch, that depends on the Keras release."""
    if backend == "tensorflow":
        return True
    version = getattr(sys.modules.get("keras"), "__version__", "2.0")
    release = tuple(map(int, version.split(".")[:2]))
    if masks or (backend == "torch" and (3, 10) <= release <= (3, 14)):  # those always fall back
        return False
    name = str(_recurrent_kind(layer)).lower()
    kernel = getattr(sys.modules.get(f"keras.src.backend.{backend}.rnn"), name, None)
    if kernel is None or (backend, name) == ("jax", "gru"):
        return False
    return "kernel" in inspect.signature(kernel).parameters  # a stub takes only *args


def _cudnn_obstacles(layer: Any) -> tuple[str, ...]:
    """Return the arguments that keep a recurrent layer off cuDNN, as code."""
    if not is_keras(layer, "LSTM", "GRU"):
        # The layer could not stand in for a cell of the user's own.
        return (f"cell={type(layer.cell).__name__}",) if is_keras_own(type(layer.cell)) else ()
    found = ["use_cudnn=False"] if getattr(layer, "use_cudnn", True) is False else []
    for argument, needed in _CUDNN_NEEDS.items():
        value = getattr(layer, argument, needed)
        if callable(value):
            value = getattr(value, "__name__", type(value).__name__)
        if value != needed:
            found.append(f"{argument}={value!r}")
    return tuple(found)
