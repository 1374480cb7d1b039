"""What is kept of an exception: never the exception itself, whose frames hold the model."""

from typing import Any, NamedTuple

import psutil

from keras_gpuwatch.backends import errors
from keras_gpuwatch.backends.keras.layers import is_under_strategy
from keras_gpuwatch.backends.keras.sizes import activations
from keras_gpuwatch.measure.step import StepPlace
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.record.model import OutOfMemory


class Failure(NamedTuple):
    error_id: int  # the same error passes several hooks on its way out
    name: str
    moment: float
    out_of_memory: OutOfMemory | None


def note_failure(
    error: BaseException, stopwatch: Stopwatch, step: StepPlace | None, model: Any
) -> Failure:
    """Describe an error. `step` is the one that was open, if any."""
    moment = stopwatch.clock()
    memory = None
    if errors.is_out_of_memory(error):
        if step is None:
            validating = stopwatch.validating
            number = stopwatch.steps
            shape = None
        else:
            validating = step.validation
            number = step.trained_before if validating else step.trained_before + 1
            shape = next(filter(None, step.shapes or ()), None)
        memory = OutOfMemory(
            step=number,
            on_host=errors.is_on_host(error),
            in_validation=validating,
            asked_mib=errors.asked_mib(error),
            batch_shape=shape,
            activations=activations(model, shape, error) if shape else (),
            purpose=errors.purpose(error),
            host_mib=psutil.virtual_memory().total / 2**20,
            under_strategy=is_under_strategy(model),
        )
    return Failure(id(error), type(error).__name__, moment, memory)
