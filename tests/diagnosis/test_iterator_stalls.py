"""What a fix does to TensorFlow's stalls, on constructed records."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.iterator_stalls import remaining_s
from keras_gpuwatch.record.inputs import Loader, SlowStage, Stage
from keras_gpuwatch.record.timing import CallbackTime, Recompiles
from tests.diagnosis.test_cold import on
from tests.diagnosis.test_findings import IDLE, PIPELINE, PYTHON, fit
from tests.diagnosis.test_pace import found, with_callback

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


def stalled(id, stalls_s, epochs, time, detail, compute=10.0, count=1):
    detail = {"epochs": epochs, "iterator_stalls": count, "iterator_stalls_s": stalls_s, **detail}
    return found(fit(compute=compute, time={"other": stalls_s, **time}, detail=detail), id)


def left_by_hook(stalls_s, before_s, after_s, compile_s=0.0, epochs=2, count=1):
    """The stalls that remain when removing a hook takes each epoch from `before_s` to `after_s`."""
    hook_s, compute_s = epochs * (before_s - after_s), epochs * after_s
    hooks = {"callbacks": (CallbackTime("Upload", hook_s, {"on_train_batch_end": hook_s}),)}
    time = {"compile": compile_s, "callbacks": hook_s}
    finding = stalled("slow_callback", stalls_s, epochs, time, hooks, compute_s, count)
    return (hook_s + compute_s + stalls_s) / finding.speedup - compute_s


def until(wake_s, age_s):
    """For ages from a sixth less to a fifth more, all of which wait for the same wake."""
    return wake_s - (age_s / 1.2 + age_s * 1.2) / 2


@pytest.mark.parametrize(("after_s", "wake_s"), [(4, 5.1), (7, 10.22), (8, 10.22), (13, 20.46)])
def test_a_stall_lasts_from_the_epochs_new_end_to_the_next_wake(after_s, wake_s):
    assert left_by_hook(until(40.94, 30), 30, after_s) == approx(until(wake_s, after_s))


def test_a_shorter_epoch_can_stall_for_longer():
    assert left_by_hook(until(40.94, 34), 34, 25) == approx(until(40.94, 25))


def test_compiling_ages_the_first_epochs_iterator_alone():
    before_s = until(40.94, 26 + 7) + 2 * until(40.94, 26)
    after_s = until(20.46, 8 + 7) + 2 * until(10.22, 8)
    assert left_by_hook(before_s, 26, 8, compile_s=7, epochs=4, count=3) == approx(after_s)


def test_a_prediction_does_not_jump_at_a_wake():
    just_before, just_after = (left_by_hook(until(40.94, 30), 30, end) for end in (10.2, 10.24))
    assert just_before == approx(just_after, rel=0.05)


@pytest.mark.parametrize(("before_s", "wake_s"), [(20.3, 20.46), (20.6, 40.94)])
def test_which_side_of_a_wake_an_epoch_ended_on_is_lost_on_a_far_shorter_one(before_s, wake_s):
    assert left_by_hook(wake_s - before_s, before_s, 7) == approx(until(10.22, 7))


@pytest.mark.parametrize(("before_s", "wake_s"), [(20.3, 20.46), (20.6, 40.94)])
def test_a_fix_that_saves_next_to_nothing_leaves_the_stall_as_it_was(before_s, wake_s):
    stall_s = wake_s - before_s
    detail = {"epochs": 2, "iterator_stalls": 1, "iterator_stalls_s": stall_s}
    report = fit(compute=2 * before_s, time={"other": stall_s}, detail=detail)
    assert remaining_s(report, 2 * before_s - 0.01, 0.0, False) == approx(stall_s, abs=0.02)


def test_a_lucky_stall_is_not_predicted_to_become_less_than_nothing():
    assert left_by_hook(20.46 - 20.3, 20.3, 17) == approx(0, abs=1e-9)


@pytest.mark.parametrize("stall_s", [0.1, 20.0])
def test_a_stall_that_no_wake_explains_shrinks_with_the_epoch(stall_s):
    assert left_by_hook(stall_s, 28, 7) == approx(stall_s / 4)


def test_a_stall_lasts_half_a_minute_where_the_epoch_still_takes_minutes():
    assert left_by_hook(8.0, 1000, 500) == approx(30, abs=1)


@pytest.mark.parametrize("id", ["slow_stage", "shuffle_refill"])
def test_a_cache_leaves_the_first_epoch_and_its_stall_as_they_are(id):
    """Two epochs of 28 s, of which the second will take 2."""
    stages, stall_s = (Stage("FlatMap"), Stage("Shuffle", size=500)), until(40.94, 28)
    detail = {"epochs": 2, "first_epoch_wait_s": 26.0}
    detail |= {"iterator_stalls": 1, "iterator_stalls_s": stall_s}
    if id == "shuffle_refill":
        detail["epoch_start_wait_s"] = 26.0
    loader, slow = replace(PIPELINE, stages=stages), SlowStage(stages[0], 1.0)
    report = fit(52.0, 4.0, loader, slow=slow, time={"other": stall_s}, detail=detail)
    finding = found(report, id)
    assert finding.evidence["remedy"] == "cache"
    assert finding.speedup == approx((56 + stall_s) / (56 - finding.time_lost_s + stall_s))


@pytest.mark.parametrize("work_s", [None, 17.0])
def test_a_stall_shrinks_with_the_first_epoch_where_that_recompiled(work_s):
    """That epoch goes from 30 s to 7, or to 8.5 where the loader then sets the pace."""
    detail = {"recompiles": Recompiles(9, ("axis 1",), 0.0), "loader_work_s": work_s}
    stall_s, after_s = until(40.94, 30), work_s or 14.0
    finding = stalled("recompiling", stall_s, 2, {"recompile": 23.0}, detail, compute=14.0)
    assert finding.speedup == approx((37 + stall_s) / (after_s + until(10.22, after_s / 2)))


def test_a_first_epoch_that_recompiled_for_minutes_does_not_shrink_the_later_epochs_stalls():
    """Of ten stalls, the fix cuts only the first one's bound, from a minute to the others' 8 s."""
    detail = {"recompiles": Recompiles(9, ("axis 1",), 0.0)}
    finding = stalled("recompiling", 1.0, 11, {"recompile": 310.0}, detail, 88.0, 10)
    assert finding.speedup == approx((398 + 1) / (88 + 10 * 8 / (60 + 9 * 8)))
