"""Tells a loader's work from Keras's copy of each batch to the device, on JAX and torch.

Both happen inside one fetch, but a batch that was ready at once would still be copied, and no
number of workers makes that quicker.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_gpuwatch.measure.step import Step


class Copies:
    """Times the loader beneath the copy. The rest of a fetch is the copy."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._loading_s: float | None = None  # since the last step

    def jax_iterator(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._timed(original(*args, **kwargs))

    def torch_dataloader(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        dataset = getattr(loader, "dataset", None)
        # A user's own DataLoader is left alone: its batches are copied inside the step.
        if type(dataset).__module__.startswith("keras.") and hasattr(dataset, "iterable"):
            dataset.iterable = self._timed(dataset.iterable)  # type: ignore[union-attr]
        return loader

    def take_out_of(self, step: Step) -> None:
        """Move the copy out of the fetch of a step that has just been launched."""
        loading_s, self._loading_s = self._loading_s, None
        # An epoch's first fetch also starts the loader.
        if loading_s is not None and step.fetch_s is not None and not step.first_of_epoch:
            step.copy_s = max(step.fetch_s - loading_s, 0.0)
            step.fetch_s = step.wait_s = step.fetch_s - step.copy_s

    def _timed(self, source: Iterable[Any]) -> Iterable[Any]:
        if isinstance(source, Iterator):
            return self._batches(source)
        return source if isinstance(source, _Again) else _Again(lambda: self._batches(source))

    def _batches(self, source: Iterable[Any]) -> Iterator[Any]:
        clock = self._clock
        began = clock()
        for batch in source:
            self._loading_s = (self._loading_s or 0.0) + clock() - began
            yield batch
            began = clock()
        self._loading_s = None  # this fetch also stops the loader


class _Again:
    """Stands in for a source that can be iterated over more than once."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()
