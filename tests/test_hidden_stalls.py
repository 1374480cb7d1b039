"""The stalls that a slow epoch hook hides, on constructed records."""

from dataclasses import replace

import pytest
from pytest import approx
from test_cold import on
from test_findings import IDLE, PIPELINE, PYTHON
from test_pace import found, with_callback

from keras_gpuwatch.record.inputs import Loader

FULL = {"load": replace(IDLE, process_cores=6.0), "loader": Loader("arrays")}


def finding(seconds=10.0, hook="on_epoch_end", device="CPU:0", **changes):
    return found(on(with_callback(seconds, hook, **FULL | changes), device))


@pytest.mark.parametrize(("seconds", "stalls_s"), [(30, 1.8), (10, 1.8), (5, 1.35)])
def test_stalls_take_back_part_of_the_gain_at_nine_of_ten_epochs_ends(seconds, stalls_s):
    assert finding(seconds).speedup == approx((10 + seconds) / (10 + stalls_s))
    assert "stalls" in finding(seconds).summary


def test_a_stall_after_a_long_epoch_is_no_longer_than_a_minute():
    assert finding(5000.0, compute=5000.0).time_lost_s == approx(5000 - 9 * 0.2 * 60)


@pytest.mark.parametrize(
    "changes",
    [
        {"hook": "on_train_end"},
        {"device": "GPU:0"},
        {"backend": "jax"},
        {"keras2": True},
        {"load": IDLE},
        {"loader": replace(PYTHON, workers=4)},
        {"loader": replace(PIPELINE, continues=True)},
        {"loader": replace(PIPELINE, untuned=True)},
    ],
)
def test_none_are_expected_elsewhere(changes):
    assert finding(**changes).speedup == approx(2)
    assert "stalls" not in finding(**changes).summary
