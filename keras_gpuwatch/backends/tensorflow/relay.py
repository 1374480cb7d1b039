"""Times the fetches of a traced train function, and leaves its trace alone.

A second trace would restart seeded random ops, and run the user's Python once more. So the
function is given another real iterator of the same type. That one holds no batches: when asked,
it fetches one from the first iterator, between two timestamps.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context
from tensorflow.python.ops.gen_resource_variable_ops import read_variable_op

from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.tensorflow.graph_log import GraphLog

# With this, tf.data runs a function as it is. Otherwise it optimizes it anew for every epoch.
_ON_ONE_DEVICE = {"experimental_ints_on_device": True}


class KeptBatch:
    """Bare resources on the CPU that share a batch's tensors with the graph, until it is taken."""

    def __init__(self, dtypes: list[Any]) -> None:
        with tf.init_scope(), tf.device("/CPU:0"):
            self._empty = [tf.constant([], dtype) for dtype in dtypes]
            self._handles = [
                tf.raw_ops.VarHandleOp(
                    dtype=dtype, shape=None, shared_name=context.anonymous_name()
                )
                for dtype in dtypes
            ]
            self.keep(self._empty)

    def keep(self, tensors: list[Any]) -> None:
        for handle, tensor in zip(self._handles, tensors, strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)

    def take(self) -> list[Any] | None:
        """Return the batch's tensors, or None if the data had run out."""
        with tf.device("/CPU:0"):
            pairs = zip(self._handles, self._empty, strict=True)
            tensors = [read_variable_op(handle, empty.dtype) for handle, empty in pairs]
            self.keep(self._empty)
        return None if tensors[0].shape == (0,) else tensors


class Relays:
    """Makes one model's relays, and keeps the log and the traced functions that they share."""

    def __init__(self) -> None:
        self.log = GraphLog()
        self._functions: list[tuple[tuple[Any, ...], Any]] = []  # by what they were made for
        self._kept: dict[tuple[Any, ...], KeptBatch] = {}  # by the types of the tensors

    def kept_batch(self, spec: Any) -> KeptBatch | None:
        """Return where a relay can keep such batches, or None unless their tensors are dense."""
        specs = tf.nest.flatten(spec)
        if not specs or not all(isinstance(part, tf.TensorSpec) for part in specs):
            return None
        dtypes = tuple(part.dtype for part in specs)
        return self._kept.get(dtypes) or self._kept.setdefault(dtypes, KeptBatch(list(dtypes)))

    def around(
        self, iterator: Any, deterministic: bool, several: bool, kept: KeptBatch | None = None
    ) -> Any:
        """Return the relay for `iterator`, or None if that is not on the CPU.

        `several` says that one call of the train function may fetch more than once. With `kept`,
        the relay also leaves each batch there.
        """
        handle = private(iterator, "_iterator_resource")
        spec = iterator.element_spec
        if handle is None or "CPU" not in handle.device:
            return None
        options = tf.data.Options()
        options.autotune.enabled = False  # which would also add a prefetch
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device(handle.device):
            function = self._function(spec, deterministic, several, kept)
            stage = tf.raw_ops.MapDataset(
                input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(2**62)),
                other_arguments=[handle, *function.captured_inputs],
                f=function,
                use_inter_op_parallelism=False,
                preserve_cardinality=False,  # so that the data's end is the relay's
                **_types(spec),
            )
            # It does nothing, but in a capture it tells these stages from the user's.
            stage = tf.raw_ops.NonSerializableDataset(input_dataset=stage, **_types(spec))
            return iter(tf.data.experimental.from_variant(stage, spec).with_options(options))

    def _function(
        self, spec: Any, deterministic: bool, several: bool, kept: KeptBatch | None
    ) -> Any:
        """Return the traced function with which a relay fetches. Each is traced only once."""
        for made_for, function in self._functions:
            if made_for == (spec, deterministic, several, kept):
                return function
        log = self.log

        def relay(count: Any, handle: Any) -> Any:
            tensors = []

            def fetch() -> Any:
                tensors.extend(tf.raw_ops.IteratorGetNext(iterator=handle, **_types(spec)))
                return structure.from_compatible_tensor_list(spec, tensors)

            log.timed(fetch, several)
            if kept is not None:
                kept.keep(tensors)
            return tensors

        arguments = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.resource)
        try:
            traced = tf.function(relay, autograph=False, experimental_attributes=_ON_ONE_DEVICE)
        except (TypeError, ValueError):  # an older TensorFlow, where each epoch costs more
            traced = tf.function(relay, autograph=False)
        function = traced.get_concrete_function(*arguments)
        self._functions.append(((spec, deterministic, several, kept), function))
        return function


def _types(spec: Any) -> dict[str, Any]:
    return {
        "output_types": structure.get_flat_tensor_types(spec),
        "output_shapes": structure.get_flat_tensor_shapes(spec),
    }
