"""Looks a capture's ops up in the graphs that Keras traced for a model."""

import inspect
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.places import with_place
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.origins import Origin, shapes_text, traced_at

_DEPTH = 6  # of the functions that Keras wraps around its step


class TracedOps:
    """Finds where an op was made. It only reads traces that exist, and makes none.

    Args:
        function: The model's train, test or predict function.
    """

    def __init__(self, function: Any) -> None:
        self._graphs = _graphs_under(function)

    def complete(self, scope: str, origin: Origin) -> Origin:
        """Return `origin` with the shapes and the stack of the op of that name, if there is one."""
        name = scope.removeprefix("StatefulPartitionedCall/")
        for graph in self._graphs:
            with ignoring(KeyError, ValueError):
                op = graph.get_operation_by_name(name)
                shapes = (tensor.shape.as_list() for tensor in op.inputs if tensor.shape.rank)
                stack = [(frame.filename, frame.lineno, frame.name) for frame in op.traceback]
                shape = origin.shape or shapes_text(shapes)
                origin = traced_at(origin._replace(shape=shape), reversed(stack))
                break
        return with_place(scope, origin)


def _graphs_under(function: Any) -> list[Any]:
    """Return the graphs traced for a function, and for those that it wraps.

    The innermost function's come first, as that is the step itself.
    """
    graphs: list[Any] = []
    level = [function]
    for _ in range(_DEPTH):
        inner = []
        for candidate in level:
            if isinstance(candidate, tf.__internal__.function.Function):
                if candidate.input_signature is None:  # or listing would trace it
                    traces = private(candidate, "_list_all_concrete_functions") or list
                    graphs = [trace.graph for trace in traces()] + graphs
                candidate = candidate.python_function
            if inspect.isfunction(candidate):
                for cell in candidate.__closure__ or ():
                    with ignoring(ValueError):  # an empty cell
                        inner.append(cell.cell_contents)
        level = list({id(value): value for value in inner if callable(value)}.values())
    return list(dict.fromkeys(graphs))
