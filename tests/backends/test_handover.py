"""Telling the making of a Python loader's batches from their way into the framework."""

import numpy as np
import pytest
from pytest import approx

from tests.support.fits import watched
from tests.support.stack import BACKEND, KERAS2, Batches, keras

has_pool = pytest.mark.skipif(BACKEND != "tensorflow" or KERAS2, reason="needs Keras 3 on TF")


@has_pool
@pytest.mark.fit
def test_workers_that_cannot_keep_up_are_waited_for():
    report = watched(Batches(40, 0.1, workers=2, max_queue_size=2))
    assert 0 < report.time_detail.handover_ms < report.step_ms.input_wait / 2
    assert "serial_loader" in [finding.id for finding in report.findings]


@has_pool
@pytest.mark.fit
def test_large_batches_that_are_ready_get_no_more_workers():
    images, labels = np.zeros((16, 512, 512, 3), "float32"), np.zeros((16, 1), "float32")

    class Ready(Batches):
        def __getitem__(self, index):
            return images, labels

    layers = [keras.layers.Cropping2D(255), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(images.shape[1:]), *layers])
    model.compile("sgd", "mse")
    findings = {f.id: f for f in watched(Ready(20, workers=2), model).findings}
    assert "uint8" in findings["input_bound"].fix
    assert "serial_loader" not in findings


@pytest.mark.fit
@pytest.mark.parametrize("as_generator", [False, True])
def test_a_batchs_size_is_recorded(as_generator):
    data = Batches(15)
    report = watched((data[i] for i in range(15)) if as_generator else data)
    assert report.inputs.batch_mib == approx(sum(array.nbytes for array in data[0]) / 2**20)
