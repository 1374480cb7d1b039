"""Timing on torch, where the batch is fetched before the step's first hook."""

import os
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch

from keras_gpuwatch.backends.adapter import Adapter, Worker
from keras_gpuwatch.measure.captures import Profiler, ProfilerBusy
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.step import Step


class TorchAdapter(Adapter):
    name = "torch"
    fetches_before_hooks = True

    def before_call(self, function: Any, args: tuple[Any, ...], step: Step) -> tuple[Any, ...]:
        if len(args) == 1 and isinstance(args[0], list) and args[0]:
            for batch in args[0]:
                self.count(step, batch)
            step.fetch_s, step.copy_is_serial = step.wait_s, True
        step.launched = self.clock()
        return args

    def fence(self, keras_waits: bool) -> Fence | None:
        if keras_waits or not torch.cuda.is_initialized():
            return None
        devices = [p.device for p in getattr(self.model, "parameters", list)()]
        if not devices:
            return _EventFence(torch.cuda.current_device())
        return next((_EventFence(device) for device in devices if device.type == "cuda"), None)

    def profiler(self) -> Profiler:
        return _TorchProfiler()

    def worker(self) -> Worker:
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return Worker()
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
        return Worker(distributed.get_rank(), distributed.get_world_size(), job)


class _EventFence:
    def __init__(self, device: Any) -> None:
        self._device = device

    def mark(self, logs: Any) -> Any:
        event = torch.cuda.Event(blocking=True)  # so that waiting sleeps, and spins no core
        event.record(torch.cuda.current_stream(self._device))
        return event

    def is_ready(self, token: Any) -> bool:
        with torch.cuda.device(self._device):
            return bool(token.query())

    def wait(self, token: Any) -> None:
        with torch.cuda.device(self._device):  # or this thread would open a context on card 0
            token.synchronize()


class _TorchProfiler:
    name = "torch"

    def __init__(self) -> None:
        self._profile: Any = None
        self._folder = ""

    def start(self, folder: str, host_only: bool) -> None:
        if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise ProfilerBusy
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized() and not host_only:
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        try:
            # Otherwise the profiler belongs to one thread, and no other can stop it after a crash.
            config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        except TypeError:
            raise RuntimeError("captures need a torch whose profiler can span threads") from None
        self._folder = folder
        self._profile = torch.profiler.profile(activities=activities, experimental_config=config)
        with warnings.catch_warnings():  # about profiling in cycles, which this does not
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.start()

    def marker(self, step: int) -> AbstractContextManager[Any]:
        marker: AbstractContextManager[Any] = torch.profiler.record_function(f"ProfilerStep#{step}")
        return marker

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        profile.stop()
        profile.export_chrome_trace(os.path.join(self._folder, "steps.pt.trace.json"))


ADAPTER = TorchAdapter
