"""What workers cost a model on the same cores. benchmarks/crowding.py measures it."""

import hashlib
import sys
from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.record.inputs import Load
from tests.callbacks.test_fit import watched
from tests.diagnosis.test_cold import on
from tests.diagnosis.test_findings import PYTHON, fit
from tests.support.stack import KERAS2, Batches

SERIAL = replace(PYTHON, overlapped=False)


def advice(wait, cpu_ms, model_cores=2, cores=2, device="CPU:0", loader=SERIAL, **settings):
    """For a step of 10 ms, behind a loader that needs `cpu_ms` on a core for a batch."""
    busy = (10 * model_cores + cpu_ms) / (wait + 10)
    load = Load(cores, busy, busy, loader_gil_share=0.0, loader_cores=cpu_ms / (wait + 10))
    report = fit(wait, 10, loader, load, detail={"loader_cpu_ms": cpu_ms}, **settings)
    return on(report, device).findings[1]


def added_ms(cpu_ms, **arguments):
    with_work, without = advice(90, cpu_ms, **arguments), advice(90, 0, **arguments)
    return 100 / with_work.speedup - 100 / without.speedup


@pytest.mark.parametrize(
    ("arguments", "expected_ms"),
    [
        ({}, 2.6),
        ({"backend": "torch"}, 4.0),
        ({"model_cores": 1}, 1.3),
        ({"cores": 16, "model_cores": 16}, 0.325),
        ({"loader": PYTHON}, 0.9 * 2.6),  # a tenth of its work falls in compute already
        ({"device": "GPU:0"}, 0.0),
    ],
)
def test_a_loader_that_mostly_waits_still_takes_its_cpu_time_from_the_model(arguments, expected_ms):
    assert added_ms(4, **arguments) == approx(expected_ms, abs=0.05)


def test_torch_gets_fewer_threads_where_that_costs_less_than_the_crowding():
    finding = advice(20, 20, backend="torch")
    assert "torch.set_num_threads(1)" in finding.fix
    assert 1.3 < finding.speedup < 30 / 17  # 34 ms of CPU time on two cores
    assert advice(90, 2, backend="torch").evidence["torch_threads"] is None
    assert advice(20, 20, model_cores=1).evidence["torch_threads"] is None


def test_workers_are_charged_by_their_clocks_and_not_by_queuing_for_a_core():
    def step_ms(by_clocks, sampled_cores):
        load = Load(2, 0.5, 0.5, None, None, 0.0, sampled_cores, worker_cores=by_clocks)
        report = fit(30, 10, replace(PYTHON, workers=2), load)
        return 40 / on(report, "CPU:0").findings[1].speedup

    assert step_ms(0.0, 0.1) == step_ms(0.0, 0.0) == step_ms(None, 0.0)
    assert step_ms(0.1, 0.3) == approx(step_ms(None, 0.1))
    assert step_ms(0.1, 0.1) > step_ms(0.0, 0.1) + 1


def test_a_batch_that_holds_the_gil_costs_what_its_threads_clocks_say():
    def batch_ms(by_clocks):
        load = Load(2, 1.5, 1.5, None, None, 0.9, 0.9, worker_cores=by_clocks)
        finding = on(fit(36, 4, replace(PYTHON, workers=4), load), "CPU:0").findings[1]
        assert finding.id == "gil_bound_loader"
        return finding.evidence["batch_ms"]

    assert [batch_ms(None), batch_ms(0.75)] == approx([36, 30])


@pytest.mark.skipif(KERAS2, reason="Keras 2 has other data adapters")
@pytest.mark.fit
def test_a_loaders_cpu_time_leaves_out_its_sleep():
    class Hashing(Batches):
        def __getitem__(self, index):
            hashlib.md5(bytes(2**23), usedforsecurity=False)
            return super().__getitem__(index)

    assert (watched(Batches(12, 0.05)).time_detail.loader_cpu_ms or 0) < 3
    assert watched(Hashing(12, 0.05)).time_detail.loader_cpu_ms > 4
    hashing = watched(Hashing(40, 0.05, workers=2))
    assert hashing.time_detail.loader_cpu_ms is None
    if sys.platform == "linux":
        assert 0.1 < hashing.inputs.load.worker_cores < 1.6
        assert watched(Batches(40, 0.05, workers=2)).inputs.load.worker_cores < 0.05
