"""Breaks between epochs must not colour what is learnt about the steps. On an injected clock."""

import itertools
from types import SimpleNamespace

import pytest
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.measure import gil
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.system import load
from keras_gpuwatch.watch.recorder import Recorder
from tests.diagnosis.test_findings import PIPELINE, PYTHON


class Fit:
    """Its steps wait for half their time and keep two cores busy. Its breaks use none."""

    def __init__(self, monkeypatch, loader=PIPELINE, code=()):
        self.now = self.cpu_s = 0.0
        clock = SimpleNamespace(perf_counter=lambda: self.now, process_time=lambda: self.cpu_s)
        monkeypatch.setattr(load, "time", clock)
        self.stopwatch = Stopwatch(clock.perf_counter)
        self.recorder = Recorder(Report("id", "now"), self.stopwatch, None, print)
        self.recorder.set_input(loader, frozenset(code))
        self.reasons, self.resting = [], False

    def epoch(self, steps, step_s=0.04, profiled=(), break_s=0.0):
        """The recorder looks after each step, and after the last only when the break is over."""
        self.stopwatch.begin_epoch()
        for number in range(1, steps + 1):
            step = self.stopwatch.begin_step()
            step.batches, step.samples, step.profiled = 1, 8, number in profiled
            step.fetch_s, step.wait_s, step.busy_s = step_s / 2, step_s / 2, step_s
            self.now += step_s
            self.cpu_s += 2 * step_s
            self.recorder.probe_loader(kept_waiting=False)
            self.stopwatch.end_step(step, self.now)
            if number == steps:
                self.rest(break_s)
            self.reasons += filter(None, [self.recorder.take_steps()])

    def rest(self, seconds):
        self.resting = True
        for _ in range(20):
            self.now += seconds / 21
            self.recorder.probe_loader(kept_waiting=False)
        self.now += seconds / 21
        self.resting = False

    def load(self):
        return self.recorder.report(Devices(), None, complete=True).inputs.load


@pytest.mark.parametrize("steps", [5, 50])
def test_the_hosts_load_leaves_out_the_breaks(monkeypatch, steps):
    fit = Fit(monkeypatch)
    for _ in range(5):
        fit.epoch(steps, break_s=2.0)
    assert fit.load().process_cores == approx(2)


def test_the_loaders_shares_leave_out_the_breaks_in_which_it_rests(monkeypatch):
    fit = Fit(monkeypatch, code=[print])
    at_work = itertools.cycle([[-1], []])
    monkeypatch.setattr(gil, "threads_inside", lambda code: [] if fit.resting else next(at_work))
    monkeypatch.setattr(gil, "runnable", len)
    monkeypatch.setattr(gil.LoaderGil, "_read_call", lambda *_: (False, False))
    for _ in range(3):
        fit.epoch(20, break_s=2.0)
    fit.recorder.take_steps(last=True)
    assert fit.load().loader_cores == approx(0.5, abs=0.02)


def test_a_long_step_is_no_break(monkeypatch):
    fit = Fit(monkeypatch)
    fit.epoch(4, step_s=3.0)
    assert fit.load().process_cores == approx(2)


@pytest.mark.parametrize(
    ("loader", "profiled", "break_s", "captures"),
    [
        (PIPELINE, (11, 12), 1.0, 2),
        (PIPELINE, (11, 12), 0.0, 1),
        (PIPELINE, (9, 10), 1.0, 1),
        (PYTHON, (11, 12), 1.0, 1),  # it has no stage to name
    ],
)
def test_a_capture_that_meets_a_break_is_taken_once_more(
    monkeypatch, loader, profiled, break_s, captures
):
    fit = Fit(monkeypatch, loader)
    for _ in range(4):
        fit.epoch(12, profiled=profiled, break_s=break_s)
    assert fit.reasons == ["input_bound"] * captures
