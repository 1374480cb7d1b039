"""Sizing stalls on the GIL, from constructed steps."""

from pytest import approx

from keras_gpuwatch.measure.stalls import sized
from keras_gpuwatch.measure.step import Split, Step


def steps(*computes, shape=8, done=None):
    return [
        (Step(0, batches=1, shapes=((shape,),), done=done), Split(0, s, 0, s, 0, 0))
        for s in computes
    ]


def wait_in(stalls, compute):
    return stalls.moved(*steps(compute)[0]).wait


def test_what_the_trial_removes_is_wait_but_a_far_slower_step_has_another_cause():
    stalls = sized(steps(*[30] * 5), steps(*[20] * 5))
    assert [wait_in(stalls, s) for s in (15, 30, 500)] == [0, 10, 30]


def test_steps_that_met_no_rival_outweigh_a_trial_that_still_stalled():
    stalls = sized(steps(*[8] * 8, 30, 220, 40), steps(90, 45, 65, 30, 50))
    assert wait_in(stalls, 110) == approx(102)


def test_several_rivals_can_stall_one_step_for_as_long_as_they_fill_their_queue():
    stalls = sized(steps(*[4] * 8, *[34] * 5), steps(*[34] * 5))
    assert [wait_in(stalls, s) for s in (304, 5000)] == approx([300, 360])


def test_quick_steps_of_another_shape_prove_nothing():
    stalls = sized(steps(*[8] * 8, shape=1) + steps(*[60] * 5), steps(*[50] * 5))
    assert wait_in(stalls, 60) == 10


def test_quick_steps_on_a_device_that_runs_behind_prove_nothing():
    stalls = sized(steps(250, 0, 0, 0, 0, done=1), steps(*[50] * 5, done=1))
    assert wait_in(stalls, 50) == 0


def test_a_later_rest_lowers_the_estimate_only_if_it_is_far_quicker():
    trial = steps(*[40] * 5)
    stalls = sized(steps(*[55] * 5), trial)
    assert stalls.after_rest(steps(*[30] * 5), trial) is stalls
    assert wait_in(stalls.after_rest(steps(*[5] * 5), trial), 55) == approx(50)
