"""Finds the part of a model whose output depends on the sample alone, and never on the step."""

from typing import Any, NamedTuple

from keras_gpuwatch.backends.keras.layers import (
    augments,
    every_layer,
    graph_nodes,
    is_keras,
    is_users_code,
)
from keras_gpuwatch.backends.private import why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.measure.step import dtype_name, leaves, size_mib
from keras_gpuwatch.record.model import FrozenPart

_NOISY = ("Dropout", "GaussianDropout", "AlphaDropout", "GaussianNoise")
_DRAWS = ("rand", "dropout", "noise", "seed")


def frozen_part(model: Any) -> FrozenPart | None:
    """Return the layers whose output never changes for a sample, and where they end.

    The result is None if they have no weights, or if the model's order cannot be read.
    """
    if why_off(Feature.MODEL):
        return None
    if not is_keras(model, "Model") or not model.built or not model.non_trainable_weights:
        return None
    walk = _Walk()
    walk.through(model, "")
    layers = {path: layer for path, layer in walk.fixed.items() if path not in walk.changing}
    if not any(layer.weights for layer in layers.values()):
        return None
    ends = list(walk.ends.values())
    sizes = [size_mib(tuple(end.tensor.shape[1:]), dtype_name(end.tensor)) for end in ends]
    has_single_end = len(ends) == 1 and not walk.passes_input_on
    return FrozenPart(
        tuple(layers),
        tuple(end.path for end in ends),
        ends[0].code if has_single_end else None,
        None if None in sizes else sum(filter(None, sizes)),
    )


class _End(NamedTuple):
    """A fixed tensor that the rest of the model reads."""

    tensor: Any
    path: str  # of the layer that makes it
    code: str | None  # that gets it from the model


class _Walk:
    """Sorts a model's layers into the fixed and the changing ones."""

    def __init__(self) -> None:
        self.fixed: dict[str, Any] = {}  # layers by path
        self.changing: set[str] = set()  # a shared layer can be both
        self.ends: dict[int, _End] = {}  # by the tensor's id
        self.passes_input_on = False

    def through(self, model: Any, prefix: str) -> None:
        """Follow a model whose own inputs are fixed."""
        makers: dict[int, Any] = {}
        for layer, inputs, outputs in graph_nodes(model):
            path = prefix + layer.name
            fed = all(id(tensor) in makers for tensor in inputs)  # by fixed tensors alone
            if is_keras(layer, "InputLayer") or (fed and _is_fixed(layer)):
                makers.update(dict.fromkeys(map(id, outputs), layer))
                if is_keras(layer, "Layer") and not is_keras(layer, "InputLayer"):
                    self.fixed[path] = layer
                continue
            self.changing.add(path)
            known = len(self.fixed)
            if fed and is_keras(layer, "Model"):
                self.through(layer, f"{path}/")
            if len(self.fixed) == known:  # or the fixed part goes on inside that model
                for tensor in inputs:
                    self._end_at(tensor, makers.get(id(tensor)), layer, prefix)

    def _end_at(self, tensor: Any, maker: Any, reader: Any, prefix: str) -> None:
        """Note that a changing layer reads `tensor`. `maker` is its layer, if that is fixed."""
        if maker is None or is_keras(maker, "InputLayer"):
            self.passes_input_on |= maker is not None and not prefix
            return
        # A nested model's own `input` and `output` lead into another graph.
        code = None if prefix else _code_for(tensor, maker, reader)
        self.ends[id(tensor)] = _End(tensor, prefix + maker.name, code)


def _code_for(tensor: Any, maker: Any, reader: Any) -> str | None:
    """Return the code that gets `tensor` from the model, by either of the layers at its ends."""
    for layer, side in ((maker, "output"), (reader, "input")):
        if is_keras(layer, "Layer") and _first_call_has(layer, side, tensor):
            return f'.get_layer("{layer.name}").{side}'
    return None


def _first_call_has(layer: Any, side: str, tensor: Any) -> bool:
    found = list(leaves(getattr(layer, side, None)))
    return len(found) == 1 and found[0] is tensor


def _is_fixed(layer: Any) -> bool:
    if not is_keras(layer, "Layer"):  # an op, as in `x / 255`
        return True
    return not layer.trainable_weights and not any(map(_varies, every_layer(layer)))


def _varies(layer: Any) -> bool:
    """Whether a layer may give another output for the same input."""
    if is_keras(layer, *_NOISY):
        return bool(getattr(layer, "rate", 1))
    if is_users_code(layer) and any(word in _names_in(layer) for word in _DRAWS):
        return True
    rates = (getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout"))
    keeps_state = is_keras(layer, "BatchNormalization") and layer.trainable
    keeps_state = keeps_state or getattr(layer, "stateful", False)
    return keeps_state or augments(layer) or any(type(rate) is float and rate for rate in rates)


def _names_in(layer: Any) -> str:
    """All that the code of the user's own layer names. A draw inside a helper is not seen."""
    is_lambda = is_keras(layer, "Lambda")
    functions = [layer.function] if is_lambda else vars(type(layer)).values()
    codes = (
        getattr(getattr(function, "__wrapped__", function), "__code__", None)
        for function in functions
    )
    return " ".join(name for code in codes if code for name in code.co_names).lower()
