import itertools
import random
import sys
import time

import pytest
from pytest import approx

from keras_gpuwatch.measure import ticks as module
from keras_gpuwatch.measure.ticks import ticks
from keras_gpuwatch.system.threads import times_blocked


@pytest.mark.parametrize("step_s", [0.025, 0.05, 0.1])
def test_wakes_do_not_lock_on_to_steps_of_their_own_length(step_s):
    sleeps, state = [], random.getstate()
    list(itertools.islice(ticks(lambda: 0.05, sleeps.append), 5000))
    early = [when % step_s < 0.8 * step_s for when in itertools.accumulate(sleeps, initial=0.01)]
    assert sum(early) / len(early) == approx(0.8, abs=0.05)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("late_s", "blocks", "kept_waiting"), [(0.004, 2, True), (0.004, 1, False), (0.0002, 2, False)]
)
def test_a_wait_for_the_gil_is_told_from_one_for_a_core(monkeypatch, late_s, blocks, kept_waiting):
    monkeypatch.setattr(module, "times_blocked", itertools.count(step=blocks).__next__)
    times = []

    def wait(sleep_s):
        times.append(sleep_s + late_s)
        return len(times) > 1

    assert list(ticks(lambda: 0.05, wait, clock=lambda: sum(times))) == [kept_waiting]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts per thread")
def test_a_sleep_counts_as_blocking():
    before = times_blocked()
    time.sleep(0.05)
    assert times_blocked() > before or before == 0  # a sandboxed kernel may count nothing
