"""Pairs of measurements, their interval, and when they stop, on an injected clock."""

import math
import random
import statistics

import pytest
from pytest import approx

from keras_gpuwatch.tune.compare import Result, compare, is_clear, is_decided
from keras_gpuwatch.tune.interval import speedup_of, student
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.measurement import Call, CallTime, Measurement


class Machine:
    """Each measurement takes one second of its clock."""

    def __init__(self, out_of_time_at=math.inf):
        self.now, self.order, self.out_of_time_at = 0.0, [], out_of_time_at

    def compare(self, before_s, after_s, deadline=100.0, **options):
        versions = Version(self, "before", before_s), Version(self, "after", after_s)
        return compare(*versions, deadline, clock=lambda: self.now, **options)


class Version:
    def __init__(self, machine, name, seconds):
        self.machine, self.name, self.seconds = machine, name, seconds

    def measure(self):
        self.machine.now += 1
        if self.machine.now > self.machine.out_of_time_at:
            raise OutOfTime
        self.machine.order.append(self.name)
        time = CallTime(later_s=(self.seconds(self.machine.now),))
        return Measurement((Call(time=time),), took_s=1.0)


def test_the_table_is_students():
    stats = pytest.importorskip("scipy.stats")
    for degrees in range(1, 13):
        assert student(degrees) == approx(stats.t.ppf(0.975, degrees), abs=0.001)
    assert student(40) > stats.t.ppf(0.975, 40)


def test_what_was_measured_once_has_no_narrow_interval():
    once = speedup_of([1.11])
    assert (once.low < 0.85, once.high > 1.45, once.outcome) == (True, True, "no_gain")


def test_one_pair_whose_start_ups_disagree_shows_nothing():
    def run(slowness):
        return Measurement((Call(before_s=5 * slowness, time=CallTime(later_s=(9 * slowness,))),))

    assert Result(()).with_pair(run(1), run(2)).speedup.outcome == "no_gain"


def test_start_ups_that_vary_widen_the_interval_and_one_that_an_edit_changed_does_not():
    def run(start_s, whole_s):
        return Measurement((Call(before_s=start_s, time=CallTime(later_s=(whole_s - start_s,))),))

    def outcome(*edited_starts_s):
        result = Result(())
        for start_s in edited_starts_s:
            result = result.with_pair(run(5, 13), run(start_s, 10))
        return result.speedup.outcome

    assert (outcome(3, 3), outcome(4, 6)) == ("faster", "no_gain")


def test_timings_that_agree_by_luck_have_no_narrow_interval():
    assert speedup_of([1.08, 1.08]).low < 1


def test_epochs_that_disagree_widen_the_interval():
    assert speedup_of([2.0], noise=0.3).outcome == "no_gain"


@pytest.mark.parametrize(
    ("after_s", "outcome", "pairs"), [(0.5, "faster", 2), (2.0, "slower", 1), (1, "no_gain", 3)]
)
def test_a_clear_answer_ends_the_measuring(after_s, outcome, pairs):
    result = Machine().compare(lambda now: 1.0, lambda now: after_s)
    assert (result.speedup.outcome, result.speedup.value) == (outcome, approx(1 / after_s))
    assert len(result.pairs) == pairs


def test_a_machine_that_speeds_up_favours_neither():
    machine = Machine()
    result = machine.compare(lambda now: 0.97**now, lambda now: 0.97**now)
    assert machine.order[:4] == ["before", "after", "after", "before"]
    assert (result.speedup.outcome, result.speedup.value) == ("no_gain", approx(1, abs=0.011))


@pytest.mark.parametrize("noise", [0.02, 0.05])
@pytest.mark.parametrize("gain", [1.0, 1.15, 2.0])
def test_the_interval_holds_the_truth_though_it_is_looked_at_after_every_pair(noise, gain):
    draw = random.Random(0)

    def timing(seconds):
        return lambda now: seconds * draw.lognormvariate(0, noise)

    results = [Machine().compare(timing(gain), timing(1.0)).speedup for _ in range(400)]
    assert statistics.fmean(result.low <= gain <= result.high for result in results) > 0.94
    assert statistics.fmean(result.low > gain for result in results) < 0.05


def test_the_interval_misses_one_time_in_seven_where_timings_are_far_noisier_than_assumed():
    draw = random.Random(0)

    def timing(now):
        return draw.lognormvariate(0, 0.12)

    results = [Machine().compare(timing, timing).speedup for _ in range(400)]
    misses = statistics.fmean(not result.low <= 1 <= result.high for result in results)
    assert misses == approx(1 / 7, abs=0.03)


def test_no_pair_is_begun_that_would_end_after_the_deadline():
    machine = Machine()
    machine.compare(lambda now: 1.06, lambda now: 1.0, deadline=5)
    assert machine.now == 4


def test_time_spent_on_observing_does_not_count_against_the_next_pair():
    call = Call(time=CallTime(later_s=(1.0,)), observing_s=9.0)
    observed = Measurement((call,), took_s=10.0)
    so_far = Result(()).with_pair(observed, observed)
    result = Machine().compare(lambda now: 1.0, lambda now: 1.0, deadline=3, so_far=so_far)
    assert len(result.pairs) == 2


def test_the_turns_go_on_from_a_pair_that_the_edited_version_began():
    machine, run = Machine(), Measurement((Call(time=CallTime(later_s=(1.0,))),), took_s=1.0)
    so_far = Result(()).with_pair(run, run, after_led=True)
    machine.compare(lambda now: 1.0, lambda now: 1.0, so_far=so_far)
    assert machine.order == ["before", "after", "after", "before"]


def test_a_trial_that_is_no_faster_ends_before_its_figure_is_exact():
    def noisy(now):
        return 1.3 if now % 3 == 0 else 1.0

    def pairs(rule):
        return len(Machine().compare(lambda now: 1.0, noisy, is_enough=rule).pairs)

    assert pairs(is_decided) == 3 < pairs(is_clear)


def test_one_pair_gives_a_figure_and_half_of_one_gives_none():
    result = Machine(out_of_time_at=3).compare(lambda now: 1.0, lambda now: 0.5)
    assert result.speedup.value == approx(2)
    with pytest.raises(OutOfTime):
        Machine(out_of_time_at=1).compare(lambda now: 1.0, lambda now: 0.5)
