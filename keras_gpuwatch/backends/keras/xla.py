"""Whether Keras would honour `jit_compile=True`."""

import sys
from types import SimpleNamespace

from keras_gpuwatch.backends.private import private


def refuses_xla_for_any_model() -> bool:
    """Whether Keras would turn XLA off even for an empty model.

    Keras 3 does so under op determinism and on Apple's GPUs.
    """
    supports = private(sys.modules.get("keras.src.trainers.trainer"), "model_supports_jit")
    return supports is not None and not supports(SimpleNamespace(_flatten_layers=tuple))
