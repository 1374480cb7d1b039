"""The rules about time, on constructed records. benchmarks/diagnosis.py tries them on real fits."""

from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch import Report
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.diagnosis.workers import merge_workers
from keras_gpuwatch.record.devices import Devices, Gpu, LayerNote, ModelTraits, Placement, Stat
from keras_gpuwatch.record.inputs import Inputs, Load, Loader, SlowStage, Stage
from keras_gpuwatch.record.report import Environment, Settings
from keras_gpuwatch.record.timing import (
    CallbackTime,
    FitSeconds,
    Recompiles,
    StepMs,
    TimeDetail,
    Validation,
    Window,
)

IDLE = Load(cores=8, process_cores=0.3, busy_cores=0.3, loader_gil_share=0.0)
PYTHON = Loader("PyDataset", "Photos", workers=0, overlapped=True)
DECODE = Stage("Map", name="decode", function="load")
PIPELINE = Loader("tf.data", overlapped=True, stages=(DECODE, Stage("Batch", size=10)))


def fit(
    wait=0.0, compute=10.0, loader=PYTHON, load=IDLE, slow=None, time=(), detail=(), **settings
):
    """A fit of 1,000 steps in 10 epochs, so that a ms per step is a second of the fit."""
    parts = {"input_wait": wait, "compute": compute, **dict(time)}
    detail = {"epochs": 10, "fetch_ms": wait, "first_epoch_wait_s": wait / 10, **dict(detail)}
    return diagnose(
        Report(
            "id",
            "now",
            complete=True,
            steps=1000,
            step_ms=StepMs(wait + compute, wait, compute, 0.0),
            input_wait_share=wait / (wait + compute),
            time_s=FitSeconds(total=sum(parts.values()), **parts),
            time_detail=TimeDetail(steady_steps=999, **detail),
            inputs=Inputs(loader, load, slow),
            environment=Environment(settings=Settings(**{"backend": "tensorflow", **settings})),
        )
    )


def ids(report):
    return [finding.id for finding in report.findings]


def with_batches(report, mib):
    return diagnose(replace(report, inputs=replace(report.inputs, batch_mib=mib)))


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
def test_input_bound_gives_the_ceiling(wait, verdict, severity):
    report = fit(wait, time={"compile": 99.0})
    finding = report.findings[0]
    assert (report.verdict, finding.id, finding.severity) == (verdict, "input_bound", severity)
    assert finding.speedup == approx(1 + wait / 10)


def test_serial_loader_says_how_many_workers():
    finding = fit(30).findings[1]
    assert finding.id == "serial_loader"
    assert "workers=5)" in finding.fix
    assert finding.speedup == approx(40 / 11.4)  # per epoch, a first batch and 0.1 s to stop
    assert "`workers=5` to `fit`" in fit(30, keras2=True).findings[1].fix


def test_batches_made_during_a_stalled_first_step_count_as_the_workers_time():
    def batch_ms(**arguments):
        report = fit(30, loader=replace(PYTHON, workers=2), **arguments)
        return report.findings[1].evidence["batch_ms"]

    stalled = batch_ms(time={"input_wait": 30.3}, detail={"first_step_stall_s": 0.3})
    assert stalled == approx(batch_ms(time={"compile": 0.3})) == approx(batch_ms() + 0.6)


def test_workers_do_not_save_what_the_loader_spends_before_its_first_batch():
    report = fit(30, time={"input_wait": 40.0}, detail={"first_step_wait_s": 10.04})
    assert report.findings[1].speedup == approx(50 / 21.4)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"loader": PIPELINE, "slow": SlowStage(DECODE, 1.0)},
        {"loader": replace(PIPELINE, overlapped=False), "compute": 30},
    ],
    ids=["serial_loader", "slow_stage", "no_prefetch"],
)
def test_a_second_of_set_up_in_each_epoch_stays_after_the_fix(arguments):
    def after_s(report):
        return report.time_s.total / report.findings[1].speedup

    starts = {"first_step_wait_s": 1.04, "epoch_start_wait_s": 9 * 1.04}
    with_starts = fit(39, time={"input_wait": 40.0}, detail=starts, **arguments)
    assert after_s(with_starts) == approx(after_s(fit(30, **arguments)) + 10, rel=0.02)


def test_parallel_calls_shorten_a_slow_start_that_fills_a_later_shuffle():
    def after_s(*stages):
        loader, slow = replace(PIPELINE, stages=stages), SlowStage(DECODE, 1.0)
        start = {"time": {"input_wait": 40.0}, "detail": {"first_step_wait_s": 10.04}}
        return 50 / fit(30, loader=loader, slow=slow, **start).findings[1].speedup

    shuffle, batch = Stage("Shuffle", size=10), PIPELINE.stages[1]
    assert after_s(shuffle, DECODE, batch) == approx(10 + 10, rel=0.02)
    assert after_s(DECODE, shuffle, batch) == approx(10 + 10 / 5, rel=0.02)  # five calls


def test_many_workers_get_a_longer_queue():
    assert "workers=8, max_queue_size=16)" in fit(50).findings[1].fix


@pytest.mark.parametrize(("mib", "queue"), [(1.0, 26), (4.0, 26), (50.0, 13), (256.0, 13)])
def test_large_batches_get_a_shorter_queue_and_a_word_on_memory(mib, queue):
    fix = with_batches(fit(90), mib).findings[1].fix
    assert f"workers=13, max_queue_size={queue})" in fix
    assert ("3.2 GiB of RAM" in fix) == ("RAM" in fix) == (mib == 256)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_memory_of_a_queue_counts_twice_where_keras_keeps_a_surplus(backend):
    fix = with_batches(fit(90, backend=backend), 256.0).findings[1].fix
    assert "max_queue_size=13)" in fix
    assert "6.5 GiB of RAM" in fix


@pytest.mark.parametrize(
    ("backend", "on_gpu", "batches"),
    [("tensorflow", False, 9), ("tensorflow", True, 4), ("jax", False, 9), ("jax", True, 0)],
)
def test_filling_the_queue_is_charged_once_for_what_the_model_waits(backend, on_gpu, batches):
    devices = Devices(placement=Placement(on_gpu))
    report = replace(fit(30, backend=backend), devices=devices)
    small, large = (with_batches(report, mib).findings[1] for mib in (1.0, 101.0))
    assert (large.evidence["workers"], large.evidence["max_queue_size"]) == (5, 10)
    assert small.time_lost_s - large.time_lost_s == approx(batches * 100 * 0.002 / 5)


@pytest.mark.parametrize(
    ("compile_s", "epochs", "batches"), [(0.0, 10, 9), (0.016, 10, 7), (5.0, 10, 4), (0.0, 100, 6)]
)
def test_a_queue_costs_only_as_far_as_it_fills_beside_the_steps(compile_s, epochs, batches):
    """Five workers make a batch in 8 ms, so they gain one on the model in every five steps."""
    detail = {"epochs": epochs, "first_epoch_wait_s": 30 / epochs}
    report = fit(30, time={"compile": compile_s}, detail=detail)
    report = replace(report, devices=Devices(placement=Placement(False)))
    small, large = (with_batches(report, mib).findings[1] for mib in (1.0, 101.0))
    assert small.time_lost_s - large.time_lost_s == approx(batches * 100 * 0.002 / 5)


def test_on_jax_stopping_the_workers_is_hidden_only_by_the_lead_they_have_built():
    def after_s(epochs):
        detail = {"epochs": epochs, "fetch_ms": 40, "first_epoch_wait_s": 0.0}
        report = fit(30, loader=replace(PYTHON, overlapped=False), detail=detail, backend="jax")
        return 40 / report.findings[1].speedup

    # Five workers gain 2 ms a step on the device, 2 s in all. A last batch costs 30 ms.
    assert after_s(10) == approx(10)
    assert after_s(50) == approx(10 + 50 * (0.03 + 0.1) - 2)


@pytest.mark.parametrize(
    ("loop", "epochs", "wait_s"), [("fit", 10, 0.02), ("fit", 100, 0), ("custom", 10, 0.03)]
)
def test_on_torch_an_epoch_longer_than_the_queue_waits_for_its_last_batch(loop, epochs, wait_s):
    loader = replace(PYTHON, overlapped=False)
    detail = {"epochs": epochs, "first_epoch_wait_s": 0.0}
    finding = fit(30, loader=loader, detail=detail, backend="torch", loop=loop).findings[1]
    assert 40 / finding.speedup == approx(10 + epochs * (wait_s + 0.1))


def test_workers_that_keep_up_are_not_told_to_multiply():
    loader = Loader("DataLoader", "Rows", workers=2, processes=True, overlapped=True)
    report = fit(5, loader=loader, detail={"fetch_ms": 9, "handover_ms": 8.8})
    assert ids(report) == ["input_bound"]
    assert "pin_memory=True" in report.findings[0].fix
    assert "serial_loader" in ids(fit(5, loader=loader, detail={"fetch_ms": 7, "handover_ms": 2}))


def test_a_pydatasets_workers_that_keep_up_are_blamed_only_for_holding_the_gil():
    def report(**load):
        detail = {"fetch_ms": 12, "handover_ms": 11.9}
        return fit(10, loader=replace(PYTHON, workers=4), load=replace(IDLE, **load), detail=detail)

    reading = report(file_read_mib_per_s=50.0)
    assert ids(reading) == ["input_bound"]
    assert "larger batch size" in reading.findings[0].fix
    assert "uint8" in with_batches(reading, mib=18.0).findings[0].fix
    cause = report(loader_gil_share=0.6).findings[1]
    assert (cause.id, cause.evidence["batch_ms"]) == ("gil_bound_loader", approx(12))


def test_workers_leave_the_time_that_passing_a_batch_takes():
    finding = with_batches(fit(90, detail={"passing_ms": 20}), mib=18.0).findings[1]
    assert finding.evidence["batch_ms"] == approx(80)
    filling_s = 3 * 18 * 0.002 / 4  # three more batches in memory, on the four workers' cores
    assert finding.speedup == approx(100 / (30 + 0.8 + 1 + filling_s))  # a first batch, and a stop
    assert "uint8" in finding.fix
    assert ids(fit(10, detail={"passing_ms": 15})) == ["input_bound"]  # they would slow it down


def test_processes_pay_for_pickling_large_batches():
    report = fit(90, load=Load(16, 1.1, 1.1, loader_gil_share=0.9))
    # 12 s of steps and epoch ends, and 2.6 s for starting 13 processes in each of 10 epochs.
    assert report.findings[1].speedup == approx(100 / 14.6)
    # 42 s of pickling, and 3.2 s for starting 16 processes in each of 10 epochs.
    assert with_batches(report, mib=10.0).findings[1].speedup == approx(100 / 45.2, rel=0.05)
    assert ids(with_batches(report, mib=30.0)) == ["input_bound"]


def test_threads_that_hold_the_gil_are_named_on_torch_even_where_no_wait_shows():
    def report(backend):
        load = Load(4, 1.2, 1.2, loader_gil_share=0.8)
        return fit(0.1, 100, replace(PYTHON, workers=4), load, backend=backend)

    (finding,) = report("torch").findings
    assert (finding.id, finding.severity, finding.speedup) == ("gil_bound_loader", "warning", None)
    assert not report("jax").findings


def test_gil_bound_loader_needs_processes_and_is_limited_by_the_cores():
    finding = fit(90, load=Load(4, 1.1, 1.1, loader_gil_share=0.9)).findings[1]
    assert finding.id == "gil_bound_loader"
    assert "workers=4, use_multiprocessing=True" in finding.fix
    assert 3 < finding.speedup < 4


def test_threads_that_queue_for_the_gil_are_not_taken_to_sleep():
    load = Load(2, 1.2, 1.2, loader_gil_share=0.9, loader_cores=0.9, file_read_mib_per_s=9.0)
    report = fit(40, loader=replace(PYTHON, workers=4), load=load)
    assert ids(report) == ["input_bound", "gil_bound_loader"]
    assert report.findings[1].speedup < 2 / 1.2  # the model keeps its share of the cores


def test_threads_that_also_wait_for_files_get_enough_processes_to_hide_that():
    def advice(blocked):
        load = Load(2, 1.0, 1.0, loader_gil_share=0.9, loader_blocked=blocked)
        report = fit(28, 2, replace(PYTHON, workers=4), load, steps_per_execution=32)
        report = diagnose(replace(report, devices=Devices(placement=Placement(on_gpu=False))))
        return report.findings[1].evidence["workers"], report.findings[1].evidence["batch_ms"]

    assert advice(1.8) == (6, approx(81))
    assert advice(0.0) == advice(None) == (4, approx(27))  # never fewer than it has


def test_python_in_a_batch_limits_threads_but_not_processes():
    load = replace(IDLE, loader_gil_share=0.1, gil_taken_share=0.2)
    threads = fit(90, load=load).findings[1]
    assert (threads.id, threads.speedup) == ("serial_loader", approx(100 / (20 + 5 + 1 + 1)))
    assert "`use_multiprocessing=True` may gain more" in threads.fix
    assert "use_multiprocessing" not in fit(90).findings[1].fix
    assert fit(90, loader=replace(PYTHON, kind="DataLoader"), load=load).findings[1].speedup > 8


def test_python_in_a_stage_limits_parallel_calls():
    def gain(ops):
        stage = replace(DECODE, ops=ops)
        loader = replace(PIPELINE, stages=(stage, *PIPELINE.stages[1:]))
        report = fit(90, 10, loader, replace(IDLE, gil_taken_share=0.2), SlowStage(stage, 1.0))
        return report.findings[1].speedup

    assert gain(("PyFunc",)) < 5 < gain(())


@pytest.mark.parametrize(("compile_s", "work_ms"), [(0.2, 80.4), (30.0, 80.8)])
def test_batches_that_workers_made_during_compilation_took_time_too(compile_s, work_ms):
    report = fit(30, loader=replace(PYTHON, workers=2), time={"compile": compile_s})
    assert report.findings[1].evidence["batch_ms"] == approx(work_ms)  # at most a queue's worth


def test_torch_on_a_cpu_is_told_to_leave_the_workers_their_cores():
    def fix(backend, on_gpu):
        report = fit(90, load=Load(4, 1.1, 1.1, loader_gil_share=0.9), backend=backend)
        report = diagnose(replace(report, devices=Devices(placement=Placement(on_gpu))))
        return report.findings[1].fix

    assert "torch.set_num_threads(2)" in fix("torch", False)
    assert "set_num_threads" not in fix("torch", True) + fix("jax", False)


def test_full_cores_are_not_told_to_add_workers():
    assert ids(fit(30, load=Load(2, 1.0, 1.95))) == ["input_bound", "cpu_saturated"]


def test_a_loader_that_crowds_out_a_model_on_the_cpu_is_named_without_any_wait():
    def on_cpu(load):
        report = fit(0.2, load=load)
        return diagnose(replace(report, devices=Devices(placement=Placement(on_gpu=False))))

    assert ids(on_cpu(Load(2, 2.0, 2.0, loader_cores=2.5))) == ["cpu_saturated"]
    assert ids(on_cpu(Load(2, 2.0, 2.0, loader_cores=0.2))) == []
    assert ids(fit(0.2, load=Load(2, 2.0, 2.0, loader_cores=2.5))) == []


def test_busy_cores_limit_the_gain_only_if_the_loader_needs_them():
    busy = Load(2, 1.2, 1.2)
    assert fit(30, load=busy).findings[1].speedup < 1.6
    assert fit(30, load=replace(busy, loader_cores=0.0)).findings[1].speedup > 3


def test_workers_that_mostly_sleep_may_outnumber_the_cores():
    def advised(loader_cores):
        load = Load(2, 1.2, 1.2, loader_cores=loader_cores)
        report = fit(20, 20, replace(PYTHON, workers=2), load)
        return [finding.evidence["workers"] for finding in report.findings[1:]]

    assert (advised(0.2), advised(1.0)) == ([5], [])


def test_the_ceiling_counts_batches_in_flight_at_an_epochs_end_but_not_other_work_there():
    def ceiling_s(restart_s):
        slow = fit(30, time={"input_wait": 30 + restart_s}, detail={"input_restart_s": restart_s})
        return next(f.time_lost_s for f in slow.findings if f.id == "input_bound")

    assert [ceiling_s(0.1), ceiling_s(2.3), ceiling_s(20)] == approx([30, 32, 34.8])


def test_a_slow_pool_that_is_slow_to_stop_needs_workers_and_no_change_to_its_hooks():
    def found(hooks_s):
        # At 50 ms per batch, the steps wait for 88 of an epoch's 100 and the stop for 12.
        restart_s = 10 * (0.1 + 12 * 0.05) + hooks_s
        detail = {"input_restart_s": restart_s, "loader_hooks_s": hooks_s}
        pool, time = replace(PYTHON, workers=2), {"input_wait": 34 + restart_s}
        report = fit(34, loader=pool, time=time, detail=detail, backend="torch")
        return {finding.id: finding for finding in report.findings}

    draining = found(0)
    assert list(draining) == ["input_bound", "serial_loader"]
    assert draining["serial_loader"].evidence["batch_ms"] == approx(100)
    assert draining["serial_loader"].speedup == approx(51 / 11.9)
    assert found(20)["shuffle_refill"].time_lost_s == approx(20)


def test_workers_that_compute_share_the_cores_with_the_compiler():
    def saved_s(compile_s):
        report = fit(90, load=Load(2, 1.0, 1.0, loader_gil_share=0.9), time={"compile": compile_s})
        return report.findings[1].time_lost_s

    # One core makes 5 batches in half a second, and each later one takes 100 / 1.84 ms.
    assert saved_s(0.5) - saved_s(0.0) == approx(5 * 0.1 / 1.84)


def test_on_jax_stopping_the_pool_is_free_only_while_the_device_has_steps_queued():
    def gained_over_torch_s(load):
        jax, torch = (fit(90, load=load, backend=name).findings[1] for name in ("jax", "torch"))
        return jax.time_lost_s - torch.time_lost_s

    assert gained_over_torch_s(IDLE) > gained_over_torch_s(Load(2, 1.0, 1.0)) + 0.9


def test_another_process_takes_its_cores_and_no_more():
    def gain(busy_cores):
        return fit(90, load=Load(8, 1.0, busy_cores, loader_gil_share=0.9)).findings[1].speedup

    assert 3.5 < gain(4.0) < 4.4 < gain(1.0)


def test_the_wait_for_an_epochs_first_batch_is_not_put_down_to_starting_workers():
    def fixes(start_s, persistent):
        loader = Loader("DataLoader", "Rows", 8, True, True, persistent=persistent)
        detail = {"epoch_start_wait_s": 9 * start_s}
        report = fit(10 * start_s, loader=loader, detail=detail, backend="torch")
        return [finding.fix for finding in report.findings if finding.id == "shuffle_refill"]

    assert fixes(0.25, False) == fixes(0.25, True) == []
    assert "persistent_workers=True" in fixes(3, False)[0]
    assert "persistent_workers" not in fixes(3, True)[0]


def test_slow_storage_needs_reading_and_an_idle_cpu():
    reading = replace(IDLE, disk_read_mib_per_s=40.0)
    assert ids(fit(30, load=reading))[1] == "slow_storage"
    assert "slow_storage" not in ids(fit(30, load=replace(reading, busy_cores=1.2)))


@pytest.mark.parametrize(
    ("load", "fix"),
    [(IDLE, "num_parallel_calls=5"), (replace(IDLE, loader_gil_share=0.9), ".cache()")],
)
def test_slow_stage_chooses_a_fix_that_can_work(load, fix):
    finding = fit(
        30, loader=PIPELINE, load=load, slow=SlowStage(DECODE, 1.0, "DecodeJpeg")
    ).findings[1]
    assert "`map(load, name='decode')`" in finding.summary
    assert "DecodeJpeg" in finding.summary
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("has", "seen", "calls"),
    [(2, 1.3, 10), (-1, 1.3, 10), (8, 1.9, 10), (8, 2.2, 10), (3, 2.7, 15)],
)
def test_a_parallel_stage_is_not_told_to_do_what_it_does(has, seen, calls):
    slow = SlowStage(replace(DECODE, parallel_calls=has), 1.0, concurrency=seen)
    finding = fit(30, loader=PIPELINE, load=replace(IDLE, cores=2), slow=slow).findings[1]
    assert f"num_parallel_calls={calls}`" in finding.fix
    assert f"private_threadpool_size = {calls}`" in finding.fix


def test_parallel_calls_do_not_speed_up_a_first_batch_that_is_one_call():
    def after_s(stages):
        report = fit(30, loader=replace(PIPELINE, stages=stages), slow=SlowStage(DECODE, 1.0))
        return 40 / report.findings[1].speedup

    assert after_s(PIPELINE.stages) == approx(10 + 10 * 0.04 / 5)
    assert after_s(PIPELINE.stages[::-1]) == approx(10 + 10 * 0.04)


def test_an_interleave_needs_a_cycle_as_long_as_its_calls():
    slow = SlowStage(Stage("Interleave"), 1.0)
    assert "cycle_length" in fit(30, loader=PIPELINE, slow=slow).findings[1].fix


def test_prefetch_is_advised_only_where_there_is_none():
    assert ids(fit(8, loader=replace(PIPELINE, overlapped=False)))[1] == "no_prefetch"
    assert "no_prefetch" not in ids(fit(8, loader=PIPELINE))
    assert "no_prefetch" not in ids(
        fit(8, loader=replace(PIPELINE, overlapped=False), backend="jax")
    )


def test_a_filling_cache_is_no_fault():
    report = fit(
        5, loader=PIPELINE, slow=SlowStage(DECODE, 1.0), detail={"first_epoch_wait_s": 4.9}
    )
    assert [finding.severity for finding in report.findings] == ["info"]


@pytest.mark.parametrize(("wait", "remedy"), [(5, "reorder"), (40, "cache")])
def test_shuffle_refill(wait, remedy):
    loader = replace(
        PIPELINE, stages=(DECODE, Stage("Shuffle", size=1000), Stage("Batch", size=10))
    )
    finding = fit(wait, loader=loader, detail={"epoch_start_wait_s": 0.9 * wait}).findings[1]
    assert (finding.id, finding.evidence["remedy"]) == ("shuffle_refill", remedy)


def test_recompiling_needs_to_keep_happening():
    def recompiled(count):
        return fit(
            time={"recompile": 30.0}, detail={"recompiles": Recompiles(count, ("axis 1",), 0.0)}
        )

    assert ids(recompiled(1)) == []
    assert (recompiled(9).verdict, recompiled(9).findings[0].speedup) == (
        "overhead_bound",
        approx(4),
    )


def test_dispatch_findings():
    assert (fit(compute=1).verdict, ids(fit(compute=1))) == ("overhead_bound", ["small_steps"])
    assert ids(fit(compute=1, steps_per_execution=32)) == []
    assert ids(fit(eager=True, weight_tensors=6)) == ["eager_step"]
    assert ids(fit(compute=900, eager=True, weight_tensors=6)) == []  # compiling would gain nothing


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


def test_a_deep_torch_model_that_mostly_computes_is_not_small_steps():
    assert ids(fit(compute=16, backend="torch", weight_tensors=26)) == []
    assert ids(fit(compute=5, backend="torch", weight_tensors=26)) == ["small_steps"]


def on_a_gpu(report, busy_pct, **devices):
    readings = {"utilization_pct": Stat(busy_pct, busy_pct, busy_pct, 10)}
    gpus = (Gpu(0, "Card", "GPU-0", True, readings=readings),)
    return diagnose(replace(report, devices=Devices(None, Placement(True, 100.0), gpus, **devices)))


def test_on_a_gpu_dispatch_is_measured_and_not_estimated():
    many_weights = fit(compute=60, backend="torch", weight_tensors=300)
    assert ids(many_weights) == ["small_steps"]
    assert ids(on_a_gpu(many_weights, 95)) == ids(on_a_gpu(many_weights, 46)) == []
    (finding,) = on_a_gpu(fit(compute=8, backend="torch", weight_tensors=4), 2).findings
    assert (finding.id, finding.evidence["gpu_busy_ms"]) == ("small_steps", approx(0.16))


def test_an_idle_gpu_with_another_cause_is_not_put_down_to_small_steps():
    slow_lstm = ModelTraits(off_cudnn=(LayerNote("lstm", "LSTM", ("unroll=True",)),))
    assert ids(on_a_gpu(fit(), 8, model=slow_lstm)) == ["rnn_not_cudnn"]
    assert "small_steps" not in ids(on_a_gpu(fit(90), 9))
    assert "small_steps" not in ids(on_a_gpu(fit(time={"callbacks": 90.0}), 9))
    copying = on_a_gpu(fit(detail={"copy_ms": 8.0}), 15)
    assert ids(copying) == []
    assert "80% of each step is spent copying" in utilization_sentence(copying)


def test_findings_rank_by_time_lost():
    callbacks = tuple(
        CallbackTime(name, s, {"on_epoch_end": s}) for name, s in [("Plot", 12.0), ("Save", 4.0)]
    )
    detail = {"callbacks": callbacks, "validation": Validation(runs=10, steps=100)}
    report = fit(time={"callbacks": 16.0, "validation": 12.0}, detail=detail)
    assert ids(report) == ["slow_callback", "validation_heavy", "slow_callback"]
    assert "validation_freq=5" in report.findings[1].fix
    assert report.findings[1].speedup == approx(38 / 28.4)


def with_growing_wait(report, batch_grows=False, first_ms=0.0):
    def window(index):
        step = StepMs(10.0 + first_ms + index, first_ms + index, 10.0, 0.0)
        rate = 1000.0 if batch_grows else 10_000 / step.total
        return Window(1, 1, 25, 0.0, step, step, 1, rate, {"host/rss_mib": 100.0 + 10 * index})

    return diagnose(replace(report, timeline=tuple(map(window, range(40)))))


@pytest.mark.parametrize("batch_grows", [False, True])
def test_slowdown_goes_by_samples(batch_grows):
    report = with_growing_wait(fit(), batch_grows)
    assert ids(report) == ([] if batch_grows else ["slowdown"])
    if not batch_grows:
        assert "input wait" in report.findings[0].summary
        assert "host memory" in report.findings[0].summary


@pytest.mark.parametrize(
    ("steps", "late_ms", "severity"),
    [(5, 17.0, "info"), (5, 25.0, "warning"), (99, 17.0, "warning")],
)
def test_compute_that_slows_a_little_in_a_short_fit_may_be_the_machine(steps, late_ms, severity):
    def window(ms):
        step = StepMs(ms, 0.0, ms, 0.0)
        return Window(1, 1, steps, 0.0, step, step, 1, 10_000 / ms)

    report = fit(compute=steps * 20 * (10 + late_ms) / 1000)
    timeline = (window(10.0),) * 20 + (window(late_ms),) * 20
    finding = diagnose(replace(report, timeline=timeline)).findings[0]
    assert (finding.id, finding.severity) == ("slowdown", severity)
    assert ("machine's own speed" in finding.summary) == (severity == "info")


def test_a_wait_that_grows_is_a_slowdown_and_no_lack_of_workers():
    assert ids(with_growing_wait(fit(19.5))) == ["input_bound", "slowdown"]


def test_a_growing_wait_is_a_slowdown_even_if_the_early_steps_computed_slowly():
    report = with_growing_wait(fit(19.5))
    early = [replace(window, samples_per_s=400.0) for window in report.timeline[:10]]
    report = diagnose(replace(report, timeline=(*early, *report.timeline[10:])))
    assert ids(report) == ["input_bound", "slowdown"]


def test_a_wait_that_was_long_from_the_start_needs_workers_even_if_it_grows():
    report = with_growing_wait(fit(39.5), first_ms=20)
    assert ids(report) == ["input_bound", "serial_loader", "slowdown"]


def stalling(wait, stalls, seconds, **more):
    detail = {"iterator_stalls": stalls, "iterator_stalls_s": seconds}
    return fit(wait, time={"other": seconds}, detail=detail, **more)


def test_stalls_are_named_once_they_repeat_and_cost_something():
    (finding,) = stalling(0, 3, 10.0).findings
    assert (finding.id, finding.severity, finding.speedup) == ("iterator_stall", "info", None)
    assert "3 of 10 epochs" in finding.summary
    assert "50% of the fit" in finding.summary
    assert "autotune.enabled = False" in finding.fix
    assert ids(stalling(0, 2, 10.0)) == ids(stalling(0, 3, 0.3)) == []


@pytest.mark.parametrize(
    ("more", "factor"),
    [({}, 1.5), ({"keras2": True}, 1), ({"loader": PIPELINE, "slow": SlowStage(DECODE, 1.0)}, 1)],
)
def test_stalls_add_to_a_gain_only_where_the_fix_turns_the_autotuner_off(more, factor):
    ceiling, cause = stalling(30, 1, 20.0, **more).findings
    expected = [factor * finding.speedup for finding in fit(30, **more).findings]
    remains = factor == 1  # it then shrinks with its epoch, give or take the autotuner's wakes
    assert [ceiling.speedup, cause.speedup] == approx(expected, rel=0.01 if remains else None)


def test_on_tensorflow_a_slow_restart_is_the_loaders_only_if_spent_in_its_hooks():
    def found(hooks_s, **settings):
        detail = {"input_restart_s": 5.0, "loader_hooks_s": hooks_s}
        return ids(fit(time={"input_wait": 5.0}, detail=detail, **settings))

    assert found(4.9) == found(0.1, backend="torch") == ["shuffle_refill"]
    assert found(0.1) == []


def test_stragglers():
    def merged(*steps):
        return merge_workers([replace(fit(*step), worker=n) for n, step in enumerate(steps)])

    assert ids(merged((0, 40), (0.5, 39.5))) == []
    report = merged((0, 40), (0, 40), (30, 10))
    assert ids(report) == ["straggler", "input_bound", "serial_loader"]
    assert report.findings[0].summary.startswith("Worker 2 holds up the rest")
    hidden = merged((12, 40), (12.1, 39.9)).findings[-1]
    assert (hidden.id, hidden.evidence["worker"]) == ("straggler", None)


def test_each_epoch_pays_for_starting_more_processes():
    loaders = (replace(PYTHON, workers=2, processes=processes) for processes in (False, True))
    threads, processes = (fit(30, loader=loader).findings[1] for loader in loaders)
    assert processes.evidence["workers"] == 10
    assert threads.time_lost_s - processes.time_lost_s == approx(10 * 8 * 0.02)
