"""Pairs, their interval, and the cutting of an epoch, on an injected clock."""

import random

import pytest
from pytest import approx

from keras_gpuwatch.tune import pairs
from keras_gpuwatch.tune.live.clock import EpochClock, Limits, Meter, OutOfTime, Part


def measured(before_s, after_s, aim=100.0, deadline=100.0):
    now, order = [0.0], []

    def timed(name, seconds):
        def run():
            now[0] += 1
            if now[0] > deadline:
                raise OutOfTime
            order.append(name)
            return seconds(now[0])

        return run

    sides = timed("before", before_s), timed("after", after_s)
    return pairs.measure(*sides, aim, clock=lambda: now[0]), order


def test_the_interval_is_students():
    result = pairs.speedup([1.0, 2.0, 4.0])  # 4.303 is the tabled value for two degrees of freedom
    assert (result.value, result.high) == approx((2, 2 * 2 ** (4.303 / 3**0.5)), rel=0.001)
    assert result.outcome == "no_gain"


@pytest.mark.parametrize(("after_s", "outcome"), [(0.5, "faster"), (2.0, "slower"), (1, "no_gain")])
def test_the_outcome(after_s, outcome):
    result, order = measured(lambda now: 1.0, lambda now: after_s)
    assert (result.outcome, result.value) == (outcome, approx(1 / after_s))
    assert order[:4] == ["before", "after", "after", "before"]


def test_a_machine_that_speeds_up_favours_neither():
    result, _ = measured(lambda now: 0.97**now, lambda now: 0.97**now)
    assert (result.outcome, result.value) == ("no_gain", approx(1, abs=0.011))


def test_noise_is_seldom_called_faster():
    draw = random.Random(0)

    def noise(now):
        return draw.lognormvariate(0, 0.1)

    assert [measured(noise, noise)[0].outcome for _ in range(40)].count("faster") <= 3


def test_two_pairs_give_a_figure_and_one_gives_none():
    assert measured(lambda now: 1.0, lambda now: 0.5, deadline=5)[0].value == approx(2)
    with pytest.raises(OutOfTime):
        measured(lambda now: 1.0, lambda now: 0.5, deadline=3)


def metered(limits, step_times, queued=0):
    now = [0.0]
    meter = Meter(limits, queued, lambda: None, lambda: now[0])
    for seconds in step_times:
        is_last = meter.step_begins(1)
        now[0] += seconds
        if is_last:
            break
    return meter.end()


def test_a_long_epoch_is_cut_at_its_steady_pace_without_its_compilation():
    part = metered(Limits(0, 1.0, 1.0), [30.0, *[0.1] * 999])
    assert (part.first_s, part.step_s, part.steps < 20) == (30, approx(0.1), True)
    assert part.seconds + part.rest_s(1000) == approx(129.9)


def test_workers_that_deliver_in_bursts_give_their_mean_pace():
    part = metered(Limits(0, 0.5, 0.5), [0.8, 0, 0, 0, 0, 0, 0, 0] * 50, queued=8)
    assert part.step_s == approx(0.1)


def test_every_window_keeps_the_deadline():
    limits = Limits(0, 1000.0, 1000.0, deadline=5.0)
    part = metered(limits, [1.0] * 100)
    assert part.seconds <= 7
    with pytest.raises(OutOfTime):
        EpochClock(limits, lambda: part.seconds).epoch_ended(part, Part())
