"""The memory that a model's tensors take, from their shapes. Nothing is allocated for that."""

from collections.abc import Iterable
from typing import Any

from keras_gpuwatch.backends.keras.layers import (
    every_layer,
    is_keras,
    optimizer_variables,
    weights_by_layer,
)
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.step import Shape, dtype_name, leaves, size_mib
from keras_gpuwatch.record.model import Activation, Memory

_LARGEST = 5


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


def activations(model: Any, batch: Shape) -> tuple[Activation, ...]:
    """The layers with the largest outputs, for a batch whose first tensor has this shape.

    One whose output's size cannot be worked out is left out.
    """
    sizes, known = [], _shapes_for(model, batch)
    for layer in every_layer(model):
        if not is_keras(layer, "Model", "InputLayer"):
            shapes = ((batch[0], *shape[1:]) for shape in _outputs(layer, known))
            outputs = (size_mib(shape, layer.compute_dtype) for shape in shapes)
            sizes.append(Activation(layer.name, sum(filter(None, outputs))))
    return tuple(sorted((one for one in sizes if one.mib), key=lambda one: -one.mib)[:_LARGEST])


def _shapes_for(model: Any, batch: Shape) -> dict[int, Shape]:
    """Follow the batch's shape through a model of one input. By the id of a symbolic tensor."""
    known: dict[int, Shape] = {}
    with ignoring(Exception):
        (first,) = model.inputs
        known[id(first)] = batch
    for layer in model.layers if known else ():
        with ignoring(Exception):
            given = [known.get(id(tensor), tuple(tensor.shape)) for tensor in leaves(layer.input)]
            shape = layer.compute_output_shape(given if len(given) > 1 else given[0])
            (output,) = leaves(layer.output)
            known[id(output)] = tuple(shape)
    return known


def _outputs(layer: Any, known: dict[int, Shape]) -> list[Shape]:
    """A layer of a subclassed model has no symbolic output, but Keras notes its input's shape."""
    with ignoring(Exception):
        return [known.get(id(tensor), tuple(tensor.shape)) for tensor in leaves(layer.output)]
    with ignoring(Exception):
        (shape,) = private(layer, "_build_shapes_dict").values()
        return [tuple(layer.compute_output_shape(shape))]
    return []


def _mib(variables: Iterable[Any]) -> float:
    return sum(size_mib(tuple(one.shape), dtype_name(one)) or 0.0 for one in variables)
