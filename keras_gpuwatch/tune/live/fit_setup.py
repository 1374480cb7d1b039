"""One way to call `fit`, and short or ready-made stand-ins for its data."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live.variants import CannotApply, Variant

MANY_STEPS = 1_000_000

_KERAS_BATCH_SIZE = 32
_STEPS: dict[Data, str] = {"training": "steps_per_epoch", "validation": "validation_steps"}
_WORKER_SETTINGS = ("workers", "use_multiprocessing", "max_queue_size")


@dataclass(frozen=True)
class FitSetup:
    """A fit's arguments, and the variant of the model that it runs on."""

    arguments: dict[str, Any]  # of `fit`, but for its epochs and callbacks
    callbacks: tuple[Any, ...] = ()
    variant: Variant = field(default_factory=Variant)
    batch_factor: int = 1  # its batches are this many times as large as the user's
    torch_threads: int | None = None
    builds_first: bool = False

    def data(self, which: Data) -> Any:
        return self.arguments.get("x" if which == "training" else "validation_data")

    def with_data(self, which: Data, data: Any, **more: Any) -> "FitSetup":
        key = "x" if which == "training" else "validation_data"
        return self.with_arguments(**{key: data}, **more)

    def with_arguments(self, **arguments: Any) -> "FitSetup":
        return replace(self, arguments={**self.arguments, **arguments})

    def step_limit(self, which: Data) -> int | None:
        return self.arguments.get(_STEPS[which])

    def with_step_limit(self, which: Data, steps: int | None) -> "FitSetup":
        return self.with_arguments(**{_STEPS[which]: steps})

    @property
    def parts(self) -> tuple[Data, ...]:
        validates = self.data("validation") is not None or self.arguments.get("validation_split")
        return ("training", "validation") if validates else ("training",)

    def batches(self, which: Data) -> int | None:
        """Return those in one pass over the data, where that is known without reading any."""
        data, given = self.data(which), self.arguments
        if data is not None and not is_arrays(data):
            return length_of(data)
        size = given.get("batch_size") or _KERAS_BATCH_SIZE
        if which == "validation":
            size = given.get("validation_batch_size") or size
        rows = len(next(leaves(given["x"] if data is None else data)))
        trained = int(rows * (1 - (given.get("validation_split") or 0.0)))
        if which == "training":
            rows = trained
        elif data is None:
            rows -= trained
        return math.ceil(rows / size)

    def workers(self, which: Data) -> tuple[int, bool]:
        """Return how many make batches at once, and whether they are processes."""
        data = self.data(which)
        if is_a(data, "torch", "DataLoader"):
            return data.num_workers, data.num_workers > 0
        if not is_indexed(data):
            return 0, False
        given = {
            name: self.arguments.get(name, getattr(data, name, 0)) for name in _WORKER_SETTINGS
        }
        is_serial = given["workers"] <= 1 and not given["use_multiprocessing"]
        return 0 if is_serial else given["workers"], bool(given["use_multiprocessing"])


def arguments_of(fit: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments that a call was given, all by name."""
    given = dict(inspect.signature(fit).bind(model, *args, **kwargs).arguments)
    given.update(given.pop("kwargs", {}))
    del given[next(iter(given))]
    return given


def is_pipeline(data: Any) -> bool:
    return is_a(data, "tensorflow", "DatasetV2")


def is_indexed(data: Any) -> bool:
    return is_a(data, "keras", "PyDataset") or is_a(data, "keras", "Sequence")


def length_of(data: Any) -> int | None:
    """Return the batches in one pass, where that is known without reading any."""
    if is_pipeline(data):
        count = int(data.cardinality())
        return count if count >= 0 else None
    try:
        return int(getattr(data, "num_batches", None) or len(data))
    except (TypeError, NotImplementedError):
        return None


def shortened(setup: FitSetup, which: Data, model: Any, samples: int, size: int) -> FitSetup | None:
    """Return the same fit on about the first `samples` of its source, or None if it has none.

    Each pass still runs to its end, as a cache needs.

    Args:
        size: The samples in a batch.
    """
    data, batches = setup.data(which), math.ceil(samples / size)
    setup = setup.with_step_limit(which, None)
    if is_pipeline(data):
        from keras_gpuwatch.tune.live import rebuild

        try:
            data = rebuild.with_short_sources(data, samples, size)
        except CannotApply:
            return None
        return setup.with_data(which, data).with_step_limit(
            which, batches if rebuild.is_endless(data) else None
        )
    if is_indexed(data):
        return setup.with_data(
            which, view_of(model, data, min(batches, length_of(data) or batches))
        )
    if is_a(data, "torch", "DataLoader"):
        from keras_gpuwatch.backends.torch.loaders import with_first_items

        loader = with_first_items(data, samples)
        return setup.with_data(which, loader) if loader else None
    if not is_arrays(data):
        return None
    names = ("x", "y", "sample_weight") if which == "training" else ("validation_data",)
    return setup.with_arguments(
        **{name: first_rows(setup.arguments.get(name), samples) for name in names}
    )


def remade(data: Any, times: int) -> tuple[Iterable[Any], list[Any]]:
    """Return batches that are each made anew from the same samples, and a pipeline's own input.

    A generator gives none, and nor does a pipeline that cannot be copied.
    """
    if is_pipeline(data):
        from keras_gpuwatch.tune.live import rebuild

        try:
            batches, elements = rebuild.on_one_element(data)
        except CannotApply:
            return (), []
        return batches.take(times), elements
    if is_indexed(data):
        return (data[0] for _ in range(times)), []
    if is_a(data, "torch", "DataLoader") and data.batch_size and length_of(data):
        from keras_gpuwatch.backends.torch.loaders import with_one_batch

        return with_one_batch(data, times), []
    return (), []


def first_rows(arrays: Any, count: int) -> Any:
    if isinstance(arrays, dict):
        return {key: first_rows(value, count) for key, value in arrays.items()}
    if isinstance(arrays, (list, tuple)):
        return type(arrays)(first_rows(part, count) for part in arrays)
    return None if arrays is None else arrays[:count]


def is_arrays(data: Any) -> bool:
    """Say whether data is arrays of samples. A hand-written loop's list of batches is not."""
    is_of_batches = isinstance(data, list) and any(isinstance(item, tuple) for item in data[:1])
    has_shapes = all(leaf is None or hasattr(leaf, "shape") for leaf in leaves(data))
    return data is not None and has_shapes and not is_of_batches


def replayed(model: Any, batches: list[Any], steps: int, on_tensorflow: bool) -> Any:
    """Return data of `steps` batches that cost nothing to make."""
    if on_tensorflow:
        from keras_gpuwatch.tune.live import rebuild

        return rebuild.replayed(batches, steps)
    return view_of(model, batches, steps, period=len(batches))


def view_of(model: Any, data: Any, length: int, period: int | None = None) -> Any:
    """Return a loader of `data`'s first batches. With `period`, that many come round again."""
    return _view(keras_of(model).utils.Sequence, data, length, period)


def _view(base: type, data: Any, length: int, period: int | None) -> Any:
    view = _view_class(base)()
    vars(view).update(data=data, length=length, period=period)
    for name in _WORKER_SETTINGS if hasattr(data, "workers") else ():
        setattr(view, name, getattr(data, name))
    return view


@functools.cache
def _view_class(base: type) -> Any:
    class View(base):  # type: ignore[misc]
        def __len__(self) -> int:
            return int(self.length)

        def __getitem__(self, index: int) -> Any:
            return self.data[index % (self.period or self.length)]

        def on_epoch_begin(self) -> None:
            if not self.period and hasattr(self.data, "on_epoch_begin"):
                self.data.on_epoch_begin()

        def on_epoch_end(self) -> None:
            if not self.period:
                self.data.on_epoch_end()

        def __reduce__(self) -> Any:  # for a spawned worker
            return _view, (base, self.data, self.length, self.period)

    return View
