"""A model that runs as if it had been compiled another way."""

import pytest

from keras_gpuwatch.tune.live.variants import Variant, Variants
from tests.support.stack import BATCH, KERAS2, arrays, keras

pytestmark = pytest.mark.fit


@pytest.mark.skipif(KERAS2, reason="there the trial has a process of its own")
def test_float16_uses_the_optimizers_own_slots():
    layers = keras.layers.Dense(4), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse")
    optimizer = model.optimizer
    optimizer.build(model.trainable_variables)
    slots = list(map(id, optimizer.variables))
    with Variants(model).use(Variant(policy="mixed_float16")):
        model.fit(*arrays(1), batch_size=BATCH, verbose=0)
        assert list(map(id, model.optimizer.variables))[-len(slots) :] == slots
    assert (model.optimizer, list(map(id, optimizer.variables))) == (optimizer, slots)
