"""Timing on JAX, where the batch is fetched in Python while the device works on earlier steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge

from keras_gpuwatch.backends.adapter import Adapter, Worker
from keras_gpuwatch.measure.captures import Profiler, ProfilerBusy
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.step import Step


class JaxAdapter(Adapter):
    name = "jax"
    launches_when_done = True
    _processes = 1  # a global batch's rows are divided among them
    _fetches: "_TimedIterator | None" = None

    def before_call(self, function: Any, args: tuple[Any, ...], step: Step) -> tuple[Any, ...]:
        if len(args) != 2 or not hasattr(args[1], "__next__"):
            return args
        self._fetches = _TimedIterator(args[1], self.clock)
        return (args[0], self._fetches)

    def after_call(self, step: Step) -> None:
        step.launched = self.clock()
        fetches, self._fetches = self._fetches, None
        if fetches is None or not fetches.batches:
            return
        batches, stacked = fetches.batches, False
        if fetches.calls > 1:
            step.launched_earlier = len(batches) - 1
        elif self.spe > 1:  # newer Keras fetches a whole execution at once
            stacked = type(batches[0]).__name__ != "PartialBatchList"
            batches = batches if stacked else batches[0]
        for batch in batches:
            self.count(step, batch, stacked)
        if self.keep_batch:
            leaves = jax.tree_util.tree_leaves(self.batch)
            if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
                self._processes = jax.process_count()
        if step.samples:
            step.samples //= self._processes
        step.fetch_s = step.wait_s = fetches.seconds

    def fence(self, keras_waits: bool) -> Fence | None:
        if keras_waits or not xla_bridge.backends_are_initialized():
            return None
        return _ArrayFence()

    def profiler(self) -> Profiler:
        return _JaxProfiler()

    def worker(self) -> Worker:
        state = distributed.global_state  # `jax.process_index()` would start the backend
        job = str(getattr(state, "coordinator_address", ""))
        return Worker(state.process_id, state.num_processes or 1, job)

    def is_eager(self) -> bool | None:
        compiled = getattr(self.model, "jit_compile", True) and not jax.config.jax_disable_jit
        return bool(getattr(self.model, "run_eagerly", False) or not compiled)


class _TimedIterator:
    __slots__ = ("_clock", "_inner", "batches", "calls", "seconds")

    def __init__(self, inner: Iterator[Any], clock: Callable[[], float]) -> None:
        self._inner, self._clock = inner, clock
        self.batches: list[Any] = []
        self.calls, self.seconds = 0, 0.0

    def __iter__(self) -> "_TimedIterator":
        return self

    def __next__(self) -> Any:
        self.calls += 1
        began = self._clock()
        batch = next(self._inner)
        self.seconds += self._clock() - began
        self.batches.append(batch)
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
        for value in logs.values() if isinstance(logs, dict) else ():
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

    def start(self, folder: str, host_only: bool) -> None:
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

    def marker(self, step: int) -> AbstractContextManager[Any]:
        marker: AbstractContextManager[Any]
        marker = jax.profiler.StepTraceAnnotation("train", step_num=step)
        return marker

    def stop(self) -> None:
        jax.profiler.stop_trace()


ADAPTER = JaxAdapter
