"""Tells the listener what a Keras `CallbackList` is told.

A callback's own hooks see too little: not the time of the callbacks around it, not the raw
logs, and on JAX and torch not even the training thread. So for the length of a call, the list's
hooks are shadowed on that one instance. The train function is wrapped only from the end of one
hook until Keras calls it, so no callback, checkpoint or later fit can meet the wrapper.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter, is_keras_own
from keras_gpuwatch.backends.keras.call import MODES, FrameEnd, KerasCall, has_hook, is_keras2_list
from keras_gpuwatch.backends.keras.callback_times import CallbackTimes
from keras_gpuwatch.backends.keras.feed import Feed
from keras_gpuwatch.backends.overrides import NameMoved, Overrides
from keras_gpuwatch.backends.private import require
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.console import AlreadySaid, Console
from keras_gpuwatch.measure.listener import Listener
from keras_gpuwatch.record.report import CallKind

_Slot = tuple[dict[str, Any], str]  # where Keras looks up the function that it is about to call


class _Wrapper(functools.partial[Any]):
    """Stands in for Keras's function, and can be told from any other by its type."""


def hooks_of(callback_list: Any) -> "ListHooks | None":
    """Return what watches this list, if anything does."""
    hook = getattr(callback_list, "__dict__", {}).get("on_epoch_end")
    owner = getattr(getattr(hook, "func", None), "__self__", None)
    return owner if isinstance(owner, ListHooks) else None


def timed_for_first_hook(callback_list: Any, kind: CallKind) -> Any:
    """Return the list on which to run the call's first hook, so that each callback is timed."""
    hooks = hooks_of(callback_list)
    if hooks is None or not is_keras_own(type(callback_list)):
        return callback_list
    return hooks.twin_for(f"on_{MODES[kind]}_begin")


def before_first_hook(callback_list: Any, start_watching: Callable[[Any], None]) -> None:
    """Have `start_watching` called with the list, before any callback's `on_train_begin`."""
    list_ref = weakref.ref(callback_list)

    def on_train_begin(*args: Any, **kwargs: Any) -> Any:
        owner: Any = list_ref()
        del vars(owner)["on_train_begin"]
        start_watching(owner)
        return type(owner).on_train_begin(timed_for_first_hook(owner, "fit"), *args, **kwargs)

    vars(callback_list).setdefault("on_train_begin", on_train_begin)


class ListHooks:
    """The driver that shadows the hooks of one list.

    Only the list holds this, so that the model goes when a call that raised is dropped.
    """

    def __init__(
        self,
        call: KerasCall,
        callbacks: Sequence[Any],
        listener: Listener,
        adapter: Adapter,
        feed: Feed,
        console: Console,
    ) -> None:
        """`callbacks` are those in the list that are not ours."""
        self._callbacks = callbacks
        self._listener = listener
        self._clock = listener.clock
        self._console = console
        self._adapter = adapter
        self._feed = feed
        self._mode = MODES[call.kind]
        self._list = weakref.ref(call.callback_list)
        self._frame_ended = FrameEnd(call.frame)
        self._times = CallbackTimes(call.callback_list, listener)
        self._overrides = Overrides()
        self._is_stock = call.is_stock
        self._keras2 = is_keras2_list(call.callback_list)
        on_tensorflow = adapter.name == "tensorflow"
        # TensorFlow's iterators are fetched inside the train function whoever wrote the loop.
        self._sees_fetch = call.is_stock or (on_tensorflow and call.kind == "fit")
        # Keras 2 frees a validation iterator that still has batches on their way, too.
        stock_evaluate = is_keras_own(getattr(adapter.model(), "evaluate", None))
        self._only_frees_after_test = on_tensorflow and not self._keras2 and stock_evaluate
        self._slot = self._main_slot = self._slot_for(self._mode, call.frame)
        self._validating = False
        # By name: the list's own batch hook, and the same with its callbacks timed.
        self._batch_hooks: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._begin_hook: Callable[..., Any]
        self._end_hook: Callable[..., Any]
        self._first_batch = 0
        self._epoch_ended: float | None = None
        self._validated: float | None = None
        self._function: Any = None  # the latest that the wrapper stood in for
        self._is_wrapped = False
        self._thread = threading.get_ident()

    def install(self) -> None:
        hooks: dict[str, Callable[..., Any]] = {
            "on_epoch_begin": self._epoch_begin,
            "on_epoch_end": self._epoch_end,
        }
        modes = [self._mode]
        if self._mode == "train":
            modes.append("test")
            hooks |= {"on_test_begin": self._test_begin, "on_test_end": self._test_end}
        hooks[f"on_{self._mode}_end"] = self._end
        owner = self._list()
        for name, hook in hooks.items():
            self._overrides.set(owner, name, functools.partial(hook, self._original(name)))
        for mode in modes:
            for side, hook in (("begin", self._batch_begin), ("end", self._batch_end)):
                name = f"on_{mode}_batch_{side}"
                timed = self._original(name)
                self._batch_hooks[name] = self._plain(name) or timed, timed
                self._overrides.set(owner, name, hook)
        self._choose_batch_hooks()
        try:
            require(Feature.INPUT_WAIT)
            self._feed.install(self._overrides)
        except (AlreadySaid, NameMoved) as error:
            self._lose_sight_of_fetch(error)

    def twin_for(self, hook: str) -> Any:
        """Return the list's twin, which times its callbacks, for a run of that hook."""
        self._times.hook = hook
        return self._times.twin

    def has_ended(self) -> bool:
        return self._list() is None or self._frame_ended()

    def remove(self) -> None:
        """Unhook, and break the cycles that would keep the model alive. For any thread."""
        self._unwrap()
        self._overrides.remove()
        self._feed.release()
        self._frame_ended = FrameEnd(None)
        self._times.release(forget_all=self._list() is None)
        self._slot = self._main_slot = ({}, "")
        self._callbacks = ()

    def _original(self, name: str) -> Callable[..., None]:
        """Return a function that runs the list's own hook, and times its callbacks."""
        owner, times, listener = self._list(), self._times, self._listener
        if is_keras_own(type(owner)) and name not in vars(owner):
            hook = functools.partial(getattr(type(owner), name), times.twin)
        else:  # the user's own code must not meet the twin
            hook = functools.partial(times.as_one, getattr(owner, name), type(owner).__name__)

        def original(*args: Any, **kwargs: Any) -> None:
            times.hook = name
            try:
                hook(*args, **kwargs)
            except BaseException as error:
                listener.failed(error)
                raise

        return original

    def _plain(self, name: str) -> Callable[..., None] | None:
        """Return Keras's own hook, if that is all that the list has. It does not hold the list."""
        owner = self._list()
        if is_keras_own(type(owner)) and name not in vars(owner):
            return functools.partial(getattr(type(owner), name), self._times.untimed_twin)
        return None

    def _choose_batch_hooks(self) -> None:
        """Choose the list's batch hooks for the steps that follow."""
        mode = "test" if self._validating else self._mode
        self._begin_hook = self._batch_hook(f"on_{mode}_batch_begin")
        self._end_hook = self._batch_hook(f"on_{mode}_batch_end")

    def _batch_hook(self, name: str) -> Callable[..., Any]:
        """Return that hook, timed only if one of the callbacks has it, since timing costs too."""
        plain, timed = self._batch_hooks[name]
        if any(has_hook(callback, name) for callback in self._callbacks):
            return timed
        return plain

    def _slot_for(self, mode: str, frame: Any) -> _Slot:
        """Return the dict and the key under which Keras looks up the function of that mode."""
        # Later releases of Keras 2 have copied the test function into a helper object.
        if frame and self._keras2:
            runner = frame.f_locals.get("test_function_runner")
            if runner is not None:
                return vars(runner), "_function"
        return vars(self._adapter.model()), f"{mode}_function"

    def _epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._epoch_ended is not None:  # Keras 2 has just restarted the input
            self._listener.input_restarted(self._epoch_ended)
        original(*args, **kwargs)
        self._begin_steps(args[0] if args and type(args[0]) is int else None)

    def _epoch_end(self, original: Any, epoch: int, logs: Any = None) -> None:
        listener, times = self._listener, self._times
        self._end_steps()
        validated, self._validated = self._validated, None
        if validated is not None and self._is_stock:  # freeing its iterator can stall
            listener.validation_went_on(self._clock() - validated, self._only_frees_after_test)
        if figures := listener.epoch_figures():
            logs = {**(logs or {}), **figures}
        losses = [logs.get(name) if logs else None for name in ("loss", "val_loss")]
        began = self._clock()
        times.first_began = None
        original(epoch, logs)
        listener.epoch_ended(epoch, *losses)
        if self._keras2:
            self._epoch_ended = self._clock()
        # Before the first callback, Keras waited for any hooks still running on its thread pool.
        waited_s = (times.first_began or began) - began
        slowest = max(times.background_s.copy().items(), key=lambda item: item[1], default=None)
        if slowest is not None and slowest[1] > waited_s:
            listener.callback_ran(slowest[0], "background on_train_batch_end", waited_s)

    def _test_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_steps()
        self._listener.validation_began()
        self._validating = True
        original(*args, **kwargs)
        self._begin_steps()
        with self._console.guard("Input wait"):
            self._slot = self._slot_for("test", sys._getframe(1))

    def _test_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_steps()
        self._slot = self._main_slot
        self._validating = False
        self._choose_batch_hooks()
        self._listener.validation_ended()
        original(*args, **kwargs)
        self._validated = self._clock()

    def _end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._end_steps()
        original(*args, **kwargs)
        self._listener.finished()

    def _begin_steps(self, epoch: int | None = None) -> None:
        self._choose_batch_hooks()
        self._listener.epoch_began(epoch)

    def _end_steps(self) -> None:
        self._unwrap()
        self._listener.steps_ended()

    # The next three run for every step, so they call as few functions as they can.

    def _batch_begin(self, batch: int, logs: Any = None) -> None:
        adapter = self._adapter
        self._first_batch = batch
        start = self._listener.step_began(adapter.fetches_before_hooks)
        if adapter.fetches_before_hooks:
            adapter.fetch_s = self._clock() - start
        try:
            self._begin_hook(batch, logs)
        except BaseException as error:
            self._listener.failed(error)
            raise
        fields, name = self._slot
        function = fields.get(name)
        # Another thread may be predicting with the same model, and be watched too.
        if self._sees_fetch and function is not None and type(function) is not _Wrapper:
            wrapper = _Wrapper(self._call)
            self._function = function
            self._is_wrapped = True
            fields[name] = wrapper
        adapter.called = self._clock() - adapter.fetch_s

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        """Stand in for Keras's function for one call, and put that back first."""
        function = self._function
        fields, name = self._slot
        if threading.get_ident() != self._thread or not self._is_wrapped:
            return function(*args, **kwargs)
        self._is_wrapped = False
        fields[name] = function
        if not self._is_stock and _is_for_one_batch(sys._getframe(1)):
            return function(*args, **kwargs)
        try:
            args = self._adapter.before_call(function, args)
            if self._feed.has_torch_workers:
                self._feed.follow_torch_workers()
        except Exception as error:  # noqa: BLE001
            self._lose_sight_of_fetch(error)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._listener.failed(error)
            raise

    def _batch_end(self, batch: int, logs: Any = None) -> None:
        listener = self._listener
        if self._is_wrapped:  # the loop never called it
            self._unwrap()
        if listener.follows_launch:
            listener.step_launched(logs)
        returned = self._clock()
        try:
            self._end_hook(batch, logs)
        except BaseException as error:
            listener.failed(error)
            raise
        finally:
            listener.step_ended(returned, self._clock(), batch - self._first_batch + 1, logs)

    def _unwrap(self) -> None:
        """Put Keras's function back, unless that is done already."""
        fields, name = self._slot
        was_wrapped, self._is_wrapped = self._is_wrapped, False
        if was_wrapped and type(fields.get(name)) is _Wrapper:
            fields[name] = self._function

    def _lose_sight_of_fetch(self, error: Exception) -> None:
        self._console.failed("Input wait", error)
        self._sees_fetch = False


def _is_for_one_batch(frame: Any) -> bool:
    """Whether the caller is the like of `train_on_batch`, whose batch was fetched unseen."""
    return bool(frame.f_code.co_name.endswith("_on_batch"))
