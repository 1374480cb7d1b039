"""The user's script under `keras-gpuwatch try`: it runs up to its fit, and never gets past it."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

VARIABLE = "KERAS_GPUWATCH_TRY"  # names the folder through which the two processes talk
ORDER, PROGRESS, BEAT, LOG = "order.json", "progress.json", "beat", "log"


@functools.cache  # Python reads a virtual environment's .pth files twice
def take_over() -> None:
    """Called as Python starts, so it imports nothing heavy until the script does."""
    from wrapt import register_post_import_hook

    from keras_gpuwatch.backends.keras.imports import patch_keras

    child = _Child(Path(os.environ[VARIABLE]))
    patch_keras(child.around_call, lambda kind, callbacks: None)
    register_post_import_hook(child.patch_loops, "keras_gpuwatch.callbacks.gpu_watch")


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._order = json.loads((folder / ORDER).read_text(encoding="utf-8"))
        self._fits, self._beaten = 0, 0.0

    def around_call(self, kind: str, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
        if kind != "fit" or not self._is_next():
            return method(model, *args, **kwargs)
        self._begin(model)
        from keras_gpuwatch.trials.preparing import fit_job

        scratch = str(self._folder)
        self._run(lambda: fit_job(method, model, (args, kwargs), scratch, self._beat, guarded=True))

    def patch_loops(self, module: ModuleType) -> None:
        original = module.GPUWatch.training

        @contextlib.contextmanager
        def training(watch: Any, model: Any = None) -> Iterator[Any]:
            if not self._is_next():
                with original(watch, model) as loop:
                    yield loop
                return
            try:
                yield SimpleNamespace(batches=lambda data: self._feed(original, watch, model, data))
            except BaseException as error:  # noqa: BLE001
                self._fail(error)
            self._refuse("the loop ended, or left `run.batches`, before it could be timed.")

        module.GPUWatch.training = training

    def _feed(self, training: Any, watch: Any, model: Any, data: Any) -> Iterator[Any]:
        from keras_gpuwatch.backends.places import users_frame
        from keras_gpuwatch.trials.callbacks import TRACKERS, names_in
        from keras_gpuwatch.trials.job import Job, Setup
        from keras_gpuwatch.trials.loop_runner import LoopRunner
        from keras_gpuwatch.trials.preparing import own_data

        frame, scratch = users_frame(sys._getframe()), str(self._folder)
        if tracker := TRACKERS.search(" ".join(names_in(frame.f_code, frame.f_globals))):
            self._refuse(f"the loop's code uses {tracker[0]}, to which its trials would be logged.")
        self._begin(model)
        runner = LoopRunner(model, training, self._beat)

        def job() -> Job:
            return Job(runner, Setup(own_data(data, scratch)), scratch, log_dir=watch.log_dir)

        threading.Thread(target=self._run, args=(job,), daemon=True).start()
        return runner.batches()

    def _is_next(self) -> bool:
        self._fits += 1
        return bool(self._fits == self._order["fit"])

    def _begin(self, model: Any) -> None:
        from keras_gpuwatch.trials import guard
        from keras_gpuwatch.trials.preparing import refuse_distributed

        for name in (VARIABLE, "KERAS_GPUWATCH"):  # a spawned loader runs the script's top again
            os.environ.pop(name, None)
        try:
            refuse_distributed(model)
        except ValueError as why:
            self._refuse(str(why))
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        guard.install()
        log = os.open(self._folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        self._beat()

    def _run(self, make_job: Callable[[], Any]) -> NoReturn:
        from dataclasses import replace

        from keras_gpuwatch.trials.session import Session

        try:
            job, progress = make_job(), read_progress(self._folder)
            if progress.without_callbacks:
                job = replace(job, base=replace(job.base, callbacks=()))
            Session(job, self._order["only"], self._order["seconds"], self._tell, progress).run()
        except BaseException as error:  # noqa: BLE001
            self._fail(error)
        os._exit(0)  # not even the script's `finally` and `atexit` run

    def _beat(self) -> None:
        """Tell the parent that steps are being taken, and end if it has gone."""
        if time.monotonic() - self._beaten > 0.5:
            import psutil

            self._beaten = time.monotonic()
            if not psutil.pid_exists(self._order["parent"]):
                os._exit(1)
            (self._folder / BEAT).touch()

    def _tell(self, progress: Any) -> None:
        write_progress(self._folder, progress)

    def _fail(self, error: BaseException) -> NoReturn:
        from keras_gpuwatch.trials.guard import WouldWrite

        if isinstance(error, WouldWrite):
            self._refuse(f"the loop's body {error}, which a trial must not do.")
        traceback.print_exception(error)
        sys.stderr.flush()
        os._exit(1)

    def _refuse(self, why: str) -> NoReturn:
        from dataclasses import replace

        self._tell(replace(read_progress(self._folder), refusal=why))
        os._exit(2)


def read_progress(folder: Path) -> Any:
    from keras_gpuwatch.record.codec import decode
    from keras_gpuwatch.trials.progress import Progress

    file = folder / PROGRESS
    return decode(Progress, json.loads(file.read_bytes())) if file.exists() else Progress()


def write_progress(folder: Path, progress: Any) -> None:
    from keras_gpuwatch.record.codec import dumps
    from keras_gpuwatch.store import files

    files.replace(str(folder / PROGRESS), dumps(progress).encode())
