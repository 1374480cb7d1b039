"""Times a model's layers on the CPU with a plain clock, for an automatic capture.

torch's profiler prints lines of its own, and on a GPU it slows all later steps. This writes the
few events of a Chrome trace that time by layer needs.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.backends.keras.layers import timed_parts
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.torch.profiler import TRACE_FILE, step_name
from keras_gpuwatch.measure.captures import FETCH
from keras_gpuwatch.measure.step import leaves

_RANGE, _OP = "user_annotation", "cpu_op"


class LayerClock:
    name = "torch"

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = model
        self._overrides = Overrides()
        self._folder = ""
        self._events: list[tuple[str, str, float, float]] = []
        self._nodes: set[Any] = set()  # of the open step's backward pass
        self._began = 0.0

    def start(self, folder: str, give_way: Callable[[], None]) -> None:
        self._folder = folder
        for owner, method, scope in timed_parts(self._model()):
            self._overrides.wrap(owner, method, functools.partial(self._call, scope))

    def marker(self, step: int, batches: int) -> contextlib.AbstractContextManager[Any]:
        self._nodes = set()
        return self._range(step_name(step, batches))

    def fetch_marker(self) -> contextlib.AbstractContextManager[Any]:
        return self._range(FETCH)

    def stop(self) -> None:
        self._overrides.remove()
        self._nodes = set()
        events = [
            {"ph": "X", "cat": category, "name": name, "ts": 1e6 * at, "dur": 1e6 * (end - at)}
            for category, name, at, end in self._events.copy()
        ]
        with open(os.path.join(self._folder, TRACE_FILE), "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    @contextlib.contextmanager
    def _range(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._events.append((_RANGE, name, began, time.perf_counter()))

    def _call(self, scope: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Time a part's method, and hook into the backward pass of what it computed.

        Each new node of the backward pass stands for one op of the forward pass, too.
        """
        with self._range(f"keras:{scope}"):
            result = method(*args, **kwargs)
            now = time.perf_counter()
        pending = [getattr(tensor, "grad_fn", None) for tensor in leaves(result)]
        nodes = self._nodes
        while pending:
            node = pending.pop()
            if node is None or node in nodes or hasattr(node, "variable"):  # a weight's outlives us
                continue
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            node.register_prehook(self._before_node)
            node.register_hook(functools.partial(self._after_node, f"keras:gradient_tape/{scope}"))
            name = "aten::select" if node.name().startswith("Select") else node.name()
            self._events.append((_OP, name, now, now))
        return result

    def _before_node(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def _after_node(self, name: str, *_: Any) -> None:
        span = self._began, time.perf_counter()
        self._events += [(_RANGE, name, *span), (_OP, "backward", *span)]
