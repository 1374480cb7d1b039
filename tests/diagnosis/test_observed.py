"""The forecast, the one account, and advice that rests on what was seen."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.diagnose import largest_overhead
from keras_gpuwatch.diagnosis.forecast_words import cost_sentence, forecast_sentence
from keras_gpuwatch.diagnosis.lasting import LastingFindings
from keras_gpuwatch.diagnosis.time_parts import time_parts
from keras_gpuwatch.record.devices import ModelTraits
from keras_gpuwatch.record.inputs import ENDLESS, Loader, Padding, Samples, SlowStage, Stage
from keras_gpuwatch.record.model import NO_LAYER, LayerTime, Sequences
from keras_gpuwatch.record.places import CostlyOp, SlowLine, Standstill
from keras_gpuwatch.record.timing import CallbackTime, Progress, StepMs, StepSpan, Validation
from keras_gpuwatch.watch.notices import Notices
from tests.support.records import DECODE, IDLE, PIPELINE, changed, fit, found, ids, on_a_cpu

FULL = replace(IDLE, process_cores=8, busy_cores=8, loader_cores=7)
IN_PYTHON = Stage("Map", function="distort", ops=("PyFunc",), count=1000, element_mib=0.01)


def running(report, epochs, ended=10, **progress):
    """`report` as ten epochs of 100 steps, of that many."""
    step = report.step_ms
    timeline = tuple(
        StepSpan(n + 1, n + 50, 50, 0.0, step, step, n + 1) for n in range(0, 1000, 50)
    )
    detail = replace(report.time_detail, first_epoch_steps=100 if ended else None)
    planned = Progress(
        epochs, 100 if ended else 2000, ended_epochs=ended, ended_steps=100 * ended, **progress
    )
    return changed(report, complete=False, timeline=timeline, progress=planned, time_detail=detail)


def with_inputs(report, **changes):
    return changed(report, inputs=replace(report.inputs, **changes))


def test_the_forecast_repeats_what_recurs_and_gives_each_finding_its_cost():
    callbacks = (
        CallbackTime("Warm", 30.0, {"on_train_begin": 30.0}),
        CallbackTime("Plot", 10.0, {"on_epoch_end": 10.0}),
    )
    detail = {"callbacks": callbacks, "epoch_start_wait_s": 9 * 0.04}
    detail["validation"] = Validation(10, 100, later_run_s=0.5)
    report = fit(40, time={"compile": 20, "callbacks": 40, "validation": 9.5}, detail=detail)
    report = running(report, 1000, validates=True, ended_validations=10)
    parts = {
        "input_wait": 4000,
        "compute": 1000,
        "compile": 20,
        "callbacks": 1030,
        "validation": 504.5,
    }
    assert report.forecast.parts_s == approx(parts)
    assert (report.forecast.total_s, report.forecast.avoidable_s) == approx((6554.5, 5030))
    assert forecast_sentence(report) == (
        "This fit will take about 109 minutes for 1,000 epochs, of which about 67 minutes go to "
        "waiting for data and about 17 minutes go to callbacks."
    )
    costs = {
        finding.evidence.get("callback", finding.id): finding.cost_s for finding in report.findings
    }
    assert costs == approx({"input_bound": 4000, "serial_loader": 4000, "Warm": 30, "Plot": 1000})
    assert cost_sentence(report, report.findings[0]).startswith("It costs about 67 minutes of")


def test_a_caches_first_epoch_is_not_repeated_and_what_is_unknown_is_said():
    cached = replace(PIPELINE, stages=(DECODE, Stage("Cache")))
    later = running(fit(40, loader=cached, detail={"first_epoch_wait_s": 40}), 1000)
    assert later.forecast.total_s == approx(40 + 1000)
    first = running(fit(40, loader=cached, detail={"epochs": 1}), 10, ended=0, validates=True)
    assert first.forecast.left_out == ("validation", "epoch_end", "cache")
    assert "does not yet count validation" in forecast_sentence(first)


def test_a_wait_that_is_only_at_least_has_its_cost_too():
    report = running(fit(40, load=FULL), 100)
    assert (report.findings[0].cost_is, report.findings[0].speedup) == ("at least", None)
    assert report.findings[0].cost_s == approx(400, rel=0.02)


def test_the_forecast_is_said_once_and_again_when_it_changes():
    notices, first = Notices(), running(fit(40, detail={"epochs": 1}), 10, ended=0)
    assert [len(notices.news(report)) for report in (first, first, running(fit(40), 1000))] == [
        1,
        0,
        1,
    ]
    assert Notices().news(running(fit(40), 11)) == []  # it is nearly over


def test_stalls_have_one_figure_on_the_bar_the_card_and_the_headline():
    detail = {"iterator_stalls": 4, "iterator_stalls_s": 9.0, "between_epochs_s": 9.0}
    detail["validation"] = Validation(10, 100, stalls_s=6.0)
    report = fit(time={"other": 9.0, "validation": 7.0}, detail=detail)
    parts = time_parts(report)
    assert (parts["stalls"], parts["validation"]) == (15, 1)
    assert sum(filter(None, parts.values())) == approx(report.time_s.total)
    assert largest_overhead(report) == ("iterator_stall", "stalls", 15)
    assert (report.findings[0].id, report.findings[0].cost_s) == ("iterator_stall", 15)


@pytest.mark.parametrize(
    ("each_epoch", "is_cached"), [("same", True), ("fresh", False), (None, False)]
)
def test_a_cache_behind_python_is_advised_only_for_samples_seen_to_be_the_same(
    each_epoch, is_cached
):
    loader = replace(PIPELINE, stages=(IN_PYTHON, Stage("Batch", size=10, count=100)))
    samples = Samples(1000, 1000, 100, 100, each_epoch=each_epoch, in_same_order=False)
    report = with_inputs(fit(400, loader=loader, load=FULL, epochs=10), samples=samples)
    finding = found(report, "slow_stage")
    assert (".cache().shuffle(" in finding.fix, ".save(" in finding.fix) == (is_cached, False)
    assert finding.trial == (None if each_epoch == "fresh" else "cache")


def test_the_waits_cause_names_its_line():
    line = SlowLine("t.py", 9, "x = warp(x)", 1.0, "t.py:9", "load", "input", seconds=35.0)
    report = changed(fit(40), slow_lines=(line,))
    assert "`x = warp(x)` (t.py:9)" in found(report, "serial_loader").summary
    unexplained = changed(fit(40, loader=Loader("other")), slow_lines=(line,))
    assert "`x = warp(x)` (t.py:9)" in found(unexplained, "slow_line").summary
    slight = changed(fit(40), slow_lines=(replace(line, seconds=1.0),))
    assert "warp" not in found(slight, "serial_loader").summary


def test_an_op_outside_the_layers_is_named_and_given_to_nobody():
    rows = (LayerTime(NO_LAYER, "other", 80.0), LayerTime("dense", "Dense", 20.0))
    op = CostlyOp("TopKV2", "(256, 20000)", 0.66, scope="TopKV2")
    report = on_a_cpu(
        changed(fit(compute=100), layer_times=rows, costly_ops=(op,)), model=ModelTraits()
    )
    (finding,) = report.findings
    assert (finding.id, finding.severity) == ("costly_op", "warning")
    assert "`TopKV2` on (256, 20000). It lies outside any layer." in finding.summary
    assert ids(changed(report, costly_ops=(replace(op, owner="dense"),))) == []


def test_a_hang_comes_first_with_its_line_unless_the_step_may_be_compiling():
    still = Standstill(90.0, "callback", "Upload", "on_epoch_end", "t.py:4", "send", "sock.recv(1)")
    finding = changed(fit(40), complete=False, standstill=still).findings[0]
    assert "`Upload`, in `on_epoch_end`, at `sock.recv(1)` (t.py:4)" in finding.summary
    compiling = changed(fit(), steps=0, step_ms=StepMs(), standstill=Standstill(90.0, "step"))
    assert ids(compiling) == []


def pipeline(*stages, **options):
    return replace(PIPELINE, stages=stages, **options)


@pytest.mark.parametrize("reshuffles", [True, False])
def test_a_split_after_a_reshuffle(reshuffles):
    start = (Stage("TensorSlice", count=100), Stage("Shuffle", size=100, reshuffles=reshuffles))
    report = fit(loader=pipeline(*start, Stage("Take", count=80)))
    report = with_inputs(report, validation_loader=pipeline(*start, Stage("Skip", size=80)))
    assert ids(report) == ["validation_leak"] * reshuffles


def test_a_cache_after_augmentation():
    flip = Stage("Map", function="flip", ops=("RandomUniform",))
    assert ids(fit(loader=pipeline(flip, Stage("Cache")), epochs=10)) == ["cached_randomness"]
    assert ids(fit(loader=pipeline(Stage("Cache"), flip), epochs=10)) == []


def test_epochs_that_get_only_the_leftover_batch():
    def with_epochs(*steps):
        progress = Progress(10, 31, epoch_steps=steps)
        return changed(fit(steps_per_epoch=31, detail={"epochs": len(steps)}), progress=progress)

    assert "Epoch 2 ran only 1 of the 31" in found(with_epochs(31, 1, 31), "data_ran_out").summary
    assert ids(with_epochs(31, 31, 31)) == ids(with_epochs(31, 31, 4)) == []


def test_samples_that_repeat_within_an_epoch():
    forked = Loader("PyDataset", "Crops", workers=4, processes=True)
    report = with_inputs(fit(loader=forked), samples=Samples(3200, 800, 100, 25))
    assert "same `np.random` seed" in found(report, "repeated_samples").fix
    counted = fit(loader=Loader("generator", "batches", 0), steps_per_epoch=800)
    report = with_inputs(counted, samples=Samples(3200, 800, 100, 100))
    assert "`steps_per_epoch=25`" in found(report, "repeated_samples").fix
    assert ids(with_inputs(counted, samples=Samples(3200, 2100, 100, 100))) == []


def test_a_buffer_that_fills_once_is_not_said_to_refill():
    stages = (DECODE, Stage("Shuffle", size=10_000), Stage("Repeat", count=ENDLESS))
    detail = {"epochs": 1, "first_step_wait_s": 5.0, "first_epoch_wait_s": 5.0}
    report = fit(loader=pipeline(*stages, continues=True), time={"input_wait": 5.0}, detail=detail)
    assert (report.verdict, ids(report)) == ("compute_bound", [])


def test_a_mask_is_advised_only_where_the_layers_take_one():
    def fix(*ignore_masks):
        padding = Padding(8, 400, 60, 120, 120, Sequences(True, ignore_masks=ignore_masks))
        return found(with_inputs(fit(compute=100), padding=padding), "padding").fix

    assert ("mask_zero=True" in fix(), "mask_zero=True" in fix("Conv1D")) == (True, False)


def test_short_epochs_are_never_merged_into_one():
    detail = {"epochs": 40, "between_epochs_s": 10.0}
    report = fit(time={"other": 10.0}, detail=detail, epochs=40)
    assert "`epochs=10`" in found(report, "short_epochs").fix


def test_a_running_fits_finding_outlasts_a_report_without_it():
    lasting, starved, healthy = LastingFindings(), fit(40), fit()
    shown = [
        ids(lasting.steadied(report))
        for report in (starved, fit(40, load=FULL), starved, *[healthy] * 4)
    ]
    assert [sorted(found_ids) for found_ids in shown[:-1]] == [sorted(ids(starved))] * 6
    assert shown[-1] == []


def test_a_small_table_that_refills_a_shuffle_is_cached_though_the_capture_missed_that():
    rows = Stage("Map", function="widen", count=1000, element_mib=0.001)
    batch = Stage("Batch", size=10, count=100)
    loader = pipeline(rows, Stage("Shuffle", size=1000, count=1000), batch)
    detail = {"epoch_start_wait_s": 4.5, "first_step_wait_s": 0.5}
    report = fit(5, loader=loader, slow=SlowStage(batch, 0.9), detail=detail, epochs=10)
    assert "`.cache()` after `map(widen)`" in found(report, "shuffle_refill").fix


def test_an_optimizer_that_takes_most_of_the_step_is_named():
    rows = (LayerTime("optimizer", "optimizer", 70.0), LayerTime("words", "Embedding", 30.0))
    op = CostlyOp("AddV2", "(100000, 64)", 0.17, "optimizer")
    (finding,) = changed(fit(compute=100), layer_times=rows, costly_ops=(op,)).findings
    assert "optimizer takes 70%" in finding.summary
    assert "`AddV2` on (100000, 64)" in finding.summary
