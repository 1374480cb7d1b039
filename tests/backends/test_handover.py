"""Telling the making of a Python loader's batches from their way into the framework."""

import numpy as np
import pytest
from pytest import approx

from keras_gpuwatch.backends.pool import Pool
from keras_gpuwatch.measure.step import Splitter, Step
from tests.callbacks.test_fit import watched
from tests.support.stack import BACKEND, KERAS2, Batches, keras

has_pool = pytest.mark.skipif(BACKEND != "tensorflow" or KERAS2, reason="needs Keras 3 on TF")


class Time:
    now = 0.0

    def __call__(self):
        return self.now

    def batches(self, *delays):
        for delay in delays:
            self.now += delay
            yield delay


def noted(pool, wait_s, **fields):
    step = Step(0, wait_s=wait_s, **fields)
    pool.note(step)
    return step.handover_s


def test_handover_is_the_fetch_less_the_time_spent_in_the_pool():
    clock = Time()
    pool = Pool(clock)
    batches = pool.get(clock.batches, 5, 0, 3, 2)
    assert (next(batches), noted(pool, 6, first_of_epoch=True)) == (5, 0)
    clock.now += 100  # the step computes
    assert (next(batches), noted(pool, 1)) == (0, 1)
    assert (list(batches), noted(pool, 7)) == ([3, 2], 2)
    assert noted(pool, 7) == 0  # no batch came from the pool


def test_a_loaders_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        next(Pool(Time()).get(lambda: (1 / n for n in [0])))


@pytest.mark.parametrize(("handover", "wait"), [(1.5, 0), (3.5, 1.5)])
def test_a_slow_handover_is_wait(handover, wait):
    fetch_s = handover / 1000
    step = Step(0, 0.05, 1, fetch_s=fetch_s, wait_s=fetch_s, handover_s=fetch_s, from_pool=True)
    assert Splitter().split(step).wait == approx(wait / 1000)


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


@has_pool
@pytest.mark.fit
@pytest.mark.parametrize("as_generator", [False, True])
def test_passing_a_batch_is_told_from_making_it(as_generator):
    data = Batches(15, 0.05)
    report = watched((data[i] for i in range(15)) if as_generator else data)
    assert 0 < report.time_detail.passing_ms < 10
    assert report.inputs.batch_mib == approx(sum(array.nbytes for array in data[0]) / 2**20)
