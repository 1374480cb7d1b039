"""Times fetches inside a graph, where the host's clock cannot be read."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.ops.gen_resource_variable_ops import read_variable_op

from keras_gpuwatch.measure.step import Shapes

# Each fetch makes a row: these four numbers, then each tensor's rank and sizes, then zeros.
_ONE, _SECONDS, _BEGAN, _READY = range(4)
_SHAPES, _SHAPE_SLOTS = 4, 124
_SAMPLES = _SHAPES + 1  # the first tensor's first size
# The log keeps three rows. Keeping each is a single op, since every op costs every step.
_SUMS, _LAST, _LEAST = range(3)


class GraphFetches(NamedTuple):
    """What the fetches since the last reading wrote. Moments are on the clock of `now`."""

    batches: int
    samples: int
    fetch_s: float
    last_fetch_s: float
    moments: list[float]  # when the first fetch began and was ready, and when the last
    shapes: Shapes  # of the last batch


class GraphLog:
    """A few numbers on the CPU that traced fetches write and the host reads.

    It is a bare resource and not a `tf.Variable`, so no strategy mirrors it and no checkpoint
    finds it. A cached trace keeps writing to the one it captured: keep one for a model's life.
    """

    def __init__(self) -> None:
        width = _SHAPES + _SHAPE_SLOTS
        self._shape_vector: list[float] = []
        self._shapes: Shapes = ()
        with tf.init_scope(), tf.device("/CPU:0"):
            self._empty = tf.constant([[value] * width for value in (0, 0, math.inf)], tf.float64)
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=tf.float64, shape=self._empty.shape, shared_name=context.anonymous_name()
            )
            self.reset()

    def reset(self) -> None:
        tf.raw_ops.AssignVariableOp(resource=self._handle, value=self._empty)
        self._sums = [0.0, 0.0, 0.0]

    def take(self, several: bool) -> GraphFetches:
        """Return what was written since the last time.

        `several` says that a call may fetch more than once. Only then are the moments of the first
        fetch known, which costs a reset.
        """
        sums, last, least = self._read().numpy().tolist()
        before = self._sums
        self._sums = [sums[_ONE], sums[_SAMPLES], sums[_SECONDS]]
        batches, samples, fetch_s = (new - old for new, old in zip(self._sums, before, strict=True))
        if several:
            self.reset()
        if last[_SHAPES:] != self._shape_vector:
            self._shape_vector = last[_SHAPES:]
            self._shapes = _shapes_in(self._shape_vector)
        moments = [least[_BEGAN], least[_READY], last[_BEGAN], last[_READY]]
        return GraphFetches(
            int(batches), int(samples), fetch_s, last[_SECONDS], moments, self._shapes
        )

    def timed(self, fetch: Callable[[], Any], several: bool = True) -> Any:
        """Trace `fetch` between two timestamps. `several` is as for `take`."""
        # In a loop, the read holds the first timestamp back until the fetch before is logged.
        with tf.device("/CPU:0"), tf.control_dependencies([self._read()] if several else []):
            began = now()
        with tf.control_dependencies([began]):
            result = fetch()
        optional = isinstance(result, tf.experimental.Optional)
        tensors = tf.nest.flatten(result, expand_composites=True)
        with tf.device("/CPU:0"):
            with tf.control_dependencies([tensor for tensor in tensors if tf.is_tensor(tensor)]):
                ready = now()

            def log() -> bool:
                shapes = _shape_vector(result.get_value() if optional else result)
                row = tf.concat([tf.stack([1, ready - began, began, ready]), shapes], 0)
                to_log = {"resource": self._handle, "updates": row}
                tf.raw_ops.ResourceScatterAdd(indices=_SUMS, **to_log)
                tf.raw_ops.ResourceScatterUpdate(indices=_LAST, **to_log)
                if several:
                    tf.raw_ops.ResourceScatterMin(indices=_LEAST, **to_log)
                return True

            if optional:
                tf.cond(result.has_value(), log, lambda: False)
            else:
                log()
        return result

    def _read(self) -> Any:
        return read_variable_op(self._handle, tf.float64)


def now() -> Any:
    """The graph's clock, which the host can read too. `tf.timestamp` fails under op determinism."""
    if is_op_determinism_enabled():
        return tf.reshape(tf.numpy_function(time.perf_counter, [], tf.float64), [])
    return tf.timestamp()


def _shape_vector(batch: Any) -> Any:
    """Trace the part of a row that holds a batch's shapes. Replicas' rows are added up."""
    pieces: list[Any] = []
    used = 0
    for leaf in tf.nest.flatten(batch):
        replicas = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        shape = getattr(replicas[0], "shape", None)
        if shape is None or shape.rank == 0:
            continue
        rank = shape.rank or 1  # of an unknown rank, the batch axis will do
        if used + rank + 2 > _SHAPE_SLOTS:  # with its rank, and a closing zero
            break
        sizes, *others = [_sizes(replica, rank) for replica in replicas]
        if others:
            rows = sum(replica_sizes[0] for replica_sizes in (sizes, *others))
            sizes = tf.stack([rows, *tf.unstack(sizes, rank)[1:]])
        pieces += [[rank], sizes]
        used += rank + 1
    return tf.cast(tf.concat([*pieces, [0] * (_SHAPE_SLOTS - used)], 0), tf.float64)


def _shapes_in(vector: list[float]) -> Shapes:
    """Read the shapes back from what `_shape_vector` wrote."""
    shapes = []
    rest = [int(value) for value in vector]
    while rest and (rank := rest[0]):
        shapes.append(tuple(size if size >= 0 else None for size in rest[1 : rank + 1]))
        rest = rest[rank + 1 :]
    return tuple(shapes)


def _sizes(tensor: Any, rank: int) -> Any:
    with tf.device(None):  # read the shape where the tensor is, and copy no data
        if isinstance(tensor, tf.RaggedTensor):
            return tf.stack([tensor.nrows(tf.int32), *[-1] * (rank - 1)])
        if tensor.shape.rank is None:
            return tf.concat([tf.shape(tensor), [-1]], 0)[:1]
        return tf.shape(tensor)
