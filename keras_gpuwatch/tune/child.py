"""The user's script under `try` or `verify`: it runs up to its fit, and never gets past it."""

import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.tune.contain.inside import Inside, enter
from keras_gpuwatch.tune.orders import Message, Order

_BEAT_S = 0.5


@functools.cache  # Python reads a virtual environment's .pth files twice
def take_over() -> None:
    """Called as Python starts, so it imports nothing heavy until the script does."""
    try:
        _Child(enter()).install()
    except Exception:  # noqa: BLE001
        traceback.print_exc()  # a script that cannot be contained must not run
        os._exit(1)


class _Child:
    def __init__(self, inside: Inside) -> None:
        self._inside, self._ask = inside, inside.ask
        self._beaten, self._is_in_trials = 0.0, False
        self._order: Order = self._ask(Message("hello"))
        self._restore_entropy: Callable[[], None] = lambda: None

    def install(self) -> None:
        from keras_gpuwatch.backends import randomness, sites
        from keras_gpuwatch.backends.keras.imports import patch_keras
        from keras_gpuwatch.tune.observe import stand_ins

        order = self._order
        patch_keras(self._around_call, lambda kind, callbacks: None)
        after_import("keras_gpuwatch.callbacks.gpu_watch", self._patch_loops)
        stand_ins.install(
            order.sources,
            self._inside.audit_handlers,
            lambda path: self._ask(Message("used", path)),
        )
        if order.task == "try":
            sites.note_sites()
        elif not order.is_worker:
            self._restore_entropy = randomness.seed_from_the_start()
        for name in ("keras", "tf_keras") if order.policy else ():
            after_import(name, lambda k: k.mixed_precision.set_global_policy(order.policy))

    def _is_the_fit(self) -> bool:
        """A fit that a callback makes runs as usual. Any other process that reaches one waits."""
        return not self._is_in_trials and bool(self._ask(Message("fit", os.getpid())))

    def _around_call(self, kind: str, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
        called_at = time.time()
        if kind != "fit" or not self._is_the_fit():
            return method(model, *args, **kwargs)
        frame = sys._getframe()

        def make_job() -> Any:
            from keras_gpuwatch.tune.live.fit_setup import arguments_of
            from keras_gpuwatch.tune.live.job import fit_runner

            arguments = {"epochs": 1, **arguments_of(method, model, args, kwargs)}
            return self._job(
                model, arguments, frame, called_at, fit_runner(model, method, self._beat)
            )

        self._begin()
        self._run(make_job)

    def _patch_loops(self, module: ModuleType) -> None:
        original = module.GPUWatch.training

        @contextlib.contextmanager
        def training(watch: Any, model: Any = None) -> Iterator[Any]:
            called_at = time.time()
            if not self._is_the_fit():
                with original(watch, model) as loop:
                    yield loop
                return
            self._begin()
            if self._order.task == "verify":
                self._end(
                    "refused", "it trains in a hand-written loop, and only `fit` can be verified."
                )
            from keras_gpuwatch.tune.live.loop_runner import LoopRunner

            runner, started = LoopRunner(model, original, self._beat), list[Any]()

            def batches(data: Any) -> Iterator[Any]:
                if not started:
                    frame = sys._getframe()
                    job = functools.partial(
                        self._job,
                        model,
                        {"x": data, "callbacks": [watch]},
                        frame,
                        called_at,
                        lambda _: runner,
                    )
                    started.append(threading.Thread(target=self._run, args=(job,), daemon=True))
                    started[0].start()
                return runner.batches()

            try:
                yield SimpleNamespace(batches=batches)
            except BaseException:  # noqa: BLE001
                self._end("failed", traceback.format_exc())
            self._end("refused", "the loop ended before it could be timed.")

        module.GPUWatch.training = training

    def _job(
        self, model: Any, arguments: dict[str, Any], frame: FrameType, called_at: float, runner: Any
    ) -> Any:
        from keras_gpuwatch.backends import sites
        from keras_gpuwatch.tune.live.callbacks import is_stock
        from keras_gpuwatch.tune.live.job import Job, Origin

        order = self._order
        data = {"training": arguments.get("x"), "validation": arguments.get("validation_data")}
        found = sites.source_of(frame), sites.sites_of(frame, model, data)
        origin = Origin(*found, called_at - order.launched_at, sites.is_under_main_guard(frame))
        # With the network open, a tracker's own threads could log the trials.
        runs = is_stock if order.allow_network else lambda callback: True
        return Job(model, arguments, origin, order.scratch, runner, runs)

    def _begin(self) -> None:
        self._is_in_trials = True
        self._restore_entropy()
        self._inside.hide_output()
        gc.freeze()  # each timing begins with a collection, which need not go through the framework

    def _run(self, make_job: Callable[[], Any]) -> NoReturn:
        order = self._order
        try:
            from keras_gpuwatch.tune.live.job import Distributed

            try:
                job = make_job()
            except Distributed as why:
                self._end("refused", str(why))
            if order.task == "verify":
                from keras_gpuwatch.tune.side import run_side

                self._end("done", run_side(job, order))
            from keras_gpuwatch.tune.session import Session

            tell = lambda progress: self._ask(Message("news", progress))  # noqa: E731
            Session(job, order.only, order.seconds, tell, self._ask(Message("progress"))).run()
        except BaseException:  # noqa: BLE001
            self._end("failed", traceback.format_exc())
        self._end("done")

    def _beat(self) -> None:
        if time.monotonic() - self._beaten > _BEAT_S:
            self._beaten = time.monotonic()
            self._ask(Message("news"))

    def _end(self, how: Any, value: Any = None) -> NoReturn:
        """The command then kills this process, so that no `finally` or `atexit` runs."""
        with contextlib.suppress(BaseException):
            self._ask(Message(how, value))
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1)
