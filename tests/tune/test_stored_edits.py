"""The judge on the edits of `benchmarks/judge.py`, from what was once observed of each.

`python benchmarks/judge.py store` makes a backend's observations anew.
"""

import functools
from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.sameness.evidence import student_limit
from keras_gpuwatch.diagnosis.sameness.losses import compare_losses, compare_padding
from keras_gpuwatch.record.observation import BATCH_SIZE, Code, Computation, Run
from keras_gpuwatch.tune.judge.script import judge_script
from keras_gpuwatch.tune.observe.trace import SeenFit, SeenPass, Trace
from tests.support import observed

stored = functools.cache(observed.load)
EDITS = [
    (backend, name)
    for backend in ("tensorflow", "jax", "torch")
    for name in stored(backend)
    if name != "original"
]


def judged(before, after, **more):
    return judge_script((), Trace(tuple(before)), Trace(tuple(after)), **more)


@pytest.mark.parametrize(("backend", "name"), EDITS)
def test_only_the_harmless_edits_pass(backend, name):
    result = judged([stored(backend)["original"]], [stored(backend)[name]])
    assert result.is_admitted == name.startswith("harmless"), result.why


@pytest.mark.parametrize(
    ("backend", "name", "training", "words"),
    [
        ("jax", "harmless renamed", "identical", "same losses"),
        ("jax", "harmless another_seed", "equivalent", "other draws"),
        ("jax", "harmful an_earlier_cut", "different", "0.0003 in epoch 5, where it was 0.003"),
        ("jax", "harmful less_patience", "different", "`patience` of `EarlyStopping` is 2"),
        ("jax", "harmful loaded_weights", "different", "starts from other weights"),
        ("torch", "harmful a_later_drop", "different", "at step 101 is 0.003, where it was 0.0003"),
        ("torch", "harmful a_second_dropout", "different", "a new Dropout layer"),
    ],
)
def test_the_evidence_names_the_difference(backend, name, training, words):
    result = judged([stored(backend)["original"]], [stored(backend)[name]])
    assert (result.training, words in result.why) == (training, True), result.why


def test_each_line_that_fits_has_its_own_word():
    original, edited = stored("jax")["original"], stored("jax")["harmful less_patience"]
    later = [replace(fit, place="train.py:9") for fit in (original, edited)]
    result = judged([original, later[0]], [original, later[1]])
    assert result.by_fit == ["identical", "different"]
    assert result.why.startswith("In the fit at train.py:9, ")


def test_a_fit_that_was_not_sampled_is_compared_by_its_settings():
    original, edited = stored("jax")["original"], stored("jax")["harmful more_dropout"]
    old, new = (SeenFit(fit.place, fit.glance) for fit in (original, edited))
    assert judged([original, old], [original, old]).training == "identical"
    assert "`rate` of Dropout" in judged([original, old], [original, new]).why
    assert judged([original, old], [original]).why == "The number of fits is 1, where it was 2."


def test_an_unsafe_fix_admits_only_the_difference_that_it_announces():
    def with_batches(fit, size):
        settings = {**fit.glance.settings, BATCH_SIZE: size}
        return replace(fit, glance=replace(fit.glance, settings=settings))

    original = with_batches(stored("jax")["original"], "32")
    larger = with_batches(original, "64")
    also_more_dropout = with_batches(stored("jax")["harmful more_dropout"], "64")
    result = judged([original], [larger], announced=["batch_size"])
    assert (result.training, result.is_admitted) == ("different", True)
    assert not judged([original], [larger], announced=["mixed_precision"]).is_admitted
    result = judged([original], [also_more_dropout], announced=["batch_size"])
    assert (result.is_admitted, "Dropout" in result.why) == (False, True)


def test_what_differs_between_two_runs_of_the_original_shows_nothing():
    original, other = stored("jax")["original"], stored("jax")["harmful another_scale"]
    assert judged([original], [other]).may_be_chance
    assert judged([original], [other], again=Trace((other,))).training == "unknown"
    assert judged([original], [other], again=Trace((original,))).training == "different"


def test_a_predict_that_the_edit_reaches_must_get_the_same_samples_in_the_same_order():
    fit = stored("jax")["original"]
    first, second = fit.observation.training.passes
    old = SeenPass("predict", "train.py:9", Code("old"), False, first)

    def training(**changes):
        traces = (Trace((fit,), passes=(seen,)) for seen in (old, replace(old, **changes)))
        return judge_script((), *traces).training

    assert training(code=Code("new")) == "identical"
    assert training(code=Code("new"), samples=second) == "unknown"
    assert training(is_shuffled=True) == "different"


def made_up(first_loss, *later, nudged=None):
    def run(losses):
        return Run(tuple(losses), (), 1.0)

    first_step = run([first_loss])
    nudged = nudged and run(nudged)
    return Computation((run(later),) * 2, 12, on_gpu=True, nudged=nudged, first_step=first_step)


@pytest.mark.parametrize(
    ("nudged", "first_loss", "found"),
    [
        ((2.3, 1.3, 1.2), 2.5, []),
        ((2.3, 1.3, 1.2), 2.4, ["unknown"]),
        ((2.0, 1.5, 1.0), 2.5, ["different"]),
    ],
    ids=["rounding", "another first step", "a steady model"],
)
def test_losses_may_differ_as_much_as_the_last_bit_of_the_weights_moves_them(
    nudged, first_loss, found
):
    before, after = made_up(2.5, 2.0, 1.5, 1.0, nudged=nudged), made_up(first_loss, 1.7, 1.8, 0.8)
    assert [item.training for item in compare_losses(before, after, False, False)] == found


def test_other_padding_is_identical_only_if_its_own_batches_give_the_same_losses():
    before = replace(made_up(2.5, 2.0, 1.5), padded_loss=2.4)

    def words(*own_losses):
        after = replace(before, own_run=Run(own_losses, (), 1.0))
        return [item.training for item in compare_padding(before, after)]

    assert (words(2.0, 1.5), words(2.1, 1.4)) == ([], ["equivalent"])


@pytest.mark.parametrize(("freedom", "quantile"), [(8, 9.1), (30, 5.11)])
def test_the_limit_of_chance_is_students(freedom, quantile):
    """The quantiles are SciPy's `t.isf(norm.sf(4.3), freedom)`."""
    assert student_limit(freedom) == pytest.approx(quantile, rel=0.01)
