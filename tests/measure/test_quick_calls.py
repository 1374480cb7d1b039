"""Runs of quick calls, on an injected clock."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.captures import Captures
from keras_gpuwatch.measure.ledger import Ledger
from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.wait import Splitter
from keras_gpuwatch.watch.listener import RunListener


class Driver:
    def __init__(self, ranges=()):
        self.now = 1.0
        self.stopwatch = Stopwatch(lambda: self.now)
        self.adapter = Adapter(None, self.stopwatch.clock)
        owner = SimpleNamespace(
            needs_steps=False,
            before_first_epoch=list,
            before_epoch=list,
            after_first_launch=lambda: None,
        )
        self.listener = RunListener(owner, self.stopwatch, self.adapter, Console())
        self.listener.captures = Captures(None, ranges, self.stopwatch, Console(), None, None, None)
        self.listener.epoch_began()

    def call(self, fetch_s=0.0004, compute_s=0.001, hook_s=0.0, rows=8):
        self.listener.step_began(False)
        self.adapter.called, self.adapter.fetch_s = self.now, fetch_s
        self.adapter.see((np.zeros((rows, 2)),))
        self.now = returned = self.now + fetch_s + compute_s
        self.now += hook_s
        self.listener.callback_ran("Saver", "on_train_batch_end", hook_s)
        self.listener.step_ended(returned, self.now)

    def steps(self):
        self.listener.steps_ended()
        return list(self.stopwatch.take())


def test_totals_are_exact_and_each_step_that_stands_out_keeps_its_own_split():
    driver = Driver()
    odd = {5000: {"fetch_s": 2.0}, 6000: {"hook_s": 0.004}, 7000: {"rows": 3}}
    for number in range(1, 10_001):
        driver.call(**odd.get(number, {}))
    steps, ledger = driver.steps(), Ledger(driver.stopwatch, False)
    ends = itertools.accumulate(step.batches for step in steps)
    splits = {end: ledger.add(step)[0] for end, step in zip(ends, steps, strict=True)}
    assert len(steps) < 700
    assert (ledger.all.steps, ledger.all.samples) == (10_000, 79_995)
    assert ledger.all.total_s == approx(driver.now - 1.0)
    assert ledger.all.wait_s == approx(10_000 * 0.0002 + 1.9996)  # less handing each one over
    assert (splits[5000].wait, splits[6000].callbacks) == approx((1.9998, 0.004))
    timeline = ledger.fill(Report("id", "now"), driver.now).timeline
    assert max(timeline, key=lambda window: window.max_ms.total).slowest_step == 5000


def test_every_step_of_10_ms_is_one_of_its_own():
    driver = Driver()
    for _ in range(300):
        driver.call(compute_s=0.0097)
    assert {step.calls for step in driver.steps()} == {1}


def test_a_run_stops_at_the_users_points_and_before_a_capture():
    driver = Driver(ranges=((1001, 1002),))
    driver.listener.point_steps = 7
    for _ in range(1000):
        driver.call()
    assert not driver.listener._quick.room
    batches = [step.batches for step in driver.steps()]
    assert max(batches) > 1
    assert set(itertools.accumulate(batches)) >= set(range(7, 1000, 7))


@pytest.mark.parametrize("is_seen", [True, False])
def test_the_calls_before_an_error_all_count(is_seen):
    driver = Driver()
    for _ in range(500):
        driver.call()
    driver.listener.step_began(False)
    if is_seen:
        driver.listener.failed(MemoryError())
        assert driver.listener.failure.out_of_memory.step == 501
    driver.listener.close()
    assert sum(step.batches for step in driver.stopwatch.take()) == 500


def test_a_run_on_a_device_that_runs_behind_hides_as_much_fetching_as_the_steps_before():
    """A fetch takes 3 ms, of which the device is busy for 2."""
    splitter = Splitter()
    for start, end in itertools.pairwise([0.0, 0.003, 0.006, 0.009]):
        splitter.split(
            Step(start=start, end=end, fetch_s=0.003, busy_s=0.003, launched=end, done=end + 0.002)
        )
    run = Step(10, start=0.009, end=0.039, calls=10, fetch_s=0.03, busy_s=0.03)
    assert splitter.split(run).wait == approx(10 * (0.001 - 0.0002))
