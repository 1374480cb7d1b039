"""A distributed iterator whose fetches are timed inside a traced graph.

It has a type of its own, so Keras's function is traced once more. That restarts the graph's random
ops, and so it is used only where no seed is set.
"""

import weakref
from typing import Any

import tensorflow as tf

from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.tensorflow.graph_log import GraphLog

# A type can be made only of plain values, so it names its log by id.
_logs: "weakref.WeakValueDictionary[int, GraphLog]" = weakref.WeakValueDictionary()


class TimedIterator(tf.data.Iterator):  # type: ignore[misc]
    def __init__(self, inner: Any, spec: "TimedIteratorSpec") -> None:
        self.inner = inner
        self._spec = spec

    @property
    def element_spec(self) -> Any:
        return self.inner.element_spec

    @property
    def _type_spec(self) -> Any:
        return self._spec

    def __tf_tracing_type__(self, _: Any) -> Any:
        return self._spec

    def __next__(self) -> Any:
        return self._spec.log.timed(self.inner.__next__)

    def get_next(self) -> Any:
        return self._spec.log.timed(self.inner.get_next)

    def get_next_as_optional(self) -> Any:
        return self._spec.log.timed(self.inner.get_next_as_optional)


# Keeps AutoGraph from rewriting these.
for _method in (TimedIterator.__next__, TimedIterator.get_next, TimedIterator.get_next_as_optional):
    vars(_method)["autograph_info__"] = None


class TimedIteratorSpec(tf.TypeSpec):  # type: ignore[misc]
    """The type of a `TimedIterator`.

    `deterministic` is part of the type, so that turning determinism on makes a new trace.
    """

    def __init__(self, inner: Any, log: GraphLog, deterministic: bool) -> None:
        self._inner = inner
        self.log = log
        self._deterministic = deterministic
        _logs[id(log)] = log

    @property
    def value_type(self) -> type:
        return TimedIterator

    @property
    def _component_specs(self) -> Any:
        return private(self._inner, "_component_specs")

    def _serialize(self) -> Any:
        return (self._inner, id(self.log), self._deterministic)

    @classmethod
    def _deserialize(cls, serialization: Any) -> "TimedIteratorSpec":
        inner, log_id, deterministic = serialization
        return cls(inner, _logs[log_id], deterministic)

    def _to_components(self, value: TimedIterator) -> Any:
        return private(self._inner, "_to_components")(value.inner)

    def _from_components(self, components: Any) -> TimedIterator:
        return TimedIterator(private(self._inner, "_from_components")(components), self)
