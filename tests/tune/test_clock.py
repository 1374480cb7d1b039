"""The cutting of an epoch, on an injected clock."""

import pytest
from pytest import approx

from keras_gpuwatch.tune.live.clock import EpochClock, EpochPart, Limits, Meter, OutOfTime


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
        EpochClock(limits, lambda: part.seconds).epoch_ended(part, EpochPart())
