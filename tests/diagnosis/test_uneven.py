"""Advice for input whose batches differ in cost, behind a step of 10 ms."""

from dataclasses import replace
from statistics import fmean

from pytest import approx

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.inputs import SlowStage, Stage
from keras_gpuwatch.record.report import Capture
from tests.diagnosis.test_findings import DECODE, IDLE, PIPELINE, PYTHON, fit, with_batches

SERIAL = replace(PYTHON, overlapped=False)
EVEN, UNEVEN = (40.0,) * 25, (400.0, *[25.0] * 24)


def advice(fetches, loader=SERIAL, load=IDLE, mib=1.0):
    report = fit(fmean(fetches), loader=loader, load=load, detail={"latest_fetches_ms": fetches})
    return with_batches(report, mib).findings[1]


def test_even_batches_change_nothing():
    assert advice(EVEN) == with_batches(fit(40, loader=SERIAL), 1.0).findings[1]


def test_the_queue_outlasts_a_slow_batch():
    even, uneven = advice(EVEN), advice(UNEVEN)
    assert even.evidence["max_queue_size"] == 10
    assert uneven.evidence["max_queue_size"] == 40
    assert "max_queue_size=40" in uneven.fix
    assert "The slowest take 400 ms" in uneven.summary
    assert "slowest" not in even.summary
    # Each epoch of 100 steps still waits for its first batch, which is a slow one here.
    assert 50 / uneven.speedup - 50 / even.speedup == approx((400 - 40) / 100, abs=0.3)


def test_where_memory_bounds_the_queue_the_gain_is_less():
    roomy, cramped = advice(UNEVEN), advice(UNEVEN, mib=100.0)
    assert cramped.evidence["max_queue_size"] == 10
    # Each slow batch then stalls the model for 400 ms less the 11 steps that are ordered after it.
    assert 50 / cramped.speedup - 50 / roomy.speedup == approx(3 * (400 - 110) / 100, abs=1)


def test_large_batches_get_a_longer_queue_only_to_outlast_slow_ones():
    even = advice((100.0,) * 25, mib=10.0).evidence
    uneven = advice((700.0, *[75.0] * 24), mib=10.0).evidence
    assert even["max_queue_size"] == even["workers"] == 13
    assert uneven["max_queue_size"] >= 4 * uneven["workers"]


def test_a_dataloader_gets_its_room_from_more_workers():
    loader = replace(SERIAL, kind="DataLoader")
    assert [advice(ms, loader).evidence["workers"] for ms in (EVEN, UNEVEN)] == [5, 16]


def test_a_loader_that_burns_cpu_gets_no_more_workers_than_cores():
    load = replace(IDLE, cores=4, process_cores=1.0, busy_cores=1.0, loader_cores=0.8)
    assert advice(UNEVEN, replace(SERIAL, kind="DataLoader"), load).evidence["workers"] == 4


def test_even_batches_that_arrive_in_bursts_need_no_longer_queue():
    bursts = advice((80.0, 0.0, 0.0, 0.0), replace(PYTHON, workers=4))
    assert bursts.evidence["max_queue_size"] == 2 * bursts.evidence["workers"]


def calls(fetches, stages, share=1.0, **loader):
    loader, slow = replace(PIPELINE, stages=stages, **loader), SlowStage(DECODE, share)
    load = replace(IDLE, cores=2)
    report = fit(40, loader=loader, load=load, slow=slow, detail={"latest_fetches_ms": fetches})
    return next(finding for finding in report.findings if finding.id == "slow_stage")


def test_a_map_of_whole_batches_gets_calls_enough_to_pass_a_slow_one():
    even, uneven = (calls(fetches, (DECODE,)) for fetches in (EVEN, UNEVEN))
    assert [finding.evidence["num_parallel_calls"] for finding in (even, uneven)] == [2, 16]
    assert uneven.speedup == approx(even.speedup, rel=0.05)


def test_a_map_needs_spare_calls_to_work_through_the_models_steps_unless_a_prefetch_has_room():
    def advised(*later):
        finding = calls((1000.0, 1000.0, *[0.0] * 48), (DECODE, *later), continues=True)
        return finding.evidence["num_parallel_calls"], finding.speedup

    bare, prefetched = advised(), advised(Stage("Prefetch", size=64))
    assert (bare[0], prefetched[0]) == (16, 2)
    assert bare[1] < prefetched[1]
    assert advised(Stage("Prefetch", size=-1)) == bare


def test_a_map_gets_no_spare_calls_that_would_take_another_stages_thread():
    even, uneven = (calls(fetches, (DECODE,), share=0.75) for fetches in (EVEN, UNEVEN))
    assert uneven.evidence["num_parallel_calls"] == 2
    assert uneven.speedup < 0.85 * even.speedup


def test_uneven_batches_say_nothing_of_a_map_before_the_batching():
    assert calls(UNEVEN, PIPELINE.stages) == calls(EVEN, PIPELINE.stages)


def slow_ones_captured(reason, **arguments):
    """The steady steps wait 30 ms, and with the captured ones the mean is 40 ms."""
    detail = {"fetch_with_profiled_ms": 40.0}
    report = fit(30, time={"input_wait": 40.0}, detail=detail, **arguments)
    return diagnose(replace(report, captures=(Capture(9, 14, "here", reason=reason),))).findings[1]


def test_slow_batches_under_an_automatic_capture_stay_slow_after_the_fix():
    pipeline = {"loader": PIPELINE, "slow": SlowStage(DECODE, 1.0), "load": replace(IDLE, cores=2)}
    captured, steady = slow_ones_captured("input_bound", **pipeline), fit(40, **pipeline)
    assert captured.speedup == approx(steady.findings[1].speedup)


def test_a_requested_capture_says_nothing_of_the_loaders_pace():
    findings = [slow_ones_captured(reason) for reason in ("input_bound", "requested")]
    assert [finding.evidence["batch_ms"] for finding in findings] == approx([50, 40])
