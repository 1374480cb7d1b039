"""Describes the weights that a fit starts from, and whether an initializer made them."""

import functools
import time
import warnings
from typing import Any

import numpy as np

from keras_gpuwatch.backends.keras.layers import every_layer, is_keras
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.observation import Weight
from keras_gpuwatch.tune.live.weights import StartingWeights, is_seed
from keras_gpuwatch.tune.observe.parts import is_variable
from keras_gpuwatch.tune.observe.sketch import on_host

_REDRAWING_S = 1.0
_PROBED = 4096


def weights_of(model: Any, weights: StartingWeights) -> tuple[Weight, ...]:
    """Describe each variable, holding no more than one of the frozen ones at a time."""
    owners = {
        id(value): (layer, name.strip("_"))
        for layer in every_layer(model)
        for name, value in vars(layer).items()
        if is_variable(value)
    }
    deadline = time.monotonic() + _REDRAWING_S
    found = []
    for variable in weights.variables():
        value = weights.value(variable)
        name = str(getattr(variable, "path", None) or variable.name).removesuffix(":0")
        figures = _figures(value)
        is_drawn = False
        if figures[1] and id(variable) in owners and time.monotonic() < deadline:
            is_drawn = _is_drawn(value, *owners[id(variable)])
        found.append(Weight(name, value.shape, figures, is_seed(variable), is_drawn))
    return tuple(found)


def _figures(value: Any) -> tuple[float, float, float]:
    if value.dtype.kind in "OSU" or not value.size:
        return 0.0, 0.0, 0.0
    numbers = value.reshape(-1).astype("float32", copy=False)
    probed = numbers[:: numbers.size // _PROBED + 1]
    probe = probed @ _probe_weights()[: probed.size] / probed.size**0.5
    return float(numbers.mean()), float(numbers.std()), float(probe)


@functools.cache
def _probe_weights() -> Any:
    return np.random.default_rng(0).standard_normal(_PROBED)


def _is_drawn(value: Any, layer: Any, attribute: str) -> bool:
    """Whether the layer's initializer, which keeps its seed, makes these values again."""
    for name, initializer in vars(layer).items():
        if is_keras(initializer, "Initializer") and name.partition("_")[0] in attribute:
            with ignoring(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Keras 2 warns of just that
                if np.allclose(on_host(initializer(value.shape)), value, rtol=1e-5, atol=1e-7):
                    return True
    return False
