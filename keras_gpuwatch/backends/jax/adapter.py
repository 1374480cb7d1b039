"""Timing on JAX, where the batch is fetched in Python while the device works on earlier steps."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge

from keras_gpuwatch.backends.adapter import Adapter, is_keras_own
from keras_gpuwatch.backends.giving_way import give_way_to_others
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.measure.captures import FETCH, Profiler, ProfilerBusy
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.step import Fetches, Shapes, leaves
from keras_gpuwatch.record.report import Worker


class JaxAdapter(Adapter):
    name = "jax"
    launches_when_done = fails_late = True
    _processes = 1  # a global batch's rows are divided among them
    _stock_function = 0  # its id
    is_partial = False  # whether the open call got a last, partial execution's batches at once

    def before_call(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if id(function) != self._stock_function and not is_keras_own(function):
            return args
        if len(args) != 2 or not hasattr(args[1], "__next__"):
            return args
        timed = _TimedIterator()
        timed.inner = args[1]
        timed.adapter = self
        self._stock_function = id(function)
        return (args[0], timed)

    def open_call(self, seen: tuple[Shapes, ...]) -> Fetches:
        is_partial, self.is_partial = self.is_partial, False
        earlier = len(seen) - 1
        if self._stock_function and self.spe > 1 and not earlier and not is_partial and seen[0]:
            stacked = seen[0]  # newer Keras fetches a whole execution at once
            seen = (tuple(shape[1:] for shape in stacked),) * (stacked[0][0] or 1)
        fetches = super().open_call(seen)
        return fetches._replace(
            samples=fetches.samples and fetches.samples // self._processes,
            launched_earlier=0 if is_partial else earlier,
        )

    def meet_batch(self, batch: Any) -> None:
        if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves(batch)):
            self._processes = jax.process_count()
        super().meet_batch(batch)

    def fence(self) -> Fence | None:
        return _ArrayFence() if xla_bridge.backends_are_initialized() else None

    def profiler(self) -> Profiler:
        return _JaxProfiler()

    def worker(self) -> Worker:
        state = distributed.global_state  # `jax.process_index()` would start the backend
        job = str(getattr(state, "coordinator_address", ""))
        return Worker(state.process_id, state.num_processes or 1, job)

    def is_eager(self) -> bool | None:
        compiled = getattr(self.model(), "jit_compile", True) and not jax.config.jax_disable_jit
        return bool(getattr(self.model(), "run_eagerly", False) or not compiled)

    def eager_check(self) -> Callable[[], bool | None]:
        """Return what tells whether the next step called the first layer that has weights.

        Keras marks a layer whenever Python calls it, which a compiled step does only once.
        """
        layers = [layer for layer in getattr(self.model(), "layers", ()) if layer.weights]
        if not layers or not private(layers[0], "_called"):
            return lambda: None
        fields = vars(layers[0])
        fields["_called"] = False

        def was_called() -> bool:
            called, fields["_called"] = fields["_called"], True
            return bool(called)

        return was_called

    def compiling_s(self) -> float:
        return _compile_clock()[0]


@functools.cache
def _compile_clock() -> list[float]:
    """Return a list whose only item is kept at the seconds that JAX has spent compiling."""
    seconds = [0.0]

    def add(event: str, duration: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            seconds[0] += duration

    jax.monitoring.register_event_duration_secs_listener(add)
    return seconds


class _TimedIterator:
    inner: Iterator[Any]
    adapter: JaxAdapter

    def __iter__(self) -> "_TimedIterator":
        return self

    def __next__(self) -> Any:
        adapter = self.adapter
        began = adapter.clock()
        batch = next(self.inner)
        adapter.fetch_s += adapter.clock() - began
        if adapter.spe > 1 and type(batch).__name__ == "PartialBatchList":
            adapter.is_partial = True
            for part in batch:
                adapter.see(part)
        else:
            adapter.see(batch)
        return batch


def _next_value(value: Any) -> Any:
    return value + 1


class _ArrayFence:
    """Waits on a log array; the state's arrays are donated to the next step.

    Without logs, a tiny computation will do, since a device runs its work in order.
    """

    _marker = staticmethod(jax.jit(_next_value))

    def __init__(self) -> None:
        self._zero: Any = None

    def mark(self, logs: Any) -> Any:
        for value in leaves(logs):
            if hasattr(value, "is_ready"):
                return value
        if self._zero is None:
            self._zero = jax.device_put(np.float32(0))
        return self._marker(self._zero)

    def is_ready(self, token: Any) -> bool:
        return bool(token.is_ready())

    def wait(self, token: Any) -> None:
        token.block_until_ready()


class _JaxProfiler:
    name = "jax"

    def __init__(self) -> None:
        self._overrides = Overrides()

    def start(self, folder: str, give_way: Callable[[], None]) -> None:
        options = {}
        if hasattr(jax.profiler, "ProfileOptions"):
            # Tracing every Python call would slow the steps under study several times over.
            options["profiler_options"] = jax.profiler.ProfileOptions()
            options["profiler_options"].python_tracer_level = 0
        try:
            jax.profiler.start_trace(folder, **options)
        except RuntimeError as error:
            if "already" in str(error).lower() or "another" in str(error).lower():
                raise ProfilerBusy from None
            raise
        self._overrides = give_way_to_others(give_way)

    def marker(self, step: int, batches: int) -> AbstractContextManager[Any]:
        marker: AbstractContextManager[Any]
        marker = jax.profiler.StepTraceAnnotation("train", step_num=step, batches=batches)
        return marker

    def fetch_marker(self) -> AbstractContextManager[Any]:
        marker: AbstractContextManager[Any] = jax.profiler.TraceAnnotation(FETCH)
        return marker

    def stop(self) -> None:
        try:
            jax.profiler.stop_trace()
        finally:
            self._overrides.remove()


ADAPTER = JaxAdapter
