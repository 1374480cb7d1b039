"""Timing on TensorFlow, where the batch is fetched inside the train function."""

import contextlib
import json
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_gpuwatch.backends.adapter import Adapter, Worker
from keras_gpuwatch.backends.tensorflow.iterator import (
    GraphFetches,
    GraphLog,
    TimedIterator,
    TimedIteratorSpec,
    calling,
)
from keras_gpuwatch.backends.tensorflow.profiler import TensorFlowProfiler
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.captures import Profiler
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.per_model import PerModel
from keras_gpuwatch.measure.step import Shapes, Step, samples_in, shapes_of

_EAGER_TENSOR = tf.__internal__.EagerTensor
_ASYNCHRONOUS = "GPU"
_graph_logs: PerModel[GraphLog] = PerModel()


class TensorFlowAdapter(Adapter):
    name = "tensorflow"

    def __init__(self, model: Any, clock: Callable[[], float], console: Console) -> None:
        super().__init__(model, clock, console)
        self._fetches: _Fetches | None = None
        # What `_spec` was chosen for. The iterator is weak, or its buffers would outlive it.
        self._iterator: Callable[[], Any] = lambda: None
        self._function: Callable[[], Any] = lambda: None
        self._deterministic = False
        self._spec: TimedIteratorSpec | None = None
        self._training_iterator: object = None  # a weak reference, kept for its callback
        if log := _graph_logs.get(model):
            log.reset()  # an interrupted fit may have left a fetch in it

    def before_call(self, function: Any, args: tuple[Any, ...], step: Step) -> tuple[Any, ...]:
        if len(args) != 1:
            return args
        if (
            args[0] is not self._iterator()
            or function is not self._function()
            or is_op_determinism_enabled() != self._deterministic
        ):
            self._meet(function, args[0], step.validation)
        if self._spec is None:
            return args
        calling.timer = self._fetches = _Fetches(self)
        step.launched = self.clock()
        return (TimedIterator(args[0], self._spec),)

    def after_call(self, step: Step) -> None:
        fetches = self._fetches
        calling.timer = self._fetches = None
        if fetches is None:
            return
        if fetches.batches:
            for batch in fetches.batches:
                self.count(step, batch)
            step.fetch_s = step.wait_s = fetches.seconds
        elif log := _graph_logs.get(self.model):
            ended, call_s = time.time(), self.clock() - step.launched
            _fill_from_graph(step, log.take(self.spe > 1), call_s, ended)
        step.launched += step.wait_s

    def shapes(self, batch: Any) -> Shapes:
        if isinstance(batch, (tuple, dict)):
            shapes: Shapes = ()
            for item in batch.values() if isinstance(batch, dict) else batch:
                plain = type(item) is _EAGER_TENSOR  # the usual case, which must be quick
                shapes += (item._shape_tuple(),) if plain else self.shapes(item)
            return shapes
        if isinstance(batch, tf.distribute.DistributedValues):
            replicas = [shape for value in batch.values for shape in shapes_of(value) if shape]
            rows = sum(shape[0] or 0 for shape in replicas)
            return ((rows, *replicas[0][1:]),) if replicas else ()
        return shapes_of(batch)

    def fence(self, keras_waits: bool) -> Fence | None:
        if keras_waits or context.context_safe() is None or not context.context()._initialized:
            return None
        variables = getattr(self.model, "variables", ())
        names = [(v if isinstance(v, tf.Variable) else v.value).device for v in variables]
        names = names or [device.name for device in tf.config.list_logical_devices()]
        gpu = next((name for name in names if _ASYNCHRONOUS in name), None)
        return CopyFence(gpu) if gpu else None

    def profiler(self) -> Profiler:
        return TensorFlowProfiler()

    def worker(self) -> Worker:
        resolver = getattr(self._strategy(), "cluster_resolver", None)
        if resolver is None or resolver.task_type not in ("chief", "worker"):
            return Worker()
        cluster = resolver.cluster_spec().as_dict()
        chiefs = len(cluster.get("chief", ()))
        rank = resolver.task_id + (chiefs if resolver.task_type == "worker" else 0)
        job = json.dumps(cluster, sort_keys=True) + os.environ.get("SLURM_JOB_ID", "")
        return Worker(rank, chiefs + len(cluster.get("worker", ())), job)

    def is_eager(self) -> bool | None:
        return bool(getattr(self.model, "run_eagerly", False) or tf.config.functions_run_eagerly())

    def _strategy(self) -> Any:
        return getattr(self.model, "distribute_strategy", None) or tf.distribute.get_strategy()

    def _meet(self, function: Any, iterator: Any, validation: bool) -> None:
        """Work out whether `function` can be given a timed `iterator`, and under which type."""
        self._iterator = self._function = lambda: None
        self._spec, self._deterministic = None, is_op_determinism_enabled()
        if not isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator)):
            return
        self._iterator = weakref.ref(iterator)
        if not validation:
            freed = self.on_iterator_freed
            self._training_iterator = weakref.ref(iterator, lambda _: freed())
        with contextlib.suppress(TypeError):  # weak too, since it holds the model
            self._function = weakref.ref(function)
        # Someone else's traced function may insist on the real iterator's type.
        foreign = hasattr(function, "get_concrete_function") and "keras" not in str(
            getattr(function.python_function, "__module__", "")
        )
        on_tpu = "TPU" in type(self._strategy()).__name__
        if not foreign and not on_tpu and hasattr(iterator, "_type_spec"):
            self._spec = TimedIteratorSpec(iterator._type_spec, self._deterministic)


def _fill_from_graph(step: Step, fetches: GraphFetches, call_s: float, ended: float) -> None:
    if not fetches.batches:
        return
    step.batches, step.shapes = fetches.batches, fetches.shapes
    step.samples = None if samples_in(fetches.shapes) is None else fetches.samples
    step.fetch_s = step.wait_s = fetches.fetch_s
    if fetches.batches > 1:
        # Each fetch overlaps the step before it, so estimate one step's compute from the last
        # batch. If that batch came late, one step is left after it. If it came early, two steps
        # are left after it was asked for.
        # Leaving the function is taken to cost what entering it did.
        entry_s = fetches.first_began - (ended - call_s)
        ended -= min(entry_s, (ended - fetches.last_ready) / 2)
        compute_s = min(ended - fetches.last_ready, (ended - fetches.last_began) / 2)
        wait_s = ended - fetches.first_began - fetches.batches * compute_s
        wait_s = max(wait_s, fetches.first_ready - fetches.first_began)
        step.wait_s = min(wait_s, fetches.fetch_s)


class _Fetches:
    """The fetches of one call. The timed iterator hands each one to `fetch`."""

    __slots__ = ("_adapter", "batches", "seconds")

    def __init__(self, adapter: TensorFlowAdapter) -> None:
        self._adapter = adapter
        self.batches: list[Any] = []
        self.seconds = 0.0

    def fetch(self, fetch: Callable[[], Any], optional: bool) -> Any:
        adapter = self._adapter
        if not context.executing_eagerly():
            log = _graph_logs.get(adapter.model) or _graph_logs.set(adapter.model, GraphLog())
            return log.timed(fetch, is_op_determinism_enabled(), adapter.console)
        began = adapter.clock()
        result = fetch()
        self.seconds += adapter.clock() - began
        if not optional:
            self.batches.append(result)
        elif adapter.spe == 1:
            return _WatchedOptional(result, self.batches)
        elif result.has_value():  # this one goes through `tf.while_loop`, so no stand-in will do
            self.batches.append(result.get_value())
        return result


class _WatchedOptional:
    """Notes the batch as Keras unpacks it, which saves running those ops twice."""

    __slots__ = ("_batches", "_optional")

    def __init__(self, optional: Any, batches: list[Any]) -> None:
        self._optional, self._batches = optional, batches

    def has_value(self) -> Any:
        return self._optional.has_value()

    def get_value(self) -> Any:
        batch = self._optional.get_value()
        self._batches.append(batch)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optional, name)


class CopyFence:
    """A tiny op queues behind the step on the device's stream, and its copy waits for both."""

    def __init__(self, device: str) -> None:
        self._device = device
        with tf.device(device):
            self._zero = tf.zeros([], tf.float32)

    def mark(self, logs: Any) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.Neg(x=self._zero)

    def is_ready(self, token: Any) -> bool:
        return False

    def wait(self, token: Any) -> None:
        token.numpy()


ADAPTER = TensorFlowAdapter
