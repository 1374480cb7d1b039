"""torch's profiler. Keras names no layers there, so they are marked for the capture's length."""

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_gpuwatch.backends.giving_way import give_way_to_others
from keras_gpuwatch.backends.keras.layers import timed_parts
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.measure.captures import FETCH, ProfilerBusy

TRACE_FILE = "steps.pt.trace.json"


def step_name(step: int, batches: int) -> str:
    """Return the name that marks a call of the train function in a trace."""
    if batches > 1:
        return f"ProfilerStep#{step} x{batches}"
    return f"ProfilerStep#{step}"


class TorchProfiler:
    name = "torch"

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = model
        self._overrides = Overrides()
        self._profile: Any = None
        self._folder = ""

    def start(self, folder: str, give_way: Callable[[], None]) -> None:
        on_this_thread = private(torch.autograd, "_profiler_enabled")
        if private(torch.autograd.profiler, "_is_profiler_enabled") or on_this_thread():
            raise ProfilerBusy
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        try:
            # Otherwise the profiler belongs to one thread, and no other can stop it after a crash.
            config = private(torch, "_C._profiler._ExperimentalConfig")(profile_all_threads=True)
        except TypeError:
            raise RuntimeError("captures need a torch whose profiler can span threads") from None
        self._folder = folder
        self._profile = torch.profiler.profile(activities=activities, experimental_config=config)
        with warnings.catch_warnings():  # about profiling in cycles, which this does not
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.start()
        if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
            with _range("keras-gpuwatch: on a GPU"):  # so that a reader can tell if CUPTI failed
                pass
        self._overrides = give_way_to_others(give_way)
        self._mark_parts(self._model())

    def marker(self, step: int, batches: int) -> AbstractContextManager[Any]:
        return _range(step_name(step, batches))

    def fetch_marker(self) -> AbstractContextManager[Any]:
        return _range(FETCH)

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        try:
            profile.stop()
        finally:
            self._overrides.remove()
        profile.export_chrome_trace(os.path.join(self._folder, TRACE_FILE))

    def _mark_parts(self, model: Any) -> None:
        for owner, method, scope in timed_parts(model):
            self._overrides.wrap(owner, method, functools.partial(_marked, f"keras:{scope}"))


def _range(name: str) -> AbstractContextManager[Any]:
    marker: AbstractContextManager[Any] = torch.profiler.record_function(name)
    return marker


def _marked(name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _range(name):
        return method(*args, **kwargs)
