"""Timing on torch, where the batch is fetched before the step's first hook."""

import os
import sys
from typing import Any

import torch

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.torch.profiler import TorchProfiler
from keras_gpuwatch.measure.captures import Profiler
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.step import Fetches, Shapes
from keras_gpuwatch.record.report import Worker


class TorchAdapter(Adapter):
    name = "torch"
    fetches_before_hooks = True
    _in_keras = False

    def before_call(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) == 1 and isinstance(args[0], list):
            self._in_keras = True
            for batch in args[0]:
                self.see(batch)
        return args

    def open_call(self, seen: tuple[Shapes, ...]) -> Fetches:
        return super().open_call(seen)._replace(copy_is_serial=self._in_keras)

    def fence(self) -> Fence | None:
        if not torch.cuda.is_initialized():
            return None
        devices = [weight.device for weight in getattr(self.model(), "parameters", list)()]
        if not devices:
            return _EventFence(torch.cuda.current_device())
        return next((_EventFence(device) for device in devices if device.type == "cuda"), None)

    def profiler(self) -> Profiler:
        return TorchProfiler(self.model)

    def compiling_s(self) -> float:
        times = private(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics") or {}
        return float(sum(times.get("_compile.compile_inner", ())))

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


ADAPTER = TorchAdapter
