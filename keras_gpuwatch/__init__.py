"""See whether a Keras fit uses the GPU, where its time goes, and what to change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_gpuwatch.autoload import disable, enable
    from keras_gpuwatch.callbacks.background_checkpoint import BackgroundCheckpoint
    from keras_gpuwatch.callbacks.device_placement import DevicePlacement
    from keras_gpuwatch.callbacks.gpu_monitor import GPUMonitor
    from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
    from keras_gpuwatch.callbacks.profiler_trigger import ProfilerTrigger
    from keras_gpuwatch.callbacks.step_timer import StepTimer
    from keras_gpuwatch.keeping import keep_decoded
    from keras_gpuwatch.record.codec import ReportError
    from keras_gpuwatch.record.report import Report
    from keras_gpuwatch.store.reports import load_report
    from keras_gpuwatch.tune.in_process import try_changes

__version__ = "0.4.0"
__all__ = [
    "BackgroundCheckpoint",
    "DevicePlacement",
    "GPUMonitor",
    "GPUWatch",
    "ProfilerTrigger",
    "Report",
    "ReportError",
    "StepTimer",
    "disable",
    "enable",
    "keep_decoded",
    "load_report",
    "try_changes",
]

# Names load on first use, because the callbacks import Keras.
_HOMES = {
    "BackgroundCheckpoint": "callbacks.background_checkpoint",
    "DevicePlacement": "callbacks.device_placement",
    "GPUMonitor": "callbacks.gpu_monitor",
    "GPUWatch": "callbacks.gpu_watch",
    "ProfilerTrigger": "callbacks.profiler_trigger",
    "Report": "record.report",
    "ReportError": "record.codec",
    "StepTimer": "callbacks.step_timer",
    "disable": "autoload",
    "enable": "autoload",
    "keep_decoded": "keeping",
    "load_ipython_extension": "notebook.extension",
    "load_report": "store.reports",
    "try_changes": "tune.in_process",
    "unload_ipython_extension": "notebook.extension",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
