"""The verdict, gains and the rules about time outside the input, on constructed records."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.diagnosis.workers import merge_workers
from keras_gpuwatch.record.devices import LayerNote, ModelTraits
from keras_gpuwatch.record.inputs import SlowStage
from keras_gpuwatch.record.model import LayerTime
from keras_gpuwatch.record.timing import CallbackTime, Recompiles, StepMs, StepSpan, Validation
from keras_gpuwatch.views.headline import verdict_sentence
from tests.support.records import (
    DECODE,
    IDLE,
    PIPELINE,
    PYTHON,
    changed,
    fit,
    found,
    ids,
    on_a_cpu,
    on_a_gpu,
    with_batches,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
LOADERS = [
    {},
    {"loader": replace(PYTHON, overlapped=False), "backend": "torch"},
    {"loader": PIPELINE, "slow": SlowStage(DECODE, 1.0)},
    {"loader": replace(PIPELINE, overlapped=False)},
]
VALIDATION = Validation(runs=10, steps=200)
LENGTHS = Recompiles(20, ("axis 1 of input 0 (10 to 30)",))


def with_callback(seconds, hook="on_epoch_end", time=(), detail=(), **more):
    callbacks = (CallbackTime("Plot", seconds, {hook: seconds}),)
    time, detail = {"callbacks": seconds, **dict(time)}, {"callbacks": callbacks, **dict(detail)}
    return fit(time=time, detail=detail, **more)


def test_a_healthy_fit_gets_nothing():
    report = fit(wait=0.5, time={"compile": 30.0, "validation": 1.5, "callbacks": 0.2})
    assert (report.verdict, report.findings) == ("compute_bound", ())


def test_a_report_without_signals_gets_nothing():
    report = diagnose(Report("id", "now", steps=10))
    assert (report.verdict, report.findings) == ("too_short", ())


@pytest.mark.parametrize(
    ("wait", "verdict", "severity"),
    [(1.5, "compute_bound", "warning"), (3, "input_bound", "critical")],
)
def test_the_ceiling_is_the_fit_without_its_wait(wait, verdict, severity):
    report = fit(wait, time={"compile": 99.0})
    finding = report.findings[0]
    assert (report.verdict, finding.id, finding.severity) == (verdict, "input_bound", severity)
    assert (finding.speedup, finding.speedup_basis) == (approx(1 + wait / 10), "bound")


@seeded
@given(st.floats(2, 500), st.floats(1, 100), st.floats(0, 50), st.sampled_from(LOADERS))
def test_no_fix_beats_the_ceiling_and_more_wait_never_lowers_it(wait, more, callback_s, loader):
    less, starved = (with_callback(callback_s, wait=ms, **loader) for ms in (wait, wait + more))
    ceiling = found(starved, "input_bound").speedup
    assert ceiling >= found(less, "input_bound").speedup
    of_input = [f for f in starved.findings if f.id != "slow_callback"]
    assert all(1 < finding.speedup <= ceiling + 1e-9 for finding in of_input)


def test_an_estimate_makes_no_gain():
    for report in (fit(compute=1), fit(eager=True, weight_tensors=6)):
        (finding,) = report.findings
        assert (finding.speedup, finding.speedup_basis) == (None, None)
        assert finding.time_lost_s > 0


def test_the_headline_names_the_largest_loss_with_the_findings_own_share():
    report = with_callback(74.0, wait=14, compute=4, time={"compile": 8.0})
    assert (report.verdict, ids(report)[0]) == ("overhead_bound", "slow_callback")
    assert "callbacks take 74% of the fit" in verdict_sentence(report)
    assert "74% of the fit" in report.findings[0].summary
    assert "14% of the fit" in found(report, "input_bound").summary


def test_restarting_the_workers_is_in_the_headline_and_in_the_ceiling():
    restarts = {"time": {"input_wait": 16.0}, "detail": {"input_restart_s": 12.5}}
    report = fit(3.5, loader=replace(PYTHON, workers=8), **restarts)
    assert "62% of the fit" in verdict_sentence(report)
    assert found(report, "input_bound").speedup == approx(2.6)


@pytest.mark.parametrize(("hook", "promises"), [("on_train_batch_end", False), ("on_epoch_end", 1)])
def test_behind_a_slow_loader_a_faster_step_promises_nothing(hook, promises):
    finding = found(with_callback(10.0, hook, wait=30), "slow_callback")
    assert (finding.speedup is not None) == promises
    assert finding.fix.startswith("Fix the input first") != promises


def test_findings_rank_by_time_lost():
    callbacks = tuple(
        CallbackTime(name, s, {"on_epoch_end": s}) for name, s in [("Plot", 13.0), ("Save", 4.0)]
    )
    detail = {"callbacks": callbacks, "validation": VALIDATION}
    report = fit(time={"callbacks": 17.0, "validation": 12.0}, detail=detail)
    assert ids(report) == ["slow_callback", "validation_heavy", "slow_callback"]


def test_validation_is_made_rarer_only_where_no_callback_reads_it():
    def fix(**more):
        report = fit(time={"validation": 12.0}, detail={"validation": VALIDATION}, **more)
        return found(report, "validation_heavy").fix

    assert "validation_freq=" in fix()
    steered = fix(validation_readers=("EarlyStopping",))
    assert "validation_freq" not in steered
    assert "`EarlyStopping` may act in another epoch" in steered


def test_validation_that_waits_for_its_input_is_told_why():
    waiting = replace(VALIDATION, input_wait_s=10.0)
    report = fit(time={"validation": 12.0}, detail={"validation": waiting})
    report = changed(report, inputs=replace(report.inputs, validation_loader=PYTHON))
    finding = found(report, "validation_heavy")
    assert "waiting for its input" in finding.summary
    assert "workers=" in finding.fix
    assert "validation_freq" not in finding.fix


def test_a_random_stall_does_not_hide_why_validation_is_slow():
    stalled = replace(VALIDATION, runs=1, input_wait_s=10.0, stalls_s=14.0)
    report = fit(time={"validation": 25.0}, detail={"validation": stalled})
    report = changed(report, inputs=replace(report.inputs, validation_loader=PYTHON))
    (finding,) = report.findings
    assert "takes 31% of the fit. Of its own time, 91% is waiting" in finding.summary
    assert finding.speedup == pytest.approx(35 / 11)
    assert "workers=" in finding.fix


def test_light_validation_is_not_cut_down_for_its_stalls():
    def stalling(runs):
        stalled = replace(VALIDATION, runs=runs, stalls_s=9.5)
        return fit(time={"validation": 10.0}, detail={"validation": stalled})

    (finding,) = stalling(10).findings
    assert (finding.id, finding.severity) == ("iterator_stall", "warning")
    assert "no option to set" in finding.fix
    assert ids(stalling(1)) == []


def test_recompiling_needs_to_keep_happening():
    def recompiled(count):
        return fit(time={"recompile": 30.0}, detail={"recompiles": Recompiles(count, ("axis 1",))})

    assert ids(recompiled(1)) == []
    assert recompiled(9).verdict == "overhead_bound"
    assert recompiled(9).findings[0].speedup == approx(4)
    assert "mask the padding" in recompiled(9).findings[0].fix


def test_compiling_again_for_known_shapes_is_not_told_to_pad():
    report = fit(time={"recompile": 30.0}, detail={"recompiles": Recompiles(9, (), 0)})
    assert "Python numbers" in found(report, "recompiling").fix


def test_validation_that_recompiles_needs_padding_and_not_fewer_runs():
    recompiling = replace(VALIDATION, recompile_s=8.0, recompiles=LENGTHS)
    (finding,) = fit(time={"validation": 9.0}, detail={"validation": recompiling}).findings
    assert (finding.id, finding.speedup) == ("recompiling", approx(19 / 11))
    assert finding.fix.endswith("for the validation data.")


def test_dispatch_findings():
    assert (fit(compute=1).verdict, ids(fit(compute=1))) == ("overhead_bound", ["small_steps"])
    assert ids(fit(compute=1, steps_per_execution=32)) == []
    assert ids(fit(eager=True, weight_tensors=6)) == ["eager_step"]
    assert ids(fit(compute=900, eager=True, weight_tensors=6)) == []  # compiling would gain nothing
    assert ids(fit(compute=16, backend="torch", weight_tensors=26)) == []
    assert ids(fit(compute=5, backend="torch", weight_tensors=26)) == ["small_steps"]


def test_a_larger_batch_changes_training_but_not_prediction():
    assert "learning rate may need tuning" in fit(compute=0.5, backend="torch").findings[0].fix
    assert "changes no result" in changed(fit(compute=0.5), kind="predict").findings[0].fix


@pytest.mark.parametrize("steps_per_epoch", [100, 97, 640])
def test_steps_per_execution_divides_the_epoch_or_is_not_advised(steps_per_epoch):
    fix = found(fit(compute=1, steps_per_epoch=steps_per_epoch), "small_steps").fix
    advised = [int(count) for count in re.findall(r"steps_per_execution=(\d+)", fix)]
    assert all(steps_per_epoch % count == 0 for count in advised)
    assert bool(advised) == (steps_per_epoch != 97)


def test_steps_per_execution_names_the_hooks_that_it_thins_out():
    assert "`Warmup` then run once" in fit(compute=1, batch_callbacks=("Warmup",)).findings[0].fix


@pytest.mark.parametrize(
    ("compute", "loop_ns", "expected"),
    [
        (1.2, None, []),
        (1.2, 90.0, ["small_steps"]),
        (0.6, None, ["small_steps"]),
        (0.6, 25.0, []),
        (3.0, 5000.0, []),  # under a debugger
    ],
)
def test_the_estimate_of_dispatch_follows_the_speed_of_the_host(compute, loop_ns, expected):
    load = replace(IDLE, python_loop_ns=loop_ns)
    assert ids(fit(compute=compute, load=load, backend="jax")) == expected


def test_on_a_gpu_its_utilization_decides_on_small_steps():
    many_weights = fit(compute=60, backend="torch", weight_tensors=300)
    assert ids(on_a_gpu(many_weights, 95)) == []
    assert ids(on_a_gpu(many_weights, 30)) == ["small_steps"]


def test_an_idle_gpu_with_another_cause_is_not_put_down_to_small_steps():
    slow_lstm = ModelTraits(off_cudnn=(LayerNote("lstm", "LSTM", ("unroll=True",)),))
    assert ids(on_a_gpu(fit(), 8, model=slow_lstm)) == ["rnn_not_cudnn"]
    assert "small_steps" not in ids(on_a_gpu(fit(90), 9))
    assert "small_steps" not in ids(on_a_gpu(fit(time={"callbacks": 90.0}), 9))
    copying = on_a_gpu(fit(detail={"copy_ms": 8.0}), 15)
    assert ids(copying) == ["large_batches"]
    assert "while each batch is copied" in utilization_sentence(copying)


def test_a_batch_that_is_uint8_already_is_not_told_to_be():
    copying = on_a_gpu(fit(detail={"copy_ms": 8.0}), 15)
    assert "uint8" in with_batches(copying, 37.0).findings[0].fix
    assert "uint8" not in with_batches(copying, 37.0, "uint8").findings[0].fix


@seeded
@given(st.floats(1, 69), st.floats(0.3, 300), st.sampled_from(["tensorflow", "jax", "torch"]))
def test_low_utilization_is_explained_or_called_unexplained(busy_pct, compute, backend):
    sentence = utilization_sentence(on_a_gpu(fit(compute=compute, backend=backend), busy_pct))
    assert "could be higher" in sentence or "unexplained" in sentence


def test_short_epochs_say_what_their_fix_does_to_callbacks():
    detail = {"epochs": 1000, "between_epochs_s": 30.0}
    report = fit(time={"other": 30.0}, detail=detail, epochs=1000)
    assert (report.verdict, ids(report)) == ("overhead_bound", ["short_epochs"])
    assert "`epochs=20`" in report.findings[0].fix
    assert "patience" in report.findings[0].fix


@pytest.mark.parametrize(
    ("row", "traits", "why"),
    [
        (LayerTime("own", "Own", 8.0, repeats=63), {"own_layers": ("own",)}, "in a loop over"),
        (LayerTime("own", "Own", 8.0, repeats=100), {"own_layers": ("own",)}, None),
        (LayerTime("conv", "Conv2D", 8.0), {}, None),
        (LayerTime("spin", "RandomRotation", 8.0), {"augmenting": ("spin",)}, "augmentation"),
        (LayerTime("metrics", "metrics", 8.0), {"own_metrics": ("f1",)}, "among them `f1`"),
    ],
)
def test_a_costly_part_is_a_finding_only_where_its_work_is_wasted(row, traits, why):
    report = replace(fit(batch_size=64), layer_times=(row, LayerTime("head", "Dense", 2.0)))
    summaries = [f.summary for f in on_a_cpu(report, model=ModelTraits(**traits)).findings]
    assert [why in summary for summary in summaries] == ([True] if why else [])


def with_growing_wait(report, batch_grows=False, first_ms=0.0):
    def window(index):
        step = StepMs(10.0 + first_ms + index, first_ms + index, 10.0, 0.0)
        rate = 1000.0 if batch_grows else 10_000 / step.total
        return StepSpan(1, 1, 25, 0.0, step, step, 1, rate, {"host/rss_mib": 100.0 + 10 * index})

    return changed(report, timeline=tuple(map(window, range(40))))


def test_slowdown_goes_by_samples():
    assert ids(with_growing_wait(fit(), batch_grows=True)) == []
    (finding,) = with_growing_wait(fit()).findings
    assert "input wait" in finding.summary
    assert "host memory" in finding.summary


@pytest.mark.parametrize(
    ("steps", "late_ms", "severity"),
    [(5, 17.0, "info"), (5, 25.0, "warning"), (99, 17.0, "warning")],
)
def test_compute_that_slows_a_little_in_a_short_fit_may_be_the_machine(steps, late_ms, severity):
    def window(ms):
        step = StepMs(ms, 0.0, ms, 0.0)
        return StepSpan(1, 1, steps, 0.0, step, step, 1, 10_000 / ms)

    report = fit(compute=steps * 20 * (10 + late_ms) / 1000)
    finding = changed(report, timeline=(window(10.0),) * 20 + (window(late_ms),) * 20).findings[0]
    assert (finding.id, finding.severity) == ("slowdown", severity)
    assert ("machine's own speed" in finding.summary) == (severity == "info")


def test_a_wait_that_grows_needs_workers_only_if_it_was_long_from_the_start():
    assert ids(with_growing_wait(fit(19.5))) == ["input_bound", "slowdown"]
    report = with_growing_wait(fit(39.5), first_ms=20)
    assert ids(report) == ["input_bound", "serial_loader", "slowdown"]


def test_stalls_are_named_once_they_repeat_and_cost_something():
    def stalling(stalls, seconds):
        detail = {
            "iterator_stalls": stalls,
            "iterator_stalls_s": seconds,
            "between_epochs_s": seconds,
        }
        return fit(time={"other": seconds}, detail=detail)

    (finding,) = stalling(3, 10.0).findings
    assert (finding.id, finding.severity, finding.speedup) == ("iterator_stall", "warning", None)
    assert "3 of 10 epochs" in finding.summary
    assert "50% of the fit" in finding.summary
    assert ids(stalling(2, 10.0)) == ids(stalling(3, 0.3)) == []


def test_stragglers():
    def merged(*steps):
        return merge_workers([replace(fit(*step), worker=n) for n, step in enumerate(steps)])

    assert ids(merged((0, 40), (0.5, 39.5))) == []
    report = merged((0, 40), (0, 40), (30, 10))
    assert ids(report) == ["straggler", "input_bound", "serial_loader"]
    assert report.findings[0].summary.startswith("Worker 2 holds up the rest")
    hidden = merged((12, 40), (12.1, 39.9)).findings[-1]
    assert (hidden.id, hidden.evidence["worker"]) == ("straggler", None)
