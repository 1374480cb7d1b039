"""Finds the part of a model whose output depends on the sample alone, and never on the step."""

from typing import Any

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
    """None where it has no weights, or where the model is a class whose order cannot be read."""
    if why_off(Feature.MODEL):
        return None
    if not is_keras(model, "Model") or not model.built or not model.non_trainable_weights:
        return None
    walk = _Walk()
    walk.through(model, "")
    layers = {path: layer for path, layer in walk.fixed.items() if path not in walk.changing}
    if not any(layer.weights for layer in layers.values()):
        return None
    sizes = [size_mib(tuple(one.shape[1:]), dtype_name(one)) for one, _, _ in walk.ends.values()]
    ends = [(path, code) for _, path, code in walk.ends.values()]
    return FrozenPart(
        tuple(layers),
        tuple(path for path, _ in ends),
        ends[0][1] if len(ends) == 1 and not walk.passes_input_on else None,
        None if None in sizes else sum(filter(None, sizes)),
    )


class _Walk:
    def __init__(self) -> None:
        self.fixed: dict[str, Any] = {}  # layers by path
        self.changing: set[str] = set()  # a shared layer can be both
        # The fixed tensors that the rest reads, with their layer's path and the code for them.
        self.ends: dict[int, tuple[Any, str, str | None]] = {}
        self.passes_input_on = False

    def through(self, model: Any, prefix: str) -> None:
        """Follow a model whose own inputs are fixed."""
        makers: dict[int, Any] = {}
        for layer, inputs, outputs in graph_nodes(model):
            path, fed = prefix + layer.name, all(id(one) in makers for one in inputs)
            if is_keras(layer, "InputLayer") or (fed and _is_fixed(layer)):
                makers.update(dict.fromkeys(map(id, outputs), layer))
                if is_keras(layer, "Layer") and not is_keras(layer, "InputLayer"):
                    self.fixed[path] = layer
                continue
            self.changing.add(path)
            known = len(self.fixed)
            if fed and is_keras(layer, "Model"):
                self.through(layer, f"{path}/")
            for tensor in inputs if len(self.fixed) == known else ():
                self._end_at(tensor, makers.get(id(tensor)), layer, prefix)

    def _end_at(self, tensor: Any, maker: Any, reader: Any, prefix: str) -> None:
        """A nested model's own `input` and `output` lead into another graph."""
        if maker is None or is_keras(maker, "InputLayer"):
            self.passes_input_on |= maker is not None and not prefix
            return
        sides = ((maker, "output"), (reader, "input")) if not prefix else ()
        codes = (
            f'.get_layer("{layer.name}").{side}'
            for layer, side in sides
            if is_keras(layer, "Layer") and _first_call_has(layer, side, tensor)
        )
        self.ends[id(tensor)] = tensor, prefix + maker.name, next(codes, None)


def _first_call_has(layer: Any, side: str, tensor: Any) -> bool:
    found = list(leaves(getattr(layer, side, None)))
    return len(found) == 1 and found[0] is tensor


def _is_fixed(layer: Any) -> bool:
    if not is_keras(layer, "Layer"):  # an op, as in `x / 255`
        return True
    return not layer.trainable_weights and not any(map(_varies, every_layer(layer)))


def _varies(layer: Any) -> bool:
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
    codes = (getattr(getattr(one, "__wrapped__", one), "__code__", None) for one in functions)
    return " ".join(name for code in codes if code for name in code.co_names).lower()
