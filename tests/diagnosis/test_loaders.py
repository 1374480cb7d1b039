"""The rules about loaders written in Python, on constructed records."""

from dataclasses import replace

import pytest

from keras_gpuwatch.record.inputs import Load, Loader
from keras_gpuwatch.views import terminal
from tests.support.records import IDLE, PYTHON, fit, found, ids, on_a_cpu, on_a_gpu, with_batches

GIL_BOUND = Load(4, 1.1, 1.1, loader_gil_share=0.9, loader_cores=1.0)
ROWS = Loader("DataLoader", "Rows", workers=2, processes=True, overlapped=True)


def test_serial_loader_gives_the_line_for_this_keras_at_the_users_place():
    fix = found(fit(30), "serial_loader").fix
    assert "`Photos` (train.py:7), call `super().__init__(workers=5)`" in fix
    assert "`workers=5` to `fit`" in found(fit(30, keras2=True), "serial_loader").fix
    assert "ThreadPoolExecutor(5)" in found(fit(30, loop="custom"), "serial_loader").fix


@pytest.mark.parametrize(("mib", "queue"), [(1.0, 26), (50.0, 20), (256.0, 13)])
def test_large_batches_get_a_shorter_queue_and_a_word_on_memory(mib, queue):
    fix = found(with_batches(fit(90), mib), "serial_loader").fix
    assert f"workers=13, max_queue_size={queue})" in fix
    assert ("RAM" in fix) == (mib == 256)


def test_workers_that_would_change_the_samples_say_so():
    cut = fit(30, loader=replace(PYTHON, batches=500), steps_per_epoch=100)
    assert "remove that argument first" in found(cut, "serial_loader").fix
    stream = replace(ROWS, workers=0, processes=False, overlapped=False, is_stream=True)
    assert "get_worker_info" in found(fit(30, loader=stream, backend="torch"), "serial_loader").fix


def test_a_loader_that_holds_the_gil_needs_processes_up_to_the_cores():
    fix = found(fit(90, load=GIL_BOUND), "gil_bound_loader").fix
    assert "workers=4, use_multiprocessing=True" in fix
    assert "default_rng()" in fix


def test_torch_on_a_cpu_is_told_to_leave_the_workers_their_cores():
    on_torch, on_jax = (fit(90, load=GIL_BOUND, backend=name) for name in ("torch", "jax"))
    assert "torch.set_num_threads(1)" in found(on_a_cpu(on_torch), "gil_bound_loader").fix
    for report in (on_a_gpu(on_torch, 5), on_a_cpu(on_jax)):
        assert "set_num_threads" not in found(report, "gil_bound_loader").fix


def test_workers_that_keep_up_are_not_told_to_multiply():
    report = fit(5, loader=ROWS, detail={"fetch_ms": 9, "handover_ms": 8.8})
    assert ids(report) == ["input_bound"]
    assert "pin_memory=True" in report.findings[0].fix
    assert "serial_loader" in ids(fit(5, loader=ROWS, detail={"fetch_ms": 7, "handover_ms": 2}))


def test_full_cores_are_not_told_to_add_workers():
    assert ids(fit(30, load=Load(2, 1.9, 1.95, loader_cores=1.0))) == [
        "input_bound",
        "cpu_saturated",
    ]


def test_workers_that_mostly_sleep_may_outnumber_the_cores():
    def advised(loader_cores):
        load = Load(4, loader_cores, loader_cores, loader_cores=loader_cores)
        report = fit(20, 20, replace(PYTHON, workers=4), load)
        return [f.evidence["workers"] for f in report.findings if f.id == "serial_loader"]

    assert (advised(0.2), advised(3.9)) == ([10], [])


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
@pytest.mark.parametrize("load", [Load(2, 2.0, 2.0, loader_cores=1.0), GIL_BOUND])
def test_a_loader_that_competes_with_the_step_is_named_without_any_wait(backend, load):
    report = on_a_cpu(fit(0.2, 100, replace(PYTHON, workers=2), load, backend=backend))
    assert (report.verdict, report.input_wait_is_lower_bound) == ("input_bound", True)
    assert all(finding.speedup is None for finding in report.findings)
    assert "at least" in terminal.summary(report)
    assert "up to" not in terminal.summary(report)


@pytest.mark.parametrize(("cores", "is_lower_bound"), [(2, True), (16, False)])
def test_cores_that_are_full_only_during_steps_give_at_least(cores, is_lower_bound):
    report = on_a_cpu(fit(115, 40, load=Load(cores, 1.3, 1.3, loader_cores=1.0)))
    assert report.input_wait_is_lower_bound == is_lower_bound
    assert "serial_loader" in ids(report)


def test_a_second_epoch_that_has_just_begun_is_not_taken_for_a_fed_one():
    detail = {"epochs": 2, "first_epoch_steps": 990, "first_epoch_wait_s": 29.7}
    assert fit(30, detail=detail).verdict == "input_bound"


def test_a_light_loader_or_a_busy_gpu_is_no_competition():
    assert ids(on_a_cpu(fit(0.2, load=Load(2, 2.0, 2.0, loader_cores=0.2)))) == []
    assert not on_a_gpu(fit(0.2, load=GIL_BOUND), 95).input_wait_is_lower_bound


def test_slow_storage_needs_reading_and_a_loader_that_sleeps():
    reading = replace(IDLE, disk_read_mib_per_s=40.0)
    assert ids(fit(30, load=reading))[1] == "slow_storage"
    assert "slow_storage" not in ids(fit(30, load=replace(reading, loader_cores=0.9)))


def test_reading_far_more_than_is_delivered_is_named():
    def report(batch_mib, **loader):
        load = replace(IDLE, file_read_mib_per_s=500.0, loader_cores=0.9)
        return with_batches(fit(30, loader=replace(PYTHON, **loader), load=load), batch_mib)

    assert "20 times as many bytes" in found(report(1.0), "wasted_reads").summary
    assert "wasted_reads" not in ids(report(20.0))
    locked = report(1.0, uses_hdf5=True)
    assert "Threads cannot help" in found(locked, "wasted_reads").summary
    assert "serial_loader" not in ids(locked)


def test_a_slow_restart_is_put_down_to_what_causes_it():
    def fix(loader, hooks_s=0.0):
        detail = {"input_restart_s": 10.0, "loader_hooks_s": hooks_s}
        report = fit(loader=loader, time={"input_wait": 10.0}, detail=detail)
        return found(report, "shuffle_refill").fix

    assert "`on_epoch_end`" in fix(PYTHON, hooks_s=9.0)
    assert "persistent_workers=True" in fix(ROWS)
    assert "persistent_workers" not in fix(replace(ROWS, persistent=True))
