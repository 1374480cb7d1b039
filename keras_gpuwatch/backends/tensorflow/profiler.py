"""TensorFlow's profiler."""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.profiler import profiler_v2

from keras_gpuwatch.measure.captures import ProfilerBusy


class TensorFlowProfiler:
    name = "tensorflow"

    def __init__(self) -> None:
        self._session: Any = None

    def start(self, folder: str, host_only: bool) -> None:
        options = tf.profiler.experimental.ProfilerOptions(device_tracer_level=int(not host_only))
        try:
            tf.profiler.experimental.start(folder, options)
        except tf.errors.AlreadyExistsError:
            raise ProfilerBusy from None
        self._session = getattr(profiler_v2, "_profiler", None)

    def marker(self, step: int) -> AbstractContextManager[Any]:
        # XProf finds steps by this name and `_r`, and their input time by the fetch inside.
        marker: AbstractContextManager[Any]
        marker = tf.profiler.experimental.Trace("train", step_num=step, _r=1)
        return marker

    def stop(self) -> None:
        session, self._session = self._session, None
        if session is not getattr(profiler_v2, "_profiler", None):
            raise RuntimeError("other code stopped the profiler in the middle of our capture")
        del session  # the profiler is free only once nothing refers to its session
        tf.profiler.experimental.stop()
