"""The accounting, on an injected clock."""

import pytest
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.measure.ledger import Ledger
from keras_gpuwatch.measure.points import Points
from keras_gpuwatch.measure.step import Fetches, InputStop, Step, samples_in
from keras_gpuwatch.measure.stopwatch import Stopwatch
from keras_gpuwatch.measure.wait import Splitter
from keras_gpuwatch.record.inputs import Loader


class Fit:
    """Plays steps of given lengths, in seconds, into a ledger."""

    def __init__(self, compiles_per_shape=None):
        self.now = 0.0
        self.stopwatch = Stopwatch(lambda: self.now)
        self.ledger = Ledger(self.stopwatch, compiles_per_shape)
        self.stopwatch.begin_epoch()

    def step(self, wait=0.0, compute=1.0, other=0.0, shape=(8, 4), profiled=False):
        self.stopwatch.begin_step()
        self.now += wait + compute + other
        fetches = Fetches(1, shape[0], (shape,), wait)
        self.stopwatch.end_step(fetches, self.now, None, busy_s=wait + compute, profiled=profiled)
        (step,) = self.stopwatch.take()
        return step, self.ledger.add(step)[0]

    def report(self):
        return self.ledger.fill(Report("id", "now", complete=True), self.now)


def test_steady_state_leaves_out_compilation_and_profiling_but_the_whole_fit_does_not():
    fit = Fit()
    fit.step(compute=51)
    fit.step(wait=3)
    fit.step(wait=9, profiled=True)
    fit.step(wait=3, other=2)
    fit.step(wait=3, compute=21, shape=(5, 4))  # the smaller last batch compiles once
    fit.now += 7
    report = fit.report()
    assert vars(report.step_ms) == approx(
        {"total": 5000, "input_wait": 3000, "compute": 1000, "other": 1000}
    )
    assert (report.steps, report.samples_per_s) == (5, approx(1.6))
    time = report.time_s
    assert (time.compile, time.input_wait, time.compute, time.other) == approx((70, 18, 5, 9))
    assert report.time_detail.between_epochs_s == approx(7)
    assert sum(filter(None, vars(time).values())) == approx(2 * time.total)


@pytest.mark.parametrize(("per_shape", "compile_s"), [(None, 10), (True, 10), (False, 0)])
def test_a_slow_second_step_is_compilation_unless_the_step_is_eager(per_shape, compile_s):
    fit = Fit(per_shape)
    for compute in (1, 11, 1, 1):
        fit.step(compute=compute)
    assert fit.report().time_s.compile == approx(compile_s)


def test_the_first_steps_wait_is_kept_apart_from_later_epochs_first_waits():
    fit = Fit()
    for wait in (7, 2):
        fit.step(wait=wait)
        fit.step(wait=1)
        fit.stopwatch.begin_epoch()
    detail = fit.report().time_detail
    assert (detail.first_step_wait_s, detail.epoch_start_wait_s) == approx((7, 2), abs=0.001)


def test_recompiling_is_what_a_new_shape_costs_beyond_its_repeats():
    fit = Fit()
    for epoch in range(2):
        for length in (10, 20, 30, 40):
            fit.step(compute=length / 10 + (0 if epoch else 5), shape=(8, length))
    report = fit.report()
    assert (report.time_s.compile, report.time_s.recompile) == approx((5, 15))
    assert report.time_detail.recompiles.varying == ("axis 1 of input 0 (10 to 40)",)


def test_a_slow_new_shape_is_no_compiling_where_the_step_takes_any_shape():
    fit = Fit()
    fit.ledger.take_any_shape()
    for compute in (6, 1):
        for length in (10, 20, 30, 40):
            fit.step(compute=compute, shape=(8, length))
    assert (fit.report().time_s.recompile, fit.report().time_detail.recompiles) == (0, None)


def test_longer_sequences_are_not_mistaken_for_recompiling():
    fit = Fit()
    for length in [10, 10, 10, *range(11, 50)]:
        fit.step(compute=length / 10, shape=(8, length))
    assert fit.report().time_detail.recompiles is None


@pytest.mark.parametrize(("fetch", "wait"), [(9, 0), (25, 15)])
def test_fetching_that_overlaps_the_device_is_not_wait(fetch, wait):
    splitter, host, device = Splitter(), 0.0, 0.0
    for _ in range(5):
        start, host = host, host + fetch
        device = max(device, host) + 10
        step = Step(start=start, end=host, fetch_s=fetch, busy_s=fetch, launched=host, done=device)
        split = splitter.split(step)
    assert (split.wait, split.compute, split.other) == approx((wait, 10, 0), abs=0.001)


@pytest.mark.parametrize(
    ("compute", "fetch", "handover", "wait"),
    [(20, 2, 2, 0), (20, 12, 2, 10), (40, 9, 9, 5), (2, 3, 3, 2)],
)
def test_receiving_a_finished_batch_is_wait_only_where_it_is_slow(compute, fetch, handover, wait):
    end, fetch, handover = (ms / 1000 for ms in (compute + fetch, fetch, handover))
    step = Step(end=end, fetch_s=fetch, for_workers_s=fetch - handover, busy_s=end)
    splitter = Splitter()
    splitter.loader = Loader("DataLoader", workers=2)
    assert 1000 * splitter.split(step).wait == approx(wait)


@pytest.mark.parametrize(
    ("serial", "load", "wait", "copy"),
    [(False, 5, 0, 0), (False, 9, 1, 0), (False, 20, 12, 0), (True, 9, 0, 2), (True, 20, 10, 2)],
)
def test_the_copy_to_the_device_is_not_wait(serial, load, wait, copy):
    """The device takes 10 s for a step, and the host 2 s to copy a batch."""
    splitter, host, device = Splitter(), 0.0, 0.0
    for _ in range(5):
        copied = (max(host + load, device) if serial else host + load) + 2
        fetch = copied - host
        step = Step(start=host, end=copied, fetch_s=fetch, loading_s=load, busy_s=fetch)
        host, device = copied, max(device, copied) + 10
        split = splitter.split(step._replace(launched=copied, copy_is_serial=serial, done=device))
    assert (split.wait, split.copy, split.other) == approx((wait, copy, 0), abs=0.001)


def test_one_slow_step_survives_in_a_bounded_timeline():
    fit = Fit()
    for index in range(1, 20_001):
        fit.step(wait=2.0 if index == 12_345 else 0.0, compute=0.001)
    timeline = fit.report().timeline
    assert 128 <= len(timeline) <= 256
    assert sum(window.steps for window in timeline) == 19_999
    slowest = max(timeline, key=lambda window: window.max_ms.total)
    assert (slowest.slowest_step, slowest.max_ms.input_wait) == (12_345, approx(2000))


@pytest.mark.parametrize(
    ("update_freq", "seconds", "steps"),
    [
        (1, [0.001] * 3, [1, 2, 3]),
        (2, [1] * 5, [2, 4, 5]),
        ("auto", [0.02] * 3, [1, 2, 3]),
        ("auto", [0.001, 0.001, 0.5, 0.001], [2, 3, 4]),
        ("auto", [1 / 128] * 70, [32, 64, 70]),
    ],
)
def test_update_freq(update_freq, seconds, steps):
    fit, written = Fit(), []
    points = Points(update_freq, lambda step, when, values: written.append(step))
    for number, compute in enumerate(seconds, 1):
        points.add(number, *fit.step(compute=compute))
    points.flush()
    assert written == steps


def test_a_short_last_batch_in_an_execution_leaves_the_batch_size_alone():
    step, ledger = Step(19, 600, ((24, 5), (24,)), end=1.0, first_of_epoch=True), Fit().ledger
    ledger.add(step)
    assert (ledger.batch_size, step.full_shapes) == (32, ((32, 5), (32,)))


def test_a_batch_whose_tensors_disagree_has_no_sample_count():
    assert samples_in(((8, 4), (100, 100), (8,))) == 8
    assert samples_in(((517, 3), (517,), (3,), (64, 1))) is None
    assert samples_in(((),)) is None


def test_training_that_drains_into_validation_is_not_validation():
    fit = Fit()
    fit.step()
    queued = Step(start=fit.now, end=fit.now, fetch_s=0.0, launched=fit.now, done=fit.now + 5)
    fit.ledger.add(queued)
    fit.stopwatch.begin_validation()
    for compute in (6, 1, 1):
        fit.step(compute=compute)
    fit.stopwatch.end_validation()
    assert fit.report().time_s.validation == approx(3)


def test_stopping_the_input_costs_only_what_outlasts_the_device():
    fit = Fit()
    fit.ledger.splitter.loader = Loader("PyDataset", workers=2)
    fit.step()
    fit.ledger.add(Step(start=1, end=1, fetch_s=0.0, launched=1, done=6))
    fit.ledger.add_stop(InputStop(1, 8))
    fit.now = 8
    assert fit.report().time_s.input_wait == approx(2)


@pytest.mark.parametrize("between_epochs", [False, True])  # Keras 2 restarts the input there
def test_freeing_a_spent_iterator_is_a_gap_between_epochs(between_epochs):
    fit = Fit()
    stopwatch, fit.ledger.splitter.loader = fit.stopwatch, Loader("PyDataset", workers=2)
    fit.step()
    fit.step()
    stopwatch.begin_epoch()
    fit.now += 2  # making the new iterator
    stopwatch.freeing_callback()(None)
    fit.now += 30
    if between_epochs:
        stopwatch.restart_input(since=2)
        fit.ledger.add_stop(stopwatch.finished.popleft())
        stopwatch.begin_epoch()
    stopwatch.end_freeing()
    fit.step()
    report = fit.report()
    detail = report.time_detail
    assert (report.time_s.input_wait, report.step_ms.total) == approx((2, 1000))
    assert (detail.iterator_stalls, detail.iterator_stalls_s) == (1, 30)
    assert detail.between_epochs_s == approx(30)


def test_an_iterator_collected_during_a_step_is_no_stall():
    fit = Fit()
    fit.stopwatch.freeing_callback()(None)
    fit.step()
    fit.stopwatch.end_freeing()
    fit.step()
    assert fit.report().time_detail.iterator_stalls is None
