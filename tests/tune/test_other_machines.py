"""What `try` and the advice do on systems, cards and versions that this machine does not have."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from keras_gpuwatch import try_changes
from keras_gpuwatch.backends.keras.layers import traits as traits_of
from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.changes.catalog import propose
from keras_gpuwatch.diagnosis.changes.model import best_policy
from keras_gpuwatch.record.devices import Gpu, ModelTraits
from keras_gpuwatch.system import load
from tests.support.records import changed, fit, ids, on_a_gpu, on_the_h100
from tests.support.stack import BACKEND, KERAS2, arrays, keras, small_model


def with_traits(report, **traits):
    return replace(report, devices=replace(report.devices, model=ModelTraits(**traits)))


@pytest.mark.parametrize(
    ("backend", "version", "recurrent", "card", "policy"),
    [
        ("tensorflow", "2.10.1", 0, ("RTX 3070", 8.6), "mixed_float16"),
        ("tensorflow", "2.20.0", 0, ("RTX 3070", 8.6), "mixed_bfloat16"),
        ("tensorflow", "2.20.0", 1, ("RTX 3070", 8.6), "mixed_float16"),
        ("tensorflow", "2.20.0", 0, ("GTX 1660", 7.5), "float32"),
        ("tensorflow", "2.16.0", 0, None, "mixed_float16"),
        ("jax", "", 1, ("A100", 8.0), "float32"),
    ],
)
def test_the_16_bit_type_suits_card_version_and_model(backend, version, recurrent, card, policy):
    report = with_traits(on_a_gpu(fit(backend=backend), 95), recurrent_layers=recurrent)
    environment = replace(report.environment, versions={"tensorflow": version})
    gpu = card and Gpu(0, card[0], "GPU-0", True, compute_capability=card[1])
    assert best_policy(replace(report, environment=environment), gpu) == policy


@pytest.mark.parametrize(
    ("trial", "traits"),
    [("jit_compile", {"xla_is_refused": True}), ("steps_per_execution", {"under_strategy": True})],
)
def test_no_line_that_keras_would_refuse(trial, traits):
    assert propose(trial, fit(compute=1.0))
    with pytest.raises(Refused):
        propose(trial, with_traits(fit(compute=1.0), **traits))


@pytest.mark.skipif(BACKEND != "tensorflow" or KERAS2, reason="is Keras 3's rule on TensorFlow")
def test_op_determinism_rules_out_xla(monkeypatch):
    model = small_model()
    assert not traits_of(model, BACKEND).xla_is_refused
    config = sys.modules["tensorflow.python.framework.config"]
    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: True)
    assert traits_of(model, BACKEND).xla_is_refused


@pytest.mark.fit
@pytest.mark.skipif(BACKEND != "jax", reason="only JAX has `keras.distribution`")
def test_keras_distribution_counts_as_distributed():
    with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match="distributed"):
        try_changes(small_model(), *arrays(4))


def test_a_loader_that_cannot_be_seen_is_never_said_to_sleep():
    report = on_the_h100("tf-pillow-loader")
    off_linux = replace(
        report.inputs.load,
        process_cores=1.0,
        loader_cores=None,
        loader_gil_share=None,
        file_read_mib_per_s=500.0,
    )
    report = changed(report, inputs=replace(report.inputs, load=off_linux))
    assert "input_bound" in ids(report)
    assert "slow_storage" not in ids(report)
    assert not any("sleeps" in finding.summary for finding in report.findings)


@pytest.mark.parametrize(("children_s", "cores"), [(0.0, None), (8.0, 4.0)])
def test_what_windows_can_tell_of_a_loader(children_s, cores, monkeypatch):
    monkeypatch.setattr(load, "threads", SimpleNamespace(IS_KNOWN=False, NewThreads=bool))
    meter = load.LoadMeter(native_loader=False)
    monkeypatch.setattr(load, "psutil", SimpleNamespace(WINDOWS=True))
    meter._sums, meter._has_io = load._Counters(2.0, file_bytes=1e9, children_s=children_s), True
    found = meter.load(wait_share=0.5)
    assert (found.loader_cores, found.file_read_mib_per_s) == (cores, None)
