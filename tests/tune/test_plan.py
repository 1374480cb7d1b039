"""Which fixes make up the plan, and what the findings then say, on constructed results."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from pytest import approx

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.record.changes import Cache
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.interval import Speedup
from keras_gpuwatch.tune.measurement import CallTime
from keras_gpuwatch.tune.plan import Measured, trial_of, with_result
from keras_gpuwatch.tune.progress import SearchProgress
from keras_gpuwatch.tune.results import results_of
from keras_gpuwatch.tune.search import Search
from tests.support.records import fit, found


def trial(name, speedup, differs=None, width=0.01, **more):
    advice = Advice(f"Edit {name}.", changes=(Cache("training", 1),) if name == "cache" else ())
    sameness = Sameness("different", differs) if differs else Sameness("identical", "")
    return name, Measured(advice, Speedup.around(speedup, width), sameness, **more)


def searched(*trials, epochs=10, report=None):
    progress = SearchProgress(
        report or fit(30),
        CallTime(5, (10,), (10,)),
        epochs=epochs,
        planned=tuple(name for name, _ in trials),
    )
    for name, measured in trials:
        progress = with_result(progress, trial_of(name, measured), measured)
    return progress


def results(*trials, **options):
    return results_of([searched(*trials, **options)], None, "No time.")


def test_a_winner_that_is_left_out_says_why():
    result = results(
        trial("cache", 3, "Epoch 2 repeats the order of epoch 1."),
        trial("parallel_map", 2),
        trial("jit_compile", 1.3, more_compile_s=40),
    ).trials
    assert result.plan == ("Edit parallel_map.",)
    assert {trial.id: trial.left_out for trial in result.trials if trial.left_out} == {
        "cache": "It changes training. Epoch 2 repeats the order of epoch 1.",
        "jit_compile": "Over the whole fit, with any compiling, it saves next to nothing.",
    }


def test_a_cache_does_not_pay_in_a_fit_of_one_epoch():
    assert results(trial("cache", 3), epochs=1).trials.plan == ()


def test_a_fix_before_a_cache_pays_only_while_the_first_epoch_matters():
    trials = trial("cache", 3), trial("parallel_map", 2, while_filling=True)
    assert [len(results(*trials, epochs=epochs).trials.plan) for epochs in (5, 500)] == [2, 1]
    assert results(*trials, epochs=5).trials.best.speedup == approx(3)


def test_the_plans_gain_is_that_of_each_fix_on_top_of_the_others():
    best = results(trial("loader_workers", 2, width=0.03), trial("jit_compile", 1.5, width=0.04))
    best = best.trials.best
    assert (best.speedup, best.high / best.speedup) == approx((3, 1.0513), abs=0.001)


def test_only_a_difference_that_was_announced_can_be_admitted():
    progress = searched(trial("cache", 3, "It repeats."), trial("batch_size", 2, "Fewer steps."))
    assert (progress.plan, [kept.trial.id for kept in progress.unsafe]) == ((), ["batch_size"])


def test_the_trials_of_several_fits_name_their_places_and_share_one_plan():
    def at(place, *trials):
        report = fit(30)
        return searched(*trials, report=replace(report, source=replace(report.source, place=place)))

    both = [at("a.py:9", trial("cache", 2)), at("a.py:4", trial("cache", 3), trial("prefetch", 2))]
    result = results_of(both, None, "").trials
    assert [trial.place for trial in result.trials] == ["a.py:9", "a.py:4", "a.py:4"]
    assert result.plan == ("Edit cache.", "Edit prefetch.")


def test_with_no_time_for_any_fix_it_says_how_many_seconds_that_takes():
    progress = replace(searched(), planned=("cache",), lacked_time=("cache",), needs_s=33.0)
    assert results_of([progress], None, "").trials.needs_seconds == 40
    assert results(trial("cache", 1.0)).trials.needs_seconds is None


def test_a_baseline_that_was_stopped_early_has_no_share_for_compiling():
    def wait_share(epochs):
        report = fit(30, time={"compile": 40.0}, detail={"first_epoch_steps": 100}, epochs=epochs)
        spent = results(report=report, epochs=epochs).report.time_s
        return spent.input_wait / spent.total

    assert (wait_share(10), wait_share(500)) == (30 / 80, 30 / 40)


def test_a_gain_that_noise_hides_leaves_the_advice_as_it_was():
    kept = found(results(trial("loader_workers", 2.25, width=1.5)).report, "serial_loader")
    assert ("workers=" in kept.fix, kept.speedup_basis) == (True, "bound")


def test_a_finding_has_the_fix_that_won_and_never_one_that_lost():
    assert "workers=" in found(fit(30), "serial_loader").fix
    won = found(results(trial("loader_workers", 2)).report, "serial_loader")
    assert (won.fix, won.speedup, won.speedup_basis) == ("Edit loader_workers.", 2, "measured")
    lost = found(results(trial("loader_workers", 0.8)).report, "serial_loader")
    assert ("workers=" in lost.fix, "was slower" in lost.fix, lost.speedup) == (False, True, None)


def test_a_tried_cache_has_one_gain():
    result = results(trial("cache", 7.14))
    assert found(result.report, "serial_loader").speedup == result.trials.trials[0].speedup


@pytest.mark.parametrize(
    ("wants_patch", "cache_gain", "asks"), [(True, 3, False), (True, 1, True), (False, 3, True)]
)
def test_with_a_fix_to_write_no_time_goes_to_a_question(wants_patch, cache_gain, asks, monkeypatch):
    tried = []
    monkeypatch.setattr(Search, "_try", lambda search, trial_id: tried.append(trial_id))
    progress = searched(trial("cache", cache_gain))
    progress = replace(progress, planned=("cache", "jit_compile", "ready_batches"))
    search = Search(SimpleNamespace(notes=tuple), None, lambda _: None, progress, wants_patch)
    search.run(10)
    assert (tried[0], "ready_batches" in tried) == ("jit_compile", asks)
    assert ("ready_batches" in search.progress.planned) == asks
