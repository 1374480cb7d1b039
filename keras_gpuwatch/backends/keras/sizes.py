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
    """Return the sizes of a model's weights, their gradients and its optimizer's state."""
    weights = [weight for _, _, own in weights_by_layer(model) for weight in own]
    if not weights:
        return Memory()
    if not trains:
        return Memory(_mib(weights), 0.0, 0.0)
    trained = getattr(model, "trainable_weights", None)
    if trained is None:
        trained = [
            variable for variable in weights if private(variable, "trainable", "requires_grad")
        ]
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
    most_scores_mib = 1.01 * (errors.asked_mib(error) or 0.0)
    found = [
        tensor
        for tensor in tensors.found
        if tensor.kind != "scores" or tensor.mib <= most_scores_mib
    ]
    if failed := _failed(model, batch, error, found):
        found = [
            tensor for tensor in found if (tensor.layer, tensor.kind) != (failed.layer, failed.kind)
        ]
        found.insert(0, failed)
    sized = [tensor for tensor in found if tensor.mib]
    return tuple(sorted(sized, key=lambda tensor: -tensor.mib)[:_LARGEST])


def _failed(
    model: Any, batch: Shape, error: BaseException, known: list[Activation]
) -> Activation | None:
    """The tensor in the error: a layer's weights, or else one of the layer that was running."""
    shape, mib = errors.asked_shape(error), errors.asked_mib(error)
    if not shape or not mib:
        return None
    if shape[0] != batch[0]:
        for name, _, weights in weights_by_layer(model):
            if any(tuple(weight.shape) == shape for weight in weights):
                return Activation(name, mib, "weights", shape, failed=True)
    owner = model
    for scope in errors.scopes(error)[1:]:
        named = {layer.name: layer for layer in _own_layers(owner)}
        owner = named.get(scope) or named.get(re.sub(r"_\d+$", "", scope)) or owner
    if owner is model:
        return None
    for tensor in known:
        if tensor.layer == owner.name and math.isclose(tensor.mib, mib):
            return Activation(owner.name, mib, tensor.kind, shape, failed=True)
    are_scores = len(shape) > 2 and shape[-1] == shape[-2] and is_keras(owner, *_ATTENTION)
    return Activation(owner.name, mib, "scores" if are_scores else "inner", shape, failed=True)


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
            queries = given[0]
            values = given[1] if len(given) > 1 else queries
            self._add(layer, (queries[0], heads, *queries[1:-1], *values[1:-1]), "scores")
        else:
            self._follow_own_layers(layer, given, built)
        with ignoring(Exception):
            if not is_keras(layer, "Model"):
                return [tuple(layer.compute_output_shape(given if given[1:] else given[0]))]
        return []

    def _follow_own_layers(self, layer: Any, given: list[Shape], built: list[Shape]) -> None:
        """Follow the layers inside one that has no graph, by what they were built for.

        Where that left a length open, theirs is a guess, which only the error can bear out, and
        only for scores.
        """
        for inner in _own_layers(layer):
            if shapes := [_opened(shape, built[0]) for shape in _built_for(inner)]:
                now = [_resized(shape, built[0], given[0]) for shape in shapes]
                outputs = self.follow(inner, now, shapes)
                if None not in shapes[0][1:]:
                    for shape in outputs:
                        self._add(inner, shape, "output")

    def _follow_graph(self, graph: Any, given: list[Shape]) -> list[Shape]:
        """Follow each call in a functional model, and return the shapes of its outputs."""
        known: dict[int, Shape] = {}  # by the tensor's id
        if len(graph.inputs) == len(given):
            known.update(zip(map(id, graph.inputs), given, strict=True))

        def shapes(tensors: Any) -> list[Shape]:
            return [
                known.get(id(tensor)) or (self._batch_size, *tensor.shape[1:])
                for tensor in leaves(tensors)
            ]

        for layer, inputs, outputs in graph_nodes(graph):
            if is_keras(layer, "InputLayer"):
                continue
            with ignoring(Exception):
                now = shapes(inputs)
                built = [tuple(tensor.shape) for tensor in inputs]
                made = self.follow(layer, now, built)
                if len(made) != len(outputs) and is_keras_own(type(layer)):  # as in `x + y`
                    made = [_resized(tuple(output.shape), built[0], now[0]) for output in outputs]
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
    """Return the layers that the user put inside one, and none of those inside Keras's own."""
    if is_keras_own(type(layer)) and not is_keras(layer, "Model"):
        return []
    flatten = private(layer, "_flatten_layers")
    return list(flatten(include_self=False, recursive=False)) if flatten else []


def _built_for(layer: Any) -> list[Shape]:
    """Return the shapes of the plain tensors that a Keras 3 layer was built for."""
    shapes = (private(layer, "_build_shapes_dict") or {}).values()
    return [
        shape
        for shape in shapes
        if isinstance(shape, tuple) and shape and not isinstance(shape[0], tuple | list)
    ]


def _opened(shape: Shape, outer: Shape) -> Shape:
    """Return `shape` with each length open that is open in `outer`.

    On torch, Keras builds inner layers with a made-up number for a length that is open.
    """
    return tuple(
        None if outer[axis : axis + 1] == (None,) else length for axis, length in enumerate(shape)
    )


def _resized(shape: Shape, before: Shape, after: Shape) -> Shape:
    """Return `shape` with each length that it shares with `before` as it is in `after`."""
    changes = {(axis, old): new for axis, (old, new) in enumerate(zip(before, after, strict=False))}
    return (
        after[0],
        *(changes.get((axis, length), length) for axis, length in enumerate(shape) if axis),
    )


def _mib(variables: Iterable[Any]) -> float:
    return sum(
        size_mib(tuple(variable.shape), dtype_name(variable)) or 0.0 for variable in variables
    )
