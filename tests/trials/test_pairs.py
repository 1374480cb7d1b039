"""Pairs and their interval, on an injected clock."""

import itertools
import random

import pytest
from pytest import approx

from keras_gpuwatch.trials import pairs


def measured(before_s, after_s, aim=100.0, deadline=100.0):
    now, order = [0.0], []

    def timed(name, seconds):
        def run():
            now[0] += 1
            order.append(name)
            return seconds(now[0])

        return run

    sides = timed("before", before_s), timed("after", after_s)
    return pairs.measure(*sides, aim, deadline, lambda: now[0]), order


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
    result, _ = measured(*itertools.repeat(lambda now: 0.97**now, 2))
    assert (result.outcome, result.value) == ("no_gain", approx(1, abs=0.01))


def test_noise_is_seldom_called_faster():
    draw = random.Random(0)
    noise = itertools.repeat(lambda now: draw.lognormvariate(0, 0.1))
    outcomes = [measured(next(noise), next(noise))[0].outcome for _ in range(40)]
    assert outcomes.count("faster") <= 3


def test_too_little_time_gives_no_figure():
    assert measured(lambda now: 1.0, lambda now: 0.5, aim=3, deadline=5)[0] is None
