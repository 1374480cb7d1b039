"""What the watcher asks of a framework, and the choice of the one a model runs on."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.captures import Profiler
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.step import Shapes, Step, samples_in, shapes_of

FRAMEWORKS = ("tensorflow", "jax", "torch")


class Worker(NamedTuple):
    rank: int = 0
    size: int = 1
    job: str = ""  # the same text on all workers of a job


class Adapter:
    """The adapter for a framework we know nothing about. Each real one overrides what it can."""

    name: str | None = None
    fetches_before_hooks = False  # whether Keras fetches a batch before `on_train_batch_begin`
    launches_when_done = False  # whether the device starts only once the whole step is queued

    def __init__(self, model: Any, clock: Callable[[], float], console: Console) -> None:
        self.model, self.clock, self.console = model, clock, console
        self.batch: Any = None  # a recent batch, kept while `keep_batch` is set
        self.keep_batch = True
        # Called just before the framework frees a training iterator, where that can stall.
        self.on_iterator_freed: Callable[[], None] = lambda: None
        self._shapes: Shapes = ()
        self._samples: int | None = None
        self.spe = self._steps_per_execution()

    def before_call(self, function: Any, args: tuple[Any, ...], step: Step) -> tuple[Any, ...]:
        """Return the arguments with which to call Keras's train or test function."""
        return args

    def after_call(self, step: Step) -> None:
        """Fill in what the call fetched, whether it returned or raised."""

    def fence(self, keras_waits: bool) -> Fence | None:
        """Return a way to learn when the device finishes, if the host may run ahead of it."""
        return None

    def profiler(self) -> Profiler:
        raise NotImplementedError("this backend has no profiler that keras-gpuwatch can drive")

    def worker(self) -> Worker:
        return Worker()

    def is_eager(self) -> bool | None:
        """Whether a step that is normally compiled runs op by op."""
        return None

    def shapes(self, batch: Any) -> Shapes:
        return shapes_of(batch)

    def count(self, step: Step, batch: Any, stacked: bool = False) -> None:
        """Add a batch to `step`, or several that are `stacked` along a leading axis."""
        shapes, batches = self.shapes(batch), 1
        if stacked:
            shapes, batches = tuple(shape[1:] for shape in shapes), shapes[0][0] or 1
        if shapes != self._shapes:
            self._shapes, self._samples = shapes, samples_in(shapes)
        if self._samples is not None and (step.samples is not None or not step.batches):
            step.samples = (step.samples or 0) + self._samples * batches
        else:
            step.samples = None
        step.shapes = self._shapes
        step.batches += batches
        if self.keep_batch:
            self.batch = batch

    def _steps_per_execution(self) -> int:
        fields = getattr(self.model, "__dict__", {})
        variable = fields.get("_steps_per_execution")  # Keras 2
        return int(fields.get("steps_per_execution", 1) if variable is None else variable.numpy())


def adapter_for(model: Any, clock: Callable[[], float], console: Console) -> Adapter:
    name = _framework_of(model)
    if name not in FRAMEWORKS:
        return Adapter(model, clock, console)
    module = importlib.import_module(f"keras_gpuwatch.backends.{name}.adapter")
    adapter: Adapter = module.ADAPTER(model, clock, console)
    return adapter


def _framework_of(model: Any) -> str | None:
    """Go by the model's base classes, and otherwise by Keras's backend. Imports nothing."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    for name in FRAMEWORKS:
        if name in packages:
            return name
    keras = sys.modules.get("keras") or sys.modules.get("tf_keras")
    return str(keras.backend.backend()) if keras else None
