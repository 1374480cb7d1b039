"""Which winners make up `best`, and what the findings then say, on constructed results."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.record.changes import Cache
from keras_gpuwatch.record.trials import Trial
from keras_gpuwatch.tune.progress import JobSeconds, Measured, Progress
from keras_gpuwatch.tune.results import results_of
from tests.support.records import fit, found


def trial(name, speedup, differs=None, compile_s=0.0, under=()):
    outcome = "faster" if speedup > 1 else "slower"
    result = Trial(name, f"Edit {name}.", outcome, speedup, speedup * 0.99, speedup * 1.01, differs)
    advice = Advice(result.change, changes=(Cache("training", 1),) if name == "cache" else ())
    training = "different" if differs else "identical"
    return replace(result, training=training), Measured(advice, compile_s, under)


def results(*trials, together=None, epochs=10):
    progress = Progress(
        fit(30),
        JobSeconds(start_s=5, training_s=10, epochs=epochs),
        planned=tuple(one.id for one, _ in trials),
        trials=tuple(one for one, _ in trials),
        measured={one.id: measured for one, measured in trials},
        together=together,
    )
    return results_of(progress, None, "No time.")


def left_out(result):
    return {one.id: one.left_out for one in result.trials.trials if one.left_out}


def test_a_winner_that_is_left_out_says_why():
    result = results(
        trial("cache", 3, "Epoch 2 repeats the order of epoch 1."),
        trial("parallel_map", 2),
        trial("prefetch", 1.2),
        trial("jit_compile", 1.3, compile_s=40),
        trial("validation_input", 1.01),
    )
    assert result.trials.plan == ("Edit parallel_map.",)
    assert left_out(result) == {
        "cache": "It changes training. Epoch 2 repeats the order of epoch 1.",
        "prefetch": "`parallel_map` mends the same loss, and saves more.",
        "jit_compile": "Over the whole job, with any compiling, it saves next to nothing.",
        "validation_input": "Its gain is too small for an edit.",
    }


def test_a_cache_loses_to_parallel_calls_in_a_fit_of_two_epochs():
    assert results(trial("cache", 3), trial("parallel_map", 2.9), epochs=2).trials.plan == (
        "Edit parallel_map.",
    )


def test_winners_count_together_only_once_that_is_measured():
    winners = (
        trial("loader_workers", 2),
        trial("steps_per_execution", 1.5, under=("loader_workers",)),
    )
    assert results(*winners).trials.best.speedup == 2
    both = ("loader_workers", "steps_per_execution"), trial("best", 3)[0]
    result = results(*winners, together=both)
    assert (result.trials.best.speedup, len(result.trials.plan)) == (3, 2)


def test_a_gain_above_its_ceiling_is_a_fault_and_no_result():
    result = results(trial("cache", 4), trial("ready_batches", 3, "The batches repeat."))
    assert (result.trials.best, result.trials.trials[0].outcome) == (None, "failed")


def test_a_baseline_that_was_stopped_early_has_no_share_for_compiling():
    def wait_share(epochs):
        report = fit(30, time={"compile": 40.0}, detail={"first_epoch_steps": 100}, epochs=epochs)
        progress = Progress(report, JobSeconds(start_s=5, training_s=4, epochs=epochs))
        spent = results_of(progress, None, "No time.").report.time_s
        return spent.input_wait / spent.total

    assert (wait_share(10), wait_share(500)) == (30 / 80, 30 / 40)


def test_a_gain_that_noise_hides_leaves_the_advice_as_it_was():
    result, measured = trial("loader_workers", 2.25)
    noisy = replace(result, outcome="no_gain", low=0.5, high=10.0, training="unknown")
    kept = found(results((noisy, measured)).report, "serial_loader")
    assert ("workers=" in kept.fix, kept.speedup_basis) == (True, "bound")


def test_a_finding_has_the_fix_that_won_and_never_one_that_lost():
    assert "workers=" in found(fit(30), "serial_loader").fix
    won = found(results(trial("loader_workers", 2)).report, "serial_loader")
    assert (won.fix, won.speedup, won.speedup_basis) == ("Edit loader_workers.", 2, "measured")
    lost = found(results(trial("loader_workers", 0.8)).report, "serial_loader")
    assert ("workers=" in lost.fix, "was slower" in lost.fix, lost.speedup) == (False, True, None)
