"""Timing on TensorFlow, where the batch is fetched inside the train function."""

import json
import operator
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_gpuwatch.backends.adapter import Adapter, is_keras_own
from keras_gpuwatch.backends.overrides import Overrides, required
from keras_gpuwatch.backends.private import private, private_module
from keras_gpuwatch.backends.tensorflow.devices import has_started
from keras_gpuwatch.backends.tensorflow.distributed import TimedIterator, TimedIteratorSpec
from keras_gpuwatch.backends.tensorflow.graph_log import now
from keras_gpuwatch.backends.tensorflow.profiler import TensorFlowProfiler
from keras_gpuwatch.backends.tensorflow.relay import KeptBatch, Relays
from keras_gpuwatch.backends.tensorflow.traced_ops import TracedOps
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.captures import Profiler
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.per_model import PerModel, weakly
from keras_gpuwatch.measure.step import (
    Fetches,
    Overlapped,
    Shapes,
    dtype_name,
    samples_in,
    shapes_of,
)
from keras_gpuwatch.record.origins import Origin
from keras_gpuwatch.record.report import Worker

_EAGER_TENSOR = tf.__internal__.EagerTensor
_shape_tuple = private(_EAGER_TENSOR, "_shape_tuple")  # many times as fast as `shape`
_TRACING = private_module(
    "tensorflow.python.eager.polymorphic_function.tracing_compilation",
    "tensorflow.python.eager.polymorphic_function.tracing_compiler",
    "tensorflow.python.eager.function",
)
_ASYNCHRONOUS = "GPU"
_RELAY = "gpuwatch_relay"  # kept on the iterator, so that it is freed with that
_KEEPING_RELAY = "gpuwatch_keeping_relay"
_relays: PerModel[Relays] = PerModel()


class TensorFlowAdapter(Adapter):
    name = "tensorflow"

    def __init__(self, model: Any, clock: Callable[[], float]) -> None:
        super().__init__(model, clock)
        # What the way of timing was chosen for. Weak, or the iterator's buffers would outlive it.
        self._iterator: Callable[[], Any] = lambda: None
        self._function: Callable[[], Any] = lambda: None
        self._main_function: Callable[[], Any] = lambda: None  # the latest that is not validation's
        self._deterministic = self._is_stock = False
        self._in_graph: Callable[[Any], Any] | None = None  # gives the iterator that is timed
        self._fetches_several = False  # in one call, in the graph
        self._eager_method = ""  # the iterator's, beside `get_next_as_optional`
        self._training_iterator: object = None  # a weak reference, kept for its callback
        self._relays = _relays.get(model)
        self._entered: float | None = None  # when a traced call that has yet to be read began
        self._overrides = Overrides()
        self._get_value: Any = None
        self._kept: KeptBatch | None = None  # where this epoch's other relay leaves its batches
        self._unread: KeptBatch | None = None  # the same, once it has been used
        if self._relays:
            self._relays.log.reset()  # an interrupted fit may have left a fetch in it

    def before_call(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) != 1:
            return args
        data = args[0]
        if data is not self._iterator() or function is not self._function():
            if type(data) is list:  # Keras 3's `predict` has just fetched these
                self.fetch_s = self.clock() - self.called
                for batch in data:
                    self.see(batch)
                return args
            self._meet(function, data)
        if self._in_graph is None:
            return args
        if is_op_determinism_enabled() != self._deterministic:
            self._meet(function, data)
        if self._unread is not None:
            self._offer_kept_batch()
        self._entered = self.clock()
        if self._kept is not None and self.on_batch is not None:
            self._unread = self._kept
            return (vars(data)[_KEEPING_RELAY],)
        return (self._in_graph(data),)

    def release(self) -> None:
        self._overrides.remove()
        self._kept = None
        self._iterator = self._function = lambda: None
        self._in_graph = None
        self._eager_method = ""
        self._get_value = None

    def shapes(self, batch: Any) -> Shapes:
        if isinstance(batch, (tuple, dict)):
            shapes: Shapes = ()
            for item in batch.values() if isinstance(batch, dict) else batch:
                plain = type(item) is _EAGER_TENSOR  # the usual case, which must be quick
                shapes += (_shape_tuple(item),) if plain else self.shapes(item)
            return shapes
        if isinstance(batch, tf.distribute.DistributedValues):
            replicas = [shape for value in batch.values for shape in shapes_of(value) if shape]
            rows = sum(shape[0] or 0 for shape in replicas)
            return ((rows, *replicas[0][1:]),) if replicas else ()
        return shapes_of(batch)

    def fence(self) -> Fence | None:
        if not has_started():
            return None
        variables = getattr(self.model(), "variables", ())
        tensors = [part if isinstance(part, tf.Variable) else part.value for part in variables]
        names = [tensor.device for tensor in tensors]
        names = names or [device.name for device in tf.config.list_logical_devices()]
        gpu = next((name for name in names if _ASYNCHRONOUS in name), None)
        return CopyFence(gpu) if gpu else None

    def profiler(self) -> Profiler:
        return TensorFlowProfiler()

    def op_origins(self) -> Callable[[str, Origin], Origin]:
        return TracedOps(self._main_function()).complete

    def worker(self) -> Worker:
        resolver = getattr(self._strategy(), "cluster_resolver", None)
        if resolver is None or resolver.task_type not in ("chief", "worker"):
            return Worker()
        cluster = resolver.cluster_spec().as_dict()
        chiefs = len(cluster.get("chief", ()))
        rank = resolver.task_id
        if resolver.task_type == "worker":
            rank += chiefs
        job = json.dumps(cluster, sort_keys=True) + os.environ.get("SLURM_JOB_ID", "")
        return Worker(rank, chiefs + len(cluster.get("worker", ())), job)

    def replicas(self) -> int:
        return int(self._strategy().num_replicas_in_sync)

    def is_eager(self) -> bool | None:
        return bool(
            getattr(self.model(), "run_eagerly", False) or tf.config.functions_run_eagerly()
        )

    def has_auto_jit(self) -> bool | None:
        by_flag = re.search(
            r"--tf_xla_auto_jit=([12]|fusible|single)", os.environ.get("TF_XLA_FLAGS", "")
        )
        return True if by_flag or tf.config.optimizer.get_jit() else None

    def eager_check(self) -> Callable[[], bool | None]:
        """Return what tells whether the next step made many eager tensors.

        Each eager tensor takes the next id, and an eager step makes many for each weight.
        """
        weights = len(getattr(self.model(), "trainable_variables", ()))
        many = 10 * max(weights, 4) if weights else 100
        first = pywrap_tfe.TFE_Py_UID()
        return lambda: bool(pywrap_tfe.TFE_Py_UID() - first > many)

    def compiling_s(self) -> float:
        counter = private(_TRACING, "_graph_building_time_counter")
        return float(counter.get_cell().value() / 1e6) if counter else 0.0

    def _strategy(self) -> Any:
        return getattr(self.model(), "distribute_strategy", None) or tf.distribute.get_strategy()

    def _meet(self, function: Any, iterator: Any) -> None:
        """Work out how `function` fetches from `iterator`, and so how that can be timed."""
        self.release()
        self._deterministic = is_op_determinism_enabled()
        self._is_stock = is_keras_own(function)
        is_local = isinstance(iterator, tf.data.Iterator)
        if not is_local and not isinstance(iterator, tf.distribute.DistributedIterator):
            return
        self._iterator = weakref.ref(iterator)
        self._function = weakly(function)
        if not self.is_validating():
            self._training_iterator = weakref.ref(iterator, self.on_iterator_freed)
            self._main_function = self._function
        names = private(function, "__code__.co_names") or ()
        fetches_eagerly = self.is_eager() or (self.spe == 1 and "get_next_as_optional" in names)
        if fetches_eagerly or not self._is_stock:
            plain = "_next_internal" if is_local else "get_next"
            self._eager_method = plain
            required(iterator, plain)
            # These must not hold the iterator, or its buffers would wait for the garbage collector.
            self._overrides.set(iterator, plain, self._next)
            self._overrides.set(iterator, "get_next_as_optional", self._optional)
        elif is_local or (context.global_seed() is None and "TPU" not in repr(self._strategy())):
            self._time_in_graph(iterator, is_local)

    def _time_in_graph(self, iterator: Any, is_local: bool) -> None:
        """Make the stand-in for an iterator that a traced function fetches from."""
        relays = self._relays = self._relays or _relays.set(self.model(), Relays())
        self._fetches_several = self.spe > 1 or not is_local
        if self.dtypes is None:
            specs = tf.nest.flatten(iterator.element_spec)
            self.dtypes = tuple(
                dtype_name(part) for part in specs if private(part, "shape.rank") != 0
            )
        if not is_local:
            spec = TimedIteratorSpec(
                private(iterator, "_type_spec"), relays.log, self._deterministic
            )
            self._in_graph = lambda data: TimedIterator(data, spec)
        elif (relay := relays.around(iterator, self._deterministic, self.spe > 1)) is not None:
            vars(iterator)[_RELAY] = relay
            self._in_graph = operator.attrgetter(_RELAY)
            if self.on_batch is not None and self.spe == 1 and not self.is_validating():
                self._keep_batches(relays, iterator)

    def _keep_batches(self, relays: Relays, iterator: Any) -> None:
        """Make a second relay, which shows each batch to `on_batch`.

        Otherwise a batch never leaves the graph.
        """
        with ignoring(Exception):  # which costs only the fingerprints
            if kept := relays.kept_batch(iterator.element_spec):
                relay = relays.around(iterator, self._deterministic, False, kept)
                vars(iterator)[_KEEPING_RELAY] = relay
                self._kept = kept

    def _offer_kept_batch(self) -> None:
        kept, self._unread = self._unread, None
        tensors = kept.take() if kept else None
        if tensors is not None and self.on_batch is not None:
            self.on_batch(tensors)

    def fetched(self, calls: int, fetch_s: float, returned: float) -> tuple[Fetches, Fetches]:
        """Return the fetches as the graph logged them, if they were made there.

        Reading the graph's log costs more than all else, so a run of calls shares a reading.
        """
        if self._unread is not None:
            self._offer_kept_batch()
        entered, self._entered = self._entered, None
        if entered is None or self._relays is None:
            return super().fetched(calls, fetch_s, returned)
        logged = self._relays.log.take(self._fetches_several)
        earlier = Fetches(calls)
        batches, samples, fetch_s = logged[:3]
        size = samples_in(logged.shapes)
        if calls and batches:
            batches = int(batches > calls)  # or the open call has found no batch
            samples = (size or 0) * batches
            fetch_s = logged.last_fetch_s * batches
            earlier_samples = size and logged.samples - samples
            earlier = Fetches(calls, earlier_samples, self._latest.shapes, logged.fetch_s - fetch_s)
        if not batches:
            return earlier, Fetches(0)
        latest = Fetches(batches, size and samples, logged.shapes, fetch_s)
        if batches > 1:
            began = float(now()) - (self.clock() - entered)
            moments = [*(at - began for at in logged.moments), returned - entered]
            return earlier, latest._replace(overlapped=Overlapped._make(moments), launched=entered)
        return earlier, latest._replace(launched=entered + fetch_s)

    def _next(self, *_: Any, **__: Any) -> Any:
        iterator, began = self._iterator(), self.clock()
        batch = getattr(type(iterator), self._eager_method)(iterator)
        if context.executing_eagerly():
            self.fetch_s += self.clock() - began
            self.see(batch)
        return batch

    def _optional(self) -> Any:
        iterator, began = self._iterator(), self.clock()
        optional = type(iterator).get_next_as_optional(iterator)
        self.fetch_s += self.clock() - began
        if self._is_stock and self.spe == 1:
            # Note the batch as Keras unpacks it, which saves running those ops twice.
            self._get_value, optional.get_value = optional.get_value, self._unpack
        elif context.executing_eagerly() and optional.has_value():
            self.see(optional.get_value())
        return optional

    def _unpack(self) -> Any:
        get_value, self._get_value = self._get_value, None
        self.see(batch := get_value())
        return batch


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
