"""The memory that a model's tensors take, from their shapes. Nothing is allocated for that."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from keras_gpuwatch.backends import errors
from keras_gpuwatch.backends.adapter import is_keras_own
from keras_gpuwatch.backends.keras.layers import (
    graph_nodes,
    is_keras,
    optimizer_variables,
    weights_by_layer,
)
from keras_gpuwatch.backends.private import private, why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.step import Shape, dtype_name, leaves, size_mib
from keras_gpuwatch.record.model import Activation, Memory

_LARGEST = 5
_ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention", "Attention", "AdditiveAttention")


def state_memory(model: Any, trains: bool) -> Memory:
    weights = [weight for _, _, own in weights_by_layer(model) for weight in own]
    if not weights:
        return Memory()
    if not trains:
        return Memory(_mib(weights), 0.0, 0.0)
    trained = getattr(model, "trainable_weights", None)
    if trained is None:
        trained = [w for w in weights if private(w, "trainable", "requires_grad")]
    state = optimizer_variables(model)
    return Memory(_mib(weights), _mib(trained), _mib(state) if state else None)


def activations(model: Any, batch: Shape, error: BaseException) -> tuple[Activation, ...]:
    """The largest tensors, for a batch whose first has this shape and that raised `error`.

    One whose size cannot be worked out is left out.
    """
    if why_off(Feature.MODEL) or not is_keras(model, "Layer"):
        return ()
    tensors = _Tensors(batch[0])
    tensors.follow(model, [batch], _built_for(model)[:1] or [(None,)])
    # Some kernels never hold an attention's scores whole. Only a request of their size shows it.
    asked_mib, found = errors.asked_mib(error) or 0.0, tensors.found
    found = [one for one in found if one.kind != "scores" or one.mib <= 1.01 * asked_mib]
    if failed := _failed(model, batch, error, found):
        found = [one for one in found if (one.layer, one.kind) != (failed.layer, failed.kind)]
        found.insert(0, failed)
    return tuple(sorted((one for one in found if one.mib), key=lambda one: -one.mib)[:_LARGEST])


def _failed(
    model: Any, batch: Shape, error: BaseException, known: list[Activation]
) -> Activation | None:
    """The tensor in the error: a layer's weights, or else one of the layer that was running."""
    shape, mib = errors.asked_shape(error), errors.asked_mib(error)
    if not shape or not mib:
        return None
    for name, _, weights in weights_by_layer(model) if shape[0] != batch[0] else ():
        if any(tuple(weight.shape) == shape for weight in weights):
            return Activation(name, mib, "weights", shape, failed=True)
    owner = model
    for scope in errors.scopes(error)[1:]:
        named = {layer.name: layer for layer in _own_layers(owner)}
        owner = named.get(scope) or named.get(re.sub(r"_\d+$", "", scope)) or owner
    if owner is model:
        return None
    square = len(shape) > 2 and shape[-1] == shape[-2] and is_keras(owner, *_ATTENTION)
    alike = (one for one in known if one.layer == owner.name and math.isclose(one.mib, mib))
    kind = next(alike, Activation("", 0.0, "scores" if square else "inner")).kind
    return Activation(owner.name, mib, kind, shape, failed=True)


class _Tensors:
    """Follows a batch's shape through a model, without calling it."""

    def __init__(self, batch_size: int | None) -> None:
        self.found: list[Activation] = []
        self._batch_size = batch_size

    def follow(self, layer: Any, given: list[Shape], built: list[Shape]) -> list[Shape]:
        """Return the shapes that `layer` makes of `given`, or none. It was built for `built`."""
        graph = private(layer, "_functional") or layer
        if private(graph, "_nodes_by_depth"):
            return self._follow_graph(graph, given)
        if is_keras(layer, *_ATTENTION):
            heads = private(layer, "num_heads", "_num_heads", "num_query_heads") or 1
            shape = (given[0][0], heads, *given[0][1:-1], *given[min(1, len(given) - 1)][1:-1])
            self._add(layer, shape, "scores")
        else:
            # Its own layers know only what they were built for. Where that left a length open,
            # theirs is a guess, which only the error can bear out, and only for scores.
            for inner in _own_layers(layer):
                if shapes := [_opened(shape, built[0]) for shape in _built_for(inner)]:
                    now = [_resized(shape, built[0], given[0]) for shape in shapes]
                    outputs = self.follow(inner, now, shapes)
                    for shape in outputs if None not in shapes[0][1:] else ():
                        self._add(inner, shape, "output")
        with ignoring(Exception):
            if not is_keras(layer, "Model"):
                return [tuple(layer.compute_output_shape(given if given[1:] else given[0]))]
        return []

    def _follow_graph(self, graph: Any, given: list[Shape]) -> list[Shape]:
        pairs = zip(graph.inputs, given, strict=False) if len(graph.inputs) == len(given) else ()
        known = {id(tensor): shape for tensor, shape in pairs}

        def shapes(tensors: Any) -> list[Shape]:
            return [known.get(id(t)) or (self._batch_size, *t.shape[1:]) for t in leaves(tensors)]

        for layer, inputs, outputs in graph_nodes(graph):
            if is_keras(layer, "InputLayer"):
                continue
            with ignoring(Exception):
                now, built = shapes(inputs), [tuple(tensor.shape) for tensor in inputs]
                made = self.follow(layer, now, built)
                if len(made) != len(outputs) and is_keras_own(type(layer)):  # as in `x + y`
                    made = [_resized(tuple(one.shape), built[0], now[0]) for one in outputs]
                known.update(zip(map(id, outputs), made, strict=True))
            with ignoring(Exception):
                if not is_keras(layer, "Model"):
                    self._add(layer, shapes(outputs)[0], "output")
        return shapes(graph.outputs)

    def _add(self, layer: Any, shape: Shape, kind: Literal["output", "scores"]) -> None:
        with ignoring(Exception):  # an op has no type of its own
            mib = size_mib(shape, layer.compute_dtype) or 0.0
            self.found.append(Activation(layer.name, mib, kind, tuple(shape)))


def _own_layers(layer: Any) -> list[Any]:
    """Those that the user put there. What a layer of Keras's is made of is its own affair."""
    if is_keras_own(type(layer)) and not is_keras(layer, "Model"):
        return []
    flatten = private(layer, "_flatten_layers")
    return list(flatten(include_self=False, recursive=False)) if flatten else []


def _built_for(layer: Any) -> list[Shape]:
    shapes = (private(layer, "_build_shapes_dict") or {}).values()
    return [s for s in shapes if isinstance(s, tuple) and s and not isinstance(s[0], tuple | list)]


def _opened(shape: Shape, outer: Shape) -> Shape:
    """On torch, Keras builds inner layers with a made-up number for a length that is open."""
    return tuple(None if outer[axis : axis + 1] == (None,) else n for axis, n in enumerate(shape))


def _resized(shape: Shape, before: Shape, after: Shape) -> Shape:
    """Return `shape` with each length that it shares with `before` as it is in `after`."""
    changes = {(axis, old): new for axis, (old, new) in enumerate(zip(before, after, strict=False))}
    return (after[0], *(changes.get((axis, n), n) for axis, n in enumerate(shape) if axis))


def _mib(variables: Iterable[Any]) -> float:
    return sum(size_mib(tuple(one.shape), dtype_name(one)) or 0.0 for one in variables)
