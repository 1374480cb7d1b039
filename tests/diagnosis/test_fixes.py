"""Which fixes are proposed, and which are refused."""

from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.changes.catalog import most_saved, propose, worth_trying
from keras_gpuwatch.record.changes import Compile, SequenceLength
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.look import DataLook, Decoding, Look, Tokens
from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.record.timing import CallbackTime, Validation
from tests.support.records import IDLE, PIPELINE, changed, fit, found, on_a_cpu

ARRAYS = Loader("arrays", in_memory=True)


def validating(steps):
    detail = {"validation": Validation(runs=10, steps=10 * steps)}
    report = fit(loader=ARRAYS, time={"validation": 5.0}, detail=detail, batch_size=64)
    return changed(report, inputs=replace(report.inputs, validation_loader=ARRAYS))


def test_no_larger_validation_batch_where_one_holds_everything():
    assert "validation_batch_size" in worth_trying(validating(steps=2), 0.3)
    with pytest.raises(Refused, match="one batch holds all"):
        propose("validation_batch_size", validating(steps=1))


def test_a_compiled_step_is_tried_without_xla_except_on_jax():
    report = fit(jit_compile=True)
    assert "no_jit_compile" in worth_trying(report, 0.0)
    assert propose("jit_compile", report)[0].changes == (Compile(jit=False),)
    assert "no_jit_compile" not in worth_trying(fit(jit_compile=True, backend="jax"), 0.0)


def test_nothing_is_proposed_that_only_a_library_could_change():
    source = Source(library="sklearn", passes_arguments=False)
    report = changed(validating(steps=9), source=source, look=Look(library_compiles=True))
    assert worth_trying(report, 0.3) == []
    own_compile = changed(report, look=Look())
    assert "in your function that builds" in propose("steps_per_execution", own_compile)[0].text


@pytest.mark.parametrize(
    ("mib", "trial"), [(400, "keep_decoded"), (600, "prepare_once"), (9e3, None)]
)
def test_decoded_files_go_where_there_is_room(mib, trial):
    report = fit(wait=30, load=replace(IDLE, free_memory_mib=1000.0))
    look = Look(DataLook(Decoding(100, mib)), free_disk_mib=10_000.0)
    assert worth_trying(changed(report, look=look), 0.0)[0] == (trial or "loader_workers")


def test_a_preprocessor_is_shortened_only_if_all_texts_were_read():
    def with_longest(longest):
        tokens = Tokens(128, 15.0, longest, by_preprocessor=True)
        return changed(fit(loader=PIPELINE), look=Look(DataLook(tokens=tokens)))

    (advice,) = propose("shorter_padding", with_longest(17))
    assert advice.changes == (SequenceLength("training", 24, 128),)
    for longest, why in ((None, "not all of the data"), (125, "need 128 of their 128")):
        with pytest.raises(Refused, match=why):
            propose("shorter_padding", with_longest(longest))


def test_padded_arrays_are_left_to_the_user():
    with pytest.raises(Refused, match=r"only batches from tf\.data.*`verify`"):
        propose("shorter_padding", fit(loader=ARRAYS))


def test_a_slow_checkpoint_on_keras_2_is_listed_with_its_reason():
    saving = {"callbacks": (CallbackTime("ModelCheckpoint", 5.0, {"on_epoch_end": 5.0}),)}
    report = fit(time={"callbacks": 5.0}, detail=saving, keras2=True)
    assert "async_checkpoint" in worth_trying(report, 0.0)
    with pytest.raises(Refused, match="only on Keras 3"):
        propose("async_checkpoint", report)


def test_a_checkpoint_is_weighed_against_a_whole_epoch():
    saving = (CallbackTime("ModelCheckpoint", 10.0, {"on_epoch_end": 10.0}),)
    detail = {"callbacks": saving, "epochs": 1, "first_epoch_steps": 99_000}
    cut_short = fit(time={"callbacks": 10.0}, detail=detail)
    assert most_saved("async_checkpoint", cut_short, 0.0) == pytest.approx(0.01)


@pytest.mark.parametrize(("loader_cores", "is_tried"), [(0.25, True), (0.01, False)])
def test_a_loader_that_shares_a_busy_cpu_with_the_model_is_tried(loader_cores, is_tried):
    load = replace(IDLE, cores=2, busy_cores=2.0, process_cores=0.5, loader_cores=loader_cores)
    report = on_a_cpu(fit(wait=0.01, loader=PIPELINE, load=load))
    assert ("cache" in worth_trying(report, 0.0)) == is_tried
    assert most_saved("cache", report, 0.0) == pytest.approx(loader_cores / 0.5)


def test_slow_pandas_indexing_is_named_in_place_of_workers():
    line = SlowLine("train.py", 9, "x = self.rows.iloc[i]", 1.0, "train.py:9", seconds=30.0)
    load = replace(IDLE, loader_gil_share=0.9, loader_cores=1.0)
    report = changed(fit(wait=30, load=load), slow_lines=(line,))
    fix = found(report, "gil_bound_loader").fix
    assert fix.startswith("Rewrite `x = self.rows.iloc[i]` (train.py:9)")
    assert "4.0x as fast" in fix
    assert "loader_workers" not in worth_trying(report, 0.0)


def test_a_fix_to_the_input_can_save_no_more_than_the_wait():
    assert most_saved("prefetch", fit(wait=0.1, compute=9.9), 0.0) == pytest.approx(0.01)
