"""Recovers the arguments with which a stage of a tf.data pipeline was constructed.

TensorFlow keeps most arguments `x` as `_x`. `_KEPT_OTHERWISE` has those that it does not.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function

from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.tensorflow.pipeline import inputs_of

_IGNORE_EXTERNAL_STATE = 1
_TRACED_FUNCTION = structured_function.StructuredFunctionWrapper


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the arguments by name. One that has left no trace is left out."""
    arguments = {}
    for name in list(inspect.signature(type(node).__init__).parameters)[1:]:
        if name in _KEPT_OTHERWISE:
            arguments[name] = _KEPT_OTHERWISE[name](node)
        elif (value := private(node, f"_{name}._func", f"_{name}", f"_{name}_t")) is not None:
            arguments[name] = value
    return arguments


@contextlib.contextmanager
def keeping_traces(node: Any) -> Iterator[None]:
    """Have a stage that is made with one of `node`'s functions take the trace that `node` has.

    A new trace would run the user's Python again, and see its variables as they are now: the last
    value of a loop, or a flag that was turned off for the validation data. Only elements of
    another shape get a new trace.
    """
    traces = [value for value in vars(node).values() if isinstance(value, _TRACED_FUNCTION)]

    def traced(trace_anew: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("input_structure", getattr(kwargs.get("dataset"), "element_spec", None))
        for trace in traces:
            if private(trace, "_func") is function and private(trace, "_input_structure") == given:
                return trace
        return trace_anew(function, *args, **kwargs)

    overrides = Overrides()
    overrides.wrap(structured_function, "StructuredFunctionWrapper", traced)
    try:
        yield
    finally:
        overrides.remove()


def _first_input(node: Any) -> Any:
    return inputs_of(node)[0]


def _buffer_size(node: Any) -> int | None:
    """`prefetch` keeps it as a tensor, and some releases do not take that back."""
    size = private(node, "_buffer_size")
    return None if size is None else int(size)


def _deterministic(node: Any) -> bool | None:
    setting = private(node, "_deterministic")
    if setting is None:  # a parallel `interleave` hands it only to its op
        setting = _op_of(node).attr["deterministic"].s.decode()
    return {"true": True, "false": False, "default": None}[setting]


def _sloppy(node: Any) -> bool | None:
    is_deterministic = _deterministic(node)
    return None if is_deterministic is None else not is_deterministic


def _seed(node: Any) -> int:
    """`_seed` is the global one. A stage without a seed gets one that all its copies have."""
    own = int(private(node, "_seed2"))
    if own or int(private(node, "_seed")):
        return own
    return hash(node) % 2**31


def _row_splits_dtype(node: Any) -> Any:
    specs = tf.nest.flatten(node.element_spec)
    ragged = (spec for spec in specs if isinstance(spec, tf.RaggedTensorSpec))
    return next((spec.row_splits_dtype for spec in ragged), tf.int64)


def _op_of(node: Any) -> Any:
    """Return the stage's own op, from the graph of the pipeline that ends with it."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(node),
        external_state_policy=_IGNORE_EXTERNAL_STATE,
    )
    ops = {op.name: op for op in tf.compat.v1.GraphDef.FromString(serialized.numpy()).node}
    return ops[ops["dataset"].input[0]]


_KEPT_OTHERWISE: dict[str, Callable[[Any], Any]] = {
    "input_dataset": _first_input,
    "dataset": _first_input,
    "buffer_size": _buffer_size,
    "deterministic": _deterministic,
    "sloppy": _sloppy,
    "seed": _seed,
    "row_splits_dtype": _row_splits_dtype,
    "name": lambda node: private(node, "_name"),
    "source_device": lambda node: private(node, "_source_device_string"),
    "options": lambda node: node.options(),
    "log_warning": lambda node: False,  # it changes no element
}
