"""The right answers on what was measured on an H100."""

from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.views import terminal
from tests.support.records import H100, changed, found, ids, on_the_h100


@pytest.mark.parametrize("name", sorted(path.stem for path in H100.glob("*.json")))
def test_low_utilization_is_never_excused(name):
    report = on_the_h100(name)
    busy = report.devices.gpus[0].readings.get("utilization_pct")
    assert "no fault" not in terminal.summary(report)
    if busy and busy.mean < 70:
        assert "healthy" not in utilization_sentence(report)


def test_a_gpu_that_is_busy_a_quarter_of_the_time_has_small_steps():
    report = on_the_h100("jax-mnist")
    assert (report.verdict, ids(report)[0]) == ("overhead_bound", "small_steps")
    assert "steps_per_execution=" in report.findings[0].fix
    assert "steps_per_execution=32" in report.findings[0].fix


def test_two_thousand_steps_are_enough_to_judge():
    assert "too short" not in utilization_sentence(on_the_h100("jax-tiny-model"))


def test_large_float_batches_are_told_to_be_uint8():
    stored = on_the_h100("tf-image-arrays")  # it has no size for batches from arrays
    report = changed(stored, inputs=replace(stored.inputs, batch_mib=37.0, batch_dtype="float32"))
    assert "small_steps" not in ids(report)
    finding = found(report, "large_batches")
    assert "37 MiB is copied" in finding.summary
    assert "uint8" in finding.fix
    assert "Rescaling" in finding.fix
    assert "The clock starts at the first callback" in " ".join(terminal.summary(report).split())


def test_a_loader_that_fills_the_cores_gives_at_least():
    report = on_the_h100("tf-loop-full-cores")
    assert (report.verdict, report.input_wait_is_lower_bound) == ("input_bound", True)
    assert all(finding.speedup is None for finding in report.findings)
    assert "at least" in terminal.summary(report)


@pytest.mark.parametrize("name", ["tf-transformer", "jax-transformer"])
def test_a_busy_gpu_has_nothing_serious(name):
    report = on_the_h100(name)
    assert report.verdict == "compute_bound"
    assert {finding.severity for finding in report.findings} <= {"info"}


def test_the_summary_says_that_a_long_first_compilation_is_left_out():
    assert "paid once" in " ".join(terminal.summary(on_the_h100("tf-transformer")).split())


def test_every_layer_that_turns_xla_off_is_named():
    report = on_the_h100("tf-strings-in-model")
    finding, layers = found(report, "xla_disabled"), report.devices.model.without_xla
    assert len(layers) == 2
    assert all(f"`{layer.name}`" in finding.summary for layer in layers)
