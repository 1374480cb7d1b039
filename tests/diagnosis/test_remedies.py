"""The advice for a slow tf.data stage, on constructed records of 10 epochs of 100 steps."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.record.inputs import ENDLESS, SlowStage, Stage
from tests.diagnosis.test_findings import DECODE, IDLE, PIPELINE, fit

GIL_BOUND = replace(IDLE, loader_gil_share=0.9)  # so that parallel calls are no option
FOREVER, BATCH = Stage("Repeat", count=ENDLESS), Stage("Batch", size=10)


def source(count):
    return Stage("TensorSlice", count=count)


def decode(count):
    return replace(DECODE, count=count)


def advice(stages, continues=False, load=GIL_BOUND, share=1.0, **more):
    stage = next(stage for stage in stages if stage.name == "decode")
    loader = replace(PIPELINE, stages=stages, continues=continues)
    report = fit(30, loader=loader, load=load, slow=SlowStage(stage, share, **more))
    return next(finding for finding in report.findings if finding.id == "slow_stage")


@pytest.mark.parametrize(
    ("stages", "continues", "where", "first_pass"),
    [
        ((source(1000), decode(1000), BATCH), False, "`.cache()` after it", 100),
        ((source(500), decode(500), FOREVER, BATCH), True, "`.cache()` after it", 50),
        ((source(4000), FOREVER, decode(ENDLESS), BATCH), True, "Move `repeat` after it", 400),
        ((source(None), FOREVER, decode(ENDLESS), BATCH), True, "Move `repeat` after it", 100),
        ((source(500), decode(500)), True, "`.cache()` after it", 500),
        ((source(900), decode(900), Stage("Take", count=100)), False, "after the `take`", 100),
        ((source(9), FOREVER, Stage("Take", count=100), decode(100)), False, "` after it", 100),
    ],
)
def test_a_cache_pays_from_the_second_pass(stages, continues, where, first_pass):
    finding = advice(stages, continues)
    assert finding.evidence["remedy"] == "cache"
    assert where in finding.fix
    assert finding.speedup == approx(40 / (10 + 0.03 * first_pass))


@pytest.mark.parametrize(
    "stages",
    [
        (source(5000), decode(5000)),
        (Stage("Generator"), decode(None)),
        (source(50_000), FOREVER, decode(ENDLESS), BATCH),
    ],
)
def test_no_cache_where_the_data_never_comes_round_again(stages):
    assert advice(stages, continues=True).evidence["remedy"] == "precompute"


def test_a_cache_removes_the_stages_before_it_but_not_those_after():
    before, after = (advice((DECODE,), share=0.6, later_share=later) for later in (0.0, 0.4))
    assert before.speedup == approx(40 / 13)
    assert after.speedup == approx(40 / (4 + 0.9 * 16))
    assert "limits" not in before.summary
    assert "16 ms per batch, which limits the gain" in after.summary


@pytest.mark.parametrize(("at_once", "rest_ms"), [(1.0, 16), (1 / 0.6, 80 / 3)])
def test_parallel_calls_cannot_outrun_a_second_slow_stage(at_once, rest_ms):
    finding = advice((DECODE, BATCH), load=IDLE, share=0.6, stages_at_once=at_once)
    assert finding.evidence["remedy"] == "parallel"
    assert finding.speedup == approx(40 / rest_ms, rel=0.02)


@pytest.mark.parametrize(("share", "threads"), [(0.95, None), (0.7, 3)])
def test_a_second_slow_stage_keeps_a_thread(share, threads):
    evidence = advice((DECODE, BATCH), load=replace(IDLE, cores=2), share=share).evidence
    assert (evidence["num_parallel_calls"], evidence["private_threadpool_size"]) == (2, threads)


def test_a_parallel_maps_calls_also_wait_for_the_stage_that_feeds_it():
    two_cores = replace(IDLE, cores=2)
    short = advice((DECODE, BATCH), load=two_cores, share=0.85, feeding_share=0.15)
    assert short.evidence["num_parallel_calls"] == 2
    assert short.speedup == approx(2, rel=0.02)
    long = advice((DECODE, BATCH), load=two_cores, share=0.7, feeding_share=0.3)
    assert (long.evidence["num_parallel_calls"], long.evidence["private_threadpool_size"]) == (3, 3)
    assert long.speedup == approx(3, rel=0.03)


def test_the_stages_before_and_after_a_parallel_map_work_at_once():
    finding = advice((DECODE, BATCH), load=IDLE, share=0.4, feeding_share=0.3, later_share=0.3)
    assert finding.speedup == approx(40 / 12, rel=0.02)


def test_a_parallel_stage_that_is_hardly_waited_for_still_limits_the_gain():
    augment = Stage("Map", parallel_calls=2)  # 60 ms of work per batch, beside 20 ms of decoding
    shares = {"share": 0.5, "later_share": 0.5, "busy_threads": 2.0}
    for load in (IDLE, GIL_BOUND):  # parallel calls, and a cache
        finding = advice((DECODE, augment, BATCH), load=load, **shares)
        assert "30 ms per batch, which limits the gain" in finding.summary
        assert finding.speedup == approx(40 / 30, rel=0.05)


def test_a_parallel_stage_upstream_keeps_its_threads():
    stages = (Stage("Map", parallel_calls=2), DECODE, BATCH)
    evidence = advice(stages, load=replace(IDLE, cores=2), busy_threads=1.6).evidence
    assert (evidence["num_parallel_calls"], evidence["private_threadpool_size"]) == (2, 4)
