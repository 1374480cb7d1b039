"""The user's script under `try` or `verify`: hands its Keras calls to what measures them."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.tune.contain.inside import Inside, enter
from keras_gpuwatch.tune.observe.witness import Witness
from keras_gpuwatch.tune.orders import Message, Order

if TYPE_CHECKING:
    from keras_gpuwatch.tune.script_calls import ScriptCalls


@functools.cache  # Python reads a virtual environment's .pth files twice
def take_over() -> None:
    """Guard this process as Python starts. Nothing heavy is imported until the script does so."""
    try:
        _Child(enter()).install()
    except Exception:  # noqa: BLE001
        traceback.print_exc()  # a script that cannot be contained must not run
        os._exit(1)


class _Child:
    """One guarded Python process of the user's command, with the order that it was given."""

    def __init__(self, inside: Inside) -> None:
        self._inside = inside
        order: Order = inside.ask(Message("hello"))
        self._order = order
        self._witness = Witness(order)
        self._calls: ScriptCalls | None = None  # once measuring has begun
        # It is held during a call. One that is made meanwhile, as by a callback, runs as usual.
        self._in_call = threading.Lock()
        self._pid = 0

    def install(self) -> None:
        """Arrange to take over Keras's calls, once the script imports it."""
        from keras_gpuwatch.backends import sites
        from keras_gpuwatch.backends.keras.imports import patch_keras

        patch_keras(self._around_call, lambda kind, callbacks: callbacks)
        after_import("keras_gpuwatch.callbacks.gpu_watch", self._patch_loops)
        if self._order.task == "search":
            sites.note_sites()
        if self._order.policy:
            after_import("keras", self._set_policy)
            after_import("tf_keras", self._set_policy)
        if self._order.hides_gpu:
            _hide_gpu()

    def _set_policy(self, keras: ModuleType) -> None:
        keras.mixed_precision.set_global_policy(self._order.policy)

    def _around_call(self, kind: Any, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
        """Stand in for `fit`, `evaluate` or `predict`."""
        called_at = time.time()
        if not self._in_call.acquire(blocking=False):
            return method(model, *args, **kwargs)
        try:
            calls = self._measuring(kind)
            if calls is None:
                return method(model, *args, **kwargs)
            with self._ending_on_error():
                from keras_gpuwatch.tune.live.fit_setup import arguments_of
                from keras_gpuwatch.tune.script_calls import AskedCall

                arguments, frame = arguments_of(method, model, args, kwargs), sys._getframe()
                return calls.make(AskedCall(kind, method, model, arguments, frame, called_at))
        finally:
            self._in_call.release()

    def _measuring(self, kind: str) -> "ScriptCalls | None":
        """Return what takes this call, or None if it comes before the first fit to measure.

        The command lets one process measure. Any other that reaches a fit is left waiting.
        """
        if self._pid == os.getpid():
            return self._calls
        if kind != "fit" or not self._inside.ask(Message("fit", os.getpid())):
            return None
        self._inside.hide_output()
        with self._ending_on_error():
            from keras_gpuwatch.tune.script_calls import ScriptCalls

            self._calls = ScriptCalls(self._order, self._witness, self._inside.ask, self._end)
        self._pid = os.getpid()
        atexit.register(self._at_exit)
        gc.freeze()  # each timing begins with a collection, which need not go through the framework
        return self._calls

    def _at_exit(self) -> None:
        """Tell the command that the script has come to its own end, and with what error."""
        if self._pid == os.getpid():
            error = getattr(sys, "last_value", None)
            last_words = error and "".join(traceback.format_exception_only(error))
            self._inside.ask(Message("exit", (self._witness.trace(), last_words)))

    def _patch_loops(self, module: ModuleType) -> None:
        """Have a hand-written loop run its body on whatever batches the trials give it."""
        original = module.GPUWatch.training

        @contextlib.contextmanager
        def training(watch: Any, model: Any = None) -> Iterator[Any]:
            calls = None if self._in_call.locked() else self._measuring("fit")
            if calls is None:
                with original(watch, model) as loop:
                    yield loop
                return
            if self._order.task != "search":
                why = "it trains in a hand-written loop, and only `fit` can be verified."
                self._end("refused", why)
            self._in_call.acquire()
            with self._ending_on_error():
                yield SimpleNamespace(batches=self._loop_batches(calls, original, watch, model))
            self._end("refused", "the loop ended before it could be timed.")

        module.GPUWatch.training = training

    def _loop_batches(
        self, calls: "ScriptCalls", training: Any, watch: Any, model: Any
    ) -> Callable[[Any], Iterator[Any]]:
        """Return what feeds the loop. It keeps its own thread, so the search runs on another."""
        from keras_gpuwatch.tune.live.loop_runner import LoopRunner

        runner, started = LoopRunner(model, training, calls.sign_of_life), threading.Event()

        def search(start_search: Callable[[], None]) -> None:
            with self._ending_on_error():
                start_search()
            self._end("done")

        def batches(data: Any) -> Iterator[Any]:
            if not started.is_set():
                started.set()
                start_search = calls.loop_search(runner, model, data, watch, sys._getframe())
                threading.Thread(target=search, args=(start_search,), daemon=True).start()
            return runner.batches()

        return batches

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """End the run on an error of a call that we made, which the script must not catch."""
        try:
            yield
        except BaseException:  # noqa: BLE001
            self._end("failed", traceback.format_exc())

    def _end(self, how: Any, value: Any = None) -> NoReturn:
        """Wait for the command to kill this process, so that no `finally` or `atexit` runs."""
        with contextlib.suppress(BaseException):
            self._inside.ask(Message(how, value))
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1)


def _hide_gpu() -> None:
    """Hide it by each framework's own switch, since a script may set CUDA_VISIBLE_DEVICES."""
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu", KERAS_TORCH_DEVICE="cpu")
    after_import("tensorflow", lambda tf: tf.config.set_visible_devices([], "GPU"))
