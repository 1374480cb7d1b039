"""What a report says while its call is still running."""

import sys

import pytest
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.measure.step import Fetches
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.record.devices import Devices
from keras_gpuwatch.record.timing import Progress
from keras_gpuwatch.watch.loop import Loop
from keras_gpuwatch.watch.origin import CallOrigin
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.run import Run

EPOCHS, STEPS, REFILL_S, COMPUTE_S = 12, 30, 0.5, 0.002


@pytest.mark.parametrize("steps_so_far", [31, 33, 34, 60, 61])
def test_the_forecast_counts_a_refill_once_for_each_epoch(steps_so_far):
    now = 0.0
    stopwatch = Stopwatch(lambda: now)
    header = Report("id", "now", progress=Progress(EPOCHS, STEPS))
    recorder = Recorder(header, stopwatch, None, print)
    for step in range(steps_so_far):
        wait_s = 0.0
        if step % STEPS == 0:
            stopwatch.begin_epoch()
            wait_s = REFILL_S
        stopwatch.begin_step()
        now += wait_s + COMPUTE_S
        stopwatch.end_step(Fetches(1, 8, None, wait_s), now, None, busy_s=wait_s + COMPUTE_S)
        if stopwatch.steps % STEPS == 0:
            stopwatch.end_epoch()
    recorder.take_steps()

    forecast = recorder.report(Devices(), None, complete=False).forecast
    assert forecast.total_s == approx(EPOCHS * (REFILL_S + STEPS * COMPUTE_S), rel=0.01)


def test_a_report_that_is_asked_for_has_the_steps_that_have_just_ended(tmp_path):
    run = Run(Plan((str(tmp_path),)), None, CallOrigin(None, sys._getframe()))
    run.start()
    with Loop(lambda: run) as loop:
        for epoch in (1, 2, 3):
            list(loop.batches(range(STEPS)))
            assert run.outcome.report().steps == epoch * STEPS
