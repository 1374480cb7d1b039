"""Looks inside a fetch, at Keras's data adapter: what the loader took, and what Keras did."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter, is_keras_own
from keras_gpuwatch.backends.keras.call import KerasCall, is_keras2_list
from keras_gpuwatch.backends.overrides import NameMoved, Overrides, required
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.torch.workers import WorkerWaits
from keras_gpuwatch.measure.listener import Listener


class Feed:
    """Times a call's loader, its hooks and its workers.

    Each method that takes an `original` stands in for that method of Keras's.
    """

    def __init__(self, call: KerasCall, listener: Listener, adapter: Adapter, in_memory: bool):
        self._listener = listener
        self._clock = listener.clock
        self._backend = adapter.name
        self._adapter = adapter
        self._keras2 = is_keras2_list(call.callback_list)
        self._name = "data_handler" if self._keras2 else "epoch_iterator"
        self._epochs: Any = call.arguments.get(self._name)
        self._is_stock = call.is_stock
        # Slicing arrays is part of handing them over. On TensorFlow, tf.data does that ahead.
        adapter.only_slices = self._only_slices = in_memory and adapter.name != "tensorflow"
        self._torch_workers = WorkerWaits(adapter)
        self.has_torch_workers = False
        self._stopping_s = 0.0

    def install(self, overrides: Overrides) -> None:
        """Hook into Keras's data adapter. Raise `NameMoved` if it lacks what input wait needs."""
        if self._epochs is None:
            if self._is_stock:
                raise NameMoved("Keras", self._name)
            return
        data_adapter = required(self._epochs, "_adapter" if self._keras2 else "data_adapter")
        overrides.wrap(self._epochs, "catch_stop_iteration", self._around_steps)
        overrides.wrap(data_adapter, "on_epoch_end", self._loader_end)
        if self._keras2:
            return
        overrides.wrap(data_adapter, "on_epoch_begin", self._loader_hook)
        if self._backend == "jax" and not self._only_slices:
            overrides.wrap(data_adapter, "get_jax_iterator", self._jax_iterator)
        if self._backend == "torch":
            required(self._epochs, "_current_iterator")
            if not self._only_slices:
                overrides.wrap(data_adapter, "get_torch_dataloader", self._torch_dataloader)
        if "PyDataset" in type(data_adapter).__name__:
            pool = required(data_adapter, "enqueuer")
            overrides.wrap(pool, "stop", self._stop_pool)
            if self._backend == "tensorflow":
                overrides.wrap(pool, "get", self._from_pool)

    def follow_torch_workers(self) -> None:
        self._torch_workers.follow(private(self._epochs, "_current_iterator"))

    def release(self) -> None:
        self._torch_workers.release()
        self._epochs = None

    @contextlib.contextmanager
    def _around_steps(self, original: Any) -> Iterator[None]:
        """Tell the listener of an error, or that the input has run out.

        Keras 3 runs each epoch's steps inside this context. On torch, it is each fetch.
        """
        try:
            with original():
                yield
        except BaseException as error:
            self._listener.failed(error)
            raise
        if self._backend != "torch":
            self._listener.input_ran_out()

    def _loader_hook(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Time one of the loader's epoch hooks, without any stopping of its workers."""
        began = self._clock() - self._stopping_s
        result = original(*args, **kwargs)
        self._listener.loader_hook_ran(max(self._clock() - self._stopping_s - began, 0.0))
        return result

    def _loader_end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._loader_hook(original, *args, **kwargs)
        if self._backend == "torch":
            self._listener.input_ran_out()
        return result

    def _stop_pool(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Time the stopping of a PyDataset's workers.

        Keras waits here for the batches still being made, before it calls the loader's hook.
        """
        began = self._clock()
        result = original(*args, **kwargs)
        self._stopping_s += self._clock() - began
        if self._adapter.for_workers_s is not None:
            self._adapter.for_workers_s += self._clock() - began
        return result

    def _from_pool(self, original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Yield the workers' batches, and time the wait for each.

        The rest of such a fetch carries the batch into TensorFlow, whatever the workers do.
        """
        adapter = self._adapter
        began = self._clock()
        for batch in original(*args, **kwargs):
            adapter.for_workers_s = (adapter.for_workers_s or 0.0) + self._clock() - began
            yield batch
            began = self._clock()

    def _jax_iterator(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._timed(original(*args, **kwargs))

    def _torch_dataloader(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        self.has_torch_workers = loader.num_workers > 0
        # A user's own DataLoader is left alone: its batches are copied inside the step.
        if is_keras_own(type(loader.dataset)) and hasattr(loader.dataset, "iterable"):
            loader.dataset.iterable = self._timed(loader.dataset.iterable)
        return loader

    def _timed(self, source: Iterable[Any]) -> Iterable[Any]:
        if isinstance(source, Iterator):
            return self._batches(source)
        if isinstance(source, _Again):
            return source
        return _Again(lambda: self._batches(source))

    def _batches(self, source: Iterable[Any]) -> Iterator[Any]:
        """Yield the loader's batches, and time it beneath Keras's copy to the device."""
        adapter, clock, fetch = self._adapter, self._clock, self._listener.fetch
        began = clock()
        batches = iter(source)
        adapter.sees_loader = True
        while True:
            try:
                batch = [fetch(batches)]
            except StopIteration:
                adapter.loading_s = None  # this fetch also stops the loader
                return
            adapter.loading_s = (adapter.loading_s or 0.0) + clock() - began
            if adapter.on_batch is not None:
                adapter.on_batch(batch[0])
            yield batch.pop()  # so that this frame does not hold it
            began = clock()


class _Again:
    """Stands in for a source that can be iterated over more than once."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()
