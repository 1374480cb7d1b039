"""What a fix does to TensorFlow's stalls, on constructed records."""

from dataclasses import replace

import pytest
from pytest import approx
from test_cold import on
from test_findings import IDLE, PIPELINE, PYTHON, fit
from test_pace import found, with_callback

from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.timing import CallbackTime, Recompiles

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


def stalled(id, stalls_s, epochs, time, detail, compute=10.0):
    detail = {"epochs": epochs, "iterator_stalls": 1, "iterator_stalls_s": stalls_s, **detail}
    return found(fit(compute=compute, time={"other": stalls_s, **time}, detail=detail), id)


def test_a_stall_shrinks_with_the_first_epoch_where_that_recompiled():
    recompiles = {"recompiles": Recompiles(9, ("axis 1",), 0.0)}
    finding = stalled("recompiling", 14.0, 2, {"recompile": 30.0}, recompiles)
    assert finding.speedup == approx(54 / (10 + 2))  # that epoch goes from 35 s to 5


@pytest.mark.parametrize(
    ("compile_s", "half_s", "left"), [(0.0, 10.0, 0.5), (10.0, 10.0, 0.75), (0.0, 500.0, 1.0)]
)
def test_halving_the_epochs_leaves_the_stall_that_compiling_or_the_longest_sleep_sets(
    compile_s, half_s, left
):
    hooks = {"callbacks": (CallbackTime("Upload", half_s, {"on_train_batch_end": half_s}),)}
    time = {"compile": compile_s, "callbacks": half_s}
    finding = stalled("slow_callback", 8.0, 2, time, hooks, compute=half_s)
    assert finding.speedup == approx((2 * half_s + 8) / (half_s + 8 * left))
