"""The advice for tf.data, on constructed records of 10 epochs of 100 steps."""

from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.changes.catalog import propose
from keras_gpuwatch.record.inputs import ENDLESS, SlowStage, Stage
from keras_gpuwatch.record.source import Source
from tests.support.records import DECODE, IDLE, PIPELINE, changed, fit, found, ids

FULL = replace(IDLE, cores=1, process_cores=1.0, loader_cores=1.0)  # so parallel calls are out
FOREVER, BATCH = Stage("Repeat", count=ENDLESS), Stage("Batch", size=10)
SHUFFLE = Stage("Shuffle", size=1000, count=1000)


def source(count):
    return Stage("TensorSlice", count=count)


def decode(count, **changes):
    return replace(DECODE, count=count, **changes)


def starved(*stages, continues=False, load=FULL, **more):
    stage = next(stage for stage in stages if stage.name == "decode")
    loader = replace(PIPELINE, stages=stages, continues=continues)
    slow = SlowStage(stage, 1.0, "DecodeJpeg")
    return fit(30, loader=loader, load=load, slow=slow, epochs=10, **more)


def advice(*stages, **more):
    return found(starved(*stages, **more), "slow_stage")


def test_a_slow_stage_is_named_by_the_users_line_and_gets_parallel_calls():
    finding = advice(DECODE, BATCH, load=IDLE)
    assert "`map(load, name='decode')` (train.py:12)" in finding.summary
    assert "DecodeJpeg" in finding.summary
    assert "num_parallel_calls=5" in finding.fix


def test_a_stage_that_sleeps_gets_more_threads_than_cores():
    fix = advice(decode(1000, parallel_calls=-1), BATCH, load=replace(IDLE, cores=2)).fix
    assert "num_parallel_calls=10`" in fix
    assert "private_threadpool_size = 11" in fix


def test_a_stage_inside_a_helper_is_not_told_to_change():
    inside = decode(1000, helper="image_dataset_from_directory")
    finding = advice(source(1000), inside, BATCH, load=IDLE)
    assert "inside `image_dataset_from_directory` (train.py:12)" in finding.summary
    assert "num_parallel_calls" not in finding.fix


@pytest.mark.parametrize(
    ("stages", "continues", "where"),
    [
        ((source(1000), decode(1000), BATCH), False, "`.cache()` after `map(load"),
        ((source(4000), FOREVER, decode(ENDLESS), BATCH), True, "Move `repeat` after `map(load"),
        ((source(900), decode(900), Stage("Take", count=100)), False, "after the `take`"),
        ((source(1000), SHUFFLE, decode(1000), BATCH), False, "`.cache().shuffle(1000)`"),
    ],
)
def test_where_a_cache_goes(stages, continues, where):
    assert where in advice(*stages, continues=continues).fix


@pytest.mark.parametrize(
    ("stages", "continues"),
    [
        ((source(5000), decode(5000)), True),
        ((source(50_000), FOREVER, decode(ENDLESS), BATCH), True),
        ((source(1000), decode(1000, ops=("DecodeJpeg", "RandomUniform")), BATCH), False),
        ((source(1000), SHUFFLE, decode(1000), Stage("Take", count=100)), False),
        ((source(1000), decode(1000, element_mib=9.0), BATCH), False),
    ],
    ids=["one pass", "never comes round", "random", "a fresh subset", "too large"],
)
def test_no_cache_where_it_would_not_pay_or_would_do_harm(stages, continues):
    load = replace(FULL, free_memory_mib=8000.0)
    assert advice(*stages, continues=continues, load=load).evidence["remedy"] == "precompute"


def test_advice_to_store_a_pipeline_says_what_that_takes_on_disk():
    stages = source(1000), decode(1000, element_mib=10.24), BATCH
    finding = advice(*stages, load=replace(FULL, free_memory_mib=8000.0))
    assert "it takes about 10.0 GiB, so check the free disk" in finding.fix


def test_cheap_work_on_each_item_is_told_to_batch_first():
    parse = decode(None, ops=("ParseExampleV2",))
    fix = advice(parse, Stage("Batch", size=512)).fix
    assert "Move `.batch(512)` before `map(load" in fix
    assert "tf.io.parse_example" in fix
    assert "Move `.batch" not in advice(DECODE, Stage("Batch", size=512)).fix


def test_work_that_a_skip_throws_away_comes_before_the_stage_that_does_it():
    report = starved(source(2000), decode(2000), Stage("Skip", size=1500, count=500), BATCH)
    assert ids(report)[:2] == ["input_bound", "discarded_work"]
    assert "75%" in report.findings[1].summary
    assert "`.skip(1500)`" in report.findings[1].fix


def test_prefetch_is_advised_only_where_there_is_none():
    serial = replace(PIPELINE, overlapped=False)
    assert ids(fit(8, loader=serial))[1] == "no_prefetch"
    assert "no_prefetch" not in ids(fit(8, loader=PIPELINE))
    assert "no_prefetch" not in ids(fit(8, loader=serial, backend="jax"))


def test_a_filling_cache_is_no_fault():
    slow, detail = SlowStage(DECODE, 1.0), {"first_epoch_wait_s": 4.9}
    report = fit(5, loader=PIPELINE, slow=slow, detail=detail)
    assert [finding.severity for finding in report.findings] == ["info"]


@pytest.mark.parametrize(("wait", "remedy"), [(5, "reorder"), (40, "cache")])
def test_shuffle_refill(wait, remedy):
    loader = replace(PIPELINE, stages=(DECODE, SHUFFLE, BATCH))
    finding = fit(wait, loader=loader, detail={"epoch_start_wait_s": 0.9 * wait}).findings[1]
    assert (finding.id, finding.evidence["remedy"]) == ("shuffle_refill", remedy)


def test_one_wait_gets_one_cause_and_one_fix():
    """Caching after the stage and moving the shuffle before it would together freeze the order."""
    detail = {"epoch_start_wait_s": 10.0}
    report = starved(source(1000), decode(1000), SHUFFLE, BATCH, detail=detail)
    assert len({"slow_stage", "shuffle_refill", "cpu_saturated"} & set(ids(report))) == 1
    assert ids(report)[1] in report.findings[0].fix


def test_like_stages_are_told_apart_by_their_place():
    first, second = (replace(DECODE, position=position) for position in (1, 2))
    loader = replace(PIPELINE, stages=(source(1000), first, second, BATCH))
    report = fit(30, loader=loader, slow=SlowStage(second, 1.0))
    assert [change.position for change in propose("parallel_map", report)[0].changes] == [2]


def test_a_cache_goes_before_the_augmentation_and_is_worded_for_a_helpers_tuple():
    inside = decode(1000, helper="image_dataset_from_directory")
    augment = Stage("Map", function="lambda", ops=("RandomUniform",), place="train.py:15")
    stages = (
        source(1000),
        SHUFFLE,
        inside,
        replace(BATCH, count=100),
        Stage("Prefetch", count=100),
    )
    loader = replace(PIPELINE, stages=(*stages, augment))
    report = fit(30, loader=loader, load=FULL, slow=SlowStage(augment, 0.6), epochs=10)
    fix = found(report, "slow_stage").fix
    assert fix.startswith(
        "Insert `.unbatch().cache().shuffle(1000).batch(10)` just before `map(lambda)`"
    )


def test_a_fix_uses_the_users_own_name():
    report = changed(
        fit(8, loader=replace(PIPELINE, overlapped=False)), source=Source("a.py:9", "net", "photos")
    )
    fix = found(report, "no_prefetch").fix
    assert fix == "Before `fit` (a.py:9), write `photos = photos.prefetch(tf.data.AUTOTUNE)`."


def test_a_short_first_fill_does_not_hide_a_stage_that_takes_the_cores():
    loader = replace(PIPELINE, stages=(source(1000), decode(1000), SHUFFLE, BATCH, FOREVER))
    detail = {"epochs": 1, "first_step_wait_s": 0.3}
    slow = SlowStage(loader.stages[1], 1.0)
    report = fit(0.4, loader=replace(loader, overlapped=True), load=FULL, slow=slow, detail=detail)
    assert "`map(load, name='decode')`" in report.findings[1].summary
