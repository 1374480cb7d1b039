"""Drives a run from Keras's `CallbackList`.

A callback's own hooks see too little: not the time of the callbacks around it, not the raw
logs, and on JAX and torch not even the training thread. So for the length of a fit, the list's
hooks are shadowed on that one instance. The train function is wrapped only from the end of one
hook until Keras calls it, so no callback, checkpoint or later fit can meet the wrapper.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from keras_gpuwatch.backends.copies import Copies
from keras_gpuwatch.backends.keras.call import FitCall, evaluates_as_stock, is_keras2
from keras_gpuwatch.backends.keras.callback_timer import TimedCallback
from keras_gpuwatch.backends.passing import SOURCES, Passing
from keras_gpuwatch.backends.pool import Pool
from keras_gpuwatch.measure.step import Step

if TYPE_CHECKING:
    from keras_gpuwatch.watch.run import Run

_Slot = tuple[dict[str, Any], str]  # where Keras looks up the function that it is about to call


class ListHooks:
    def __init__(self, run: "Run", fit: FitCall, ours: list[Any]) -> None:
        self._run, self._list, self._ours = run, fit.callback_list, ours
        self._stopwatch, self._adapter, self._clock = run.stopwatch, run.adapter, run.adapter.clock
        self._train_slot: _Slot = (vars(run.adapter.model), "train_function")
        self._slot = self._train_slot
        self._on_tensorflow = run.adapter.name == "tensorflow"
        # TensorFlow's iterators are fetched inside the train function whoever wrote the loop.
        self._sees_fetch = fit.is_stock or self._on_tensorflow
        self._epoch_iterator: Any = fit.arguments.get("epoch_iterator")
        self._data_adapter: Any = getattr(self._epoch_iterator, "data_adapter", None)
        if self._data_adapter is None:  # Keras 2
            self._data_adapter = getattr(fit.arguments.get("data_handler"), "_adapter", None)
        self._shadowed: list[tuple[Any, str, Any]] = []  # owner, name, and what it held before
        self._copies, self._pool = Copies(self._clock), Pool(self._clock)
        self._enqueuer: Any = getattr(self._data_adapter, "enqueuer", None)
        self._passing = Passing(self._clock, self._on_tensorflow, self._enqueuer is not None)
        self._step: Step | None = None
        self._first_batch = 0
        self._hooks_mark = 0.0
        self._returned = 0.0
        self._epoch_ended: float | None = None
        self._validated: float | None = None
        self._is_stock = fit.is_stock
        # Keras 2 frees a validation iterator that still has batches on their way, too.
        spent = self._on_tensorflow and not is_keras2(self._list)
        self._only_frees_after_test = spent and evaluates_as_stock(run.adapter.model)
        self._function: Any = None  # set while the wrapper stands in for it
        self._wrapper: Any = self._call

    def install(self) -> None:
        hooks: dict[str, Callable[..., Any]] = {
            "on_epoch_begin": self._epoch_begin,
            "on_epoch_end": self._epoch_end,
            "on_train_batch_begin": self._batch_begin,
            "on_train_batch_end": self._batch_end,
            "on_test_begin": self._test_begin,
            "on_test_end": self._test_end,
            "on_test_batch_begin": self._batch_begin,
            "on_test_batch_end": self._batch_end,
            "on_train_end": self._train_end,
        }
        for name, hook in hooks.items():
            self._shadow(self._list, name, hook)
        self._list.callbacks[:] = [
            callback if callback in self._ours else TimedCallback(callback, self._stopwatch)
            for callback in self._list.callbacks
        ]
        self._stopwatch.times_callbacks = True
        loader_hooks: dict[str, Callable[..., Any]] = {
            "on_epoch_begin": self._loader_hook,
            "on_epoch_end": self._loader_end,
            "get_jax_iterator": self._copies.jax_iterator,
            "get_torch_dataloader": self._copies.torch_dataloader,
        }
        if not is_keras2(self._list):
            loader_hooks |= dict.fromkeys(SOURCES, self._passing.source)
        for name, hook in loader_hooks.items():
            if callable(getattr(self._data_adapter, name, None)):
                self._shadow(self._data_adapter, name, hook)
        if hasattr(pool := self._enqueuer, "stop"):
            self._shadow(pool, "stop", self._pool.stop)
            if self._on_tensorflow and hasattr(pool, "get"):
                self._shadow(pool, "get", self._pool.get)
        # Keras 3 runs each epoch's steps inside this context, except on torch.
        around_steps = hasattr(self._epoch_iterator, "catch_stop_iteration")
        if around_steps and not self._adapter.fetches_before_hooks:
            self._shadow(self._epoch_iterator, "catch_stop_iteration", self._steps)

    def remove(self) -> None:
        self._unwrap()
        for owner, name, earlier in self._shadowed:
            vars(owner).pop(name, None)
            if earlier is not None:
                setattr(owner, name, earlier)
        self._shadowed = []
        self._wrapper = self._epoch_iterator = self._data_adapter = self._enqueuer = None
        self._list.callbacks[:] = [
            callback.release() if type(callback) is TimedCallback else callback
            for callback in self._list.callbacks
        ]

    def _shadow(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        self._shadowed.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, functools.partial(hook, getattr(owner, name)))

    def _epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._epoch_ended is not None:  # Keras 2 has just restarted the input
            self._stopwatch.restart_input(self._epoch_ended)
        original(*args, **kwargs)
        self._run.begin_epoch()

    @contextlib.contextmanager
    def _steps(self, original: Any) -> Iterator[None]:
        with original():
            yield
        self._stopwatch.input_ran_out()

    def _loader_hook(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        began = self._clock() - self._pool.stopping_s
        result = original(*args, **kwargs)
        self._stopwatch.loader_hooks_s += max(self._clock() - self._pool.stopping_s - began, 0.0)
        return result

    def _loader_end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._loader_hook(original, *args, **kwargs)
        if self._adapter.fetches_before_hooks:
            self._stopwatch.input_ran_out()
        return result

    def _epoch_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_unfinished_step()
        stopwatch = self._stopwatch
        validated, self._validated = self._validated, None
        if validated is not None and self._is_stock:  # freeing its iterator can stall
            stopwatch.extend_validation(self._clock() - validated, self._only_frees_after_test)
        began = self._clock() - stopwatch.hooks_s
        original(*args, **kwargs)
        if is_keras2(self._list):
            self._epoch_ended = self._clock()
        # Keras has just waited for any hooks still running on its thread pool.
        waited_s = self._clock() - stopwatch.hooks_s - began
        timed = [c for c in self._list.callbacks if type(c) is TimedCallback]
        slowest = max(timed, key=lambda callback: callback.background_s, default=None)
        if slowest is not None and slowest.background_s > waited_s:
            key = (slowest.__class__.__name__, "background on_train_batch_end")
            stopwatch.hook_seconds[key] = stopwatch.hook_seconds.get(key, 0.0) + waited_s
            stopwatch.hooks_s += waited_s

    def _test_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_unfinished_step()
        self._stopwatch.begin_validation()
        original(*args, **kwargs)
        self._stopwatch.begin_epoch()
        # Later releases of Keras 2 have by now copied the function into a helper object.
        runner = sys._getframe(1).f_locals.get("test_function_runner")
        self._slot = (vars(runner), "_function") if runner else (self._slot[0], "test_function")

    def _test_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_unfinished_step()
        self._slot = self._train_slot
        self._stopwatch.end_validation()
        original(*args, **kwargs)
        self._validated = self._clock()

    def _train_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._run.finish(complete=True)

    def _batch_begin(self, original: Any, batch: int, logs: Any = None) -> None:
        fetched = self._adapter.fetches_before_hooks
        step = self._step = self._run.begin_step(fetched)
        if fetched:
            step.wait_s = step.busy_s = self._clock() - step.start
            if not step.validation:
                try:
                    iterator = getattr(self._epoch_iterator, "_current_iterator", None)
                    self._run.handover.note(iterator, step)
                except Exception as error:  # noqa: BLE001
                    self._lose_sight_of_fetch(error)
        self._first_batch, self._hooks_mark = batch, self._stopwatch.hooks_s
        original(batch, logs)
        fields, name = self._slot
        if self._sees_fetch and (wrapper := self._wrapper) and fields.get(name) is not None:
            self._function, fields[name] = fields[name], wrapper

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        function, step = self._unwrap(), self._step
        assert step is not None
        began = self._clock()
        try:
            args = self._adapter.before_call(function, args, step)
        except Exception as error:  # noqa: BLE001
            self._lose_sight_of_fetch(error)
        try:
            return function(*args, **kwargs)
        finally:
            try:
                self._adapter.after_call(step)
                self._pool.note(step)
                self._passing.note(step)
            except Exception as error:  # noqa: BLE001
                self._lose_sight_of_fetch(error)
            self._returned = self._clock()
            step.busy_s += self._returned - began

    def _batch_end(self, original: Any, batch: int, logs: Any = None) -> None:
        step, self._step, stopwatch = self._step, None, self._stopwatch
        if step is None:
            original(batch, logs)
            return
        if self._function is not None:  # the loop never called it
            self._unwrap()
        if not step.batches:
            step.batches, step.fetch_s = max(batch - self._first_batch + 1, 1), None
        self._copies.take_out_of(step)
        self._run.launched(step, logs)
        began, hooks_s = self._clock(), stopwatch.hooks_s
        try:
            original(batch, logs)
        finally:
            end = self._clock()
            step.end_hooks_s = stopwatch.hooks_s - hooks_s
            step.hooks_s = stopwatch.hooks_s - self._hooks_mark
            step.sync_s = end - began - step.end_hooks_s
            step.busy_s += step.sync_s
            self._run.end_step(step, end)

    def _end_unfinished_step(self) -> None:
        """The data ran out inside a call. On Keras 2 that call may have trained some batches."""
        step, self._step = self._step, None
        self._unwrap()
        if step is not None and step.batches:
            self._run.end_step(step, self._returned)
        self._stopwatch.end_input()
        self._run.captures.end_marker()

    def _unwrap(self) -> Any:
        """Put Keras's function back, unless that is done already, and return it."""
        fields, name = self._slot
        function = self._function
        if function is not None and getattr(fields.get(name), "__self__", None) is self:
            fields[name] = function
        self._function = None
        return fields.get(name)

    def _lose_sight_of_fetch(self, error: Exception) -> None:
        self._sees_fetch = False
        self._run.console.failed("Input wait", error)
