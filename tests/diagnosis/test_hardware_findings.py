"""The findings about hardware, on constructed records. No figure here is from a real GPU."""

from dataclasses import replace

import pytest

from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.record.devices import (
    Devices,
    Framework,
    Gpu,
    LayerNote,
    LayerPlacement,
    Machine,
    ModelTraits,
    Placement,
    Stat,
)
from keras_gpuwatch.record.report import Environment, Finding, Report, Settings
from keras_gpuwatch.record.timing import FitSeconds, StepMs, StepSpan

ON_GPU = Placement(True, 100.0, step_devices=("GPU:0",))
ON_CPU = Placement(False, 0.0, step_devices=("CPU:0",))
EAGER = Finding("eager_step", "warning", "", "")
ROTATION = ModelTraits(without_xla=(LayerNote("spin", "RandomRotation"),))
SLOW_LSTM = ModelTraits(
    recurrent_layers=1, off_cudnn=(LayerNote("encoder", "LSTM", ("recurrent_dropout=0.2",)),)
)


def card(name="Card", capability=8.6, samples=20, **readings):
    stats = {
        key: value if isinstance(value, Stat) else Stat(value, value, value, samples)
        for key, value in readings.items()
    }
    return Gpu(0, name, "GPU-0", True, 8000.0, stats, capability, 2000.0, earlier_peak_mib=0.0)


def report(gpu=None, *, placement=ON_GPU, wait=0.0, backend="tensorflow", jit=False, **devices):
    return Report(
        "fit",
        "2030-01-01T00:00:00Z",
        verdict="input_bound" if wait and wait >= 0.2 else "compute_bound",
        input_wait_share=wait,
        time_s=FitSeconds(100.0, input_wait=wait and 100 * wait, compute=100 * (1 - (wait or 0))),
        devices=Devices(placement=placement, **{"gpus": (gpu or card(),), **devices}),
        environment=Environment(settings=Settings(backend, jit_compile=jit)),
    )


def found(report):
    return {finding.id: finding for finding in diagnose(report).findings}


def severities(report):
    return {id: finding.severity for id, finding in found(report).items()}


def test_rules_without_signals_are_silent():
    assert found(Report("fit", "2030-01-01T00:00:00Z")) == {}
    assert (
        found(report(placement=ON_CPU, gpus=(), model=replace(SLOW_LSTM, dtype_policy="float64")))
        == {}
    )


def test_a_healthy_card_at_full_load_with_a_preallocated_pool_gets_nothing():
    gpu = card(
        utilization_pct=98,
        memory_used_mib=7900,
        allocator_used_mib=900,
        allocator_peak_mib=7700,  # autotuning
        at_power_limit=1,
        throttled=0.05,
        sm_clock_mhz=1750,
        others_memory_mib=300,
        others_utilization_pct=2,
    )
    assert found(report(gpu, model=ModelTraits("mixed_float16", recurrent_layers=1))) == {}


@pytest.mark.parametrize(
    ("machine", "framework", "severity", "words"),
    [
        ({"cuda_visible_devices": "-1", "visible_cards": 0}, {}, "info", "hides every GPU"),
        ({"cuda_visible_devices": "4", "visible_cards": 0}, {}, "critical", "not a valid list"),
        ({}, {"kept_on_cpu_by": "JAX_PLATFORMS=cpu"}, "info", "JAX_PLATFORMS"),
        ({}, {"missing_libraries": ("libcudnn.so.9",)}, "critical", "libcudnn.so.9"),
        ({"cards": (), "nvml_error": 18}, {}, "critical", "differ in version"),
        ({}, {"gpus": 1}, "warning", "left the model on the CPU"),
    ],
)
def test_gpu_unused_says_why(machine, framework, severity, words):
    machine = Machine("Linux", **{"cards": (card(),), **machine})
    framework = Framework("tensorflow", "2.22.0", True, **framework)
    finding = found(report(placement=ON_CPU, machine=machine, framework=framework))["gpu_unused"]
    assert (finding.severity, finding.speedup) == (severity, None)
    assert words in finding.summary


def test_weights_on_cpu_names_the_largest_layer():
    layers = (
        LayerPlacement("bias", "Layer", 1, ("CPU:0",)),
        LayerPlacement("words", "Embedding", 59, ("CPU:0",)),
        LayerPlacement("head", "Dense", 40, ("GPU:0",)),
    )
    placement = replace(ON_GPU, weights_on_gpu_pct=40.0, layers=layers)
    summary = found(report(placement=placement))["weights_on_cpu"].summary
    assert "60% of the weights are on the CPU (layer `words` and 1 more)" in summary


def test_rnn_not_cudnn_names_layer_and_argument_and_weighs_by_compute():
    finding = found(report(model=SLOW_LSTM))["rnn_not_cudnn"]
    assert "`encoder`" in finding.summary and "`recurrent_dropout=0.2`" in finding.summary
    assert (finding.severity, finding.speedup) == ("warning", None)
    assert severities(report(model=SLOW_LSTM, wait=0.95)) == {"rnn_not_cudnn": "info"}
    assert severities(report(model=SLOW_LSTM, backend="jax")) == {"rnn_not_cudnn": "info"}


def test_xla_disabled_only_where_removing_the_layer_would_bring_xla_back():
    assert "`spin`" in found(report(model=ROTATION))["xla_disabled"].summary
    assert severities(report(model=ROTATION, backend="jax")) == {"xla_disabled": "warning"}
    assert found(report(model=ROTATION, backend="torch")) == {}
    assert found(report(model=ROTATION, jit=True)) == {}
    assert found(report(model=replace(ROTATION, recurrent_layers=1))) == {}
    assert found(report(model=ROTATION, gpus=(card(), card()))) == {}


@pytest.mark.parametrize(
    ("policy", "name", "capability", "busy", "expected"),
    [
        ("float32", "RTX 2060", 7.5, 95, ("info", "mixed_float16")),
        ("float32", "A100", 8.0, 95, ("info", "mixed_bfloat16")),
        ("float32", "A100", 8.0, 30, None),
        ("float32", "GTX 1660", 7.5, 95, None),
        ("mixed_float16", "GTX 1080", 6.1, 95, ("warning", "float32")),
        ("mixed_bfloat16", "T4", 7.5, 95, ("warning", "mixed_float16")),
        ("mixed_bfloat16", "A100", 8.0, 95, None),
        ("float64", "RTX 3060", 8.6, 95, ("warning", "float32")),
        ("float64", "A100", 8.0, 95, None),
    ],
)
def test_precision_suits_the_card(policy, name, capability, busy, expected):
    gpu = card(name, capability, utilization_pct=busy)
    finding = found(report(gpu, model=ModelTraits(policy))).get("precision")
    assert (finding and (finding.severity, finding.fix.split('"')[1])) == expected


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ({"throttled": 0.6, "throttled_by_heat": 0.6}, {"throttled": "warning"}),
        ({"throttled": 1 / 3, "samples": 3}, {}),
        ({"at_power_limit": 1, "sm_clock_mhz": 700}, {"throttled": "info"}),
        ({"others_utilization_pct": 45}, {"gpu_shared": "warning"}),
        ({"others_utilization_pct": 45, "samples": 1}, {}),
        ({"others_memory_mib": 4000}, {"gpu_shared": "info"}),
        ({"allocator_retries": Stat(4, 9, 9, 20)}, {"memory_pressure": "warning"}),
        ({"allocator_retries": 2}, {}),
        (
            {"allocator_peak_mib": 6400, "allocator_used_mib": 5000, "allocator_limit_mib": 6500},
            {"memory_pressure": "info"},
        ),
        (
            {"allocator_peak_mib": 5900, "allocator_used_mib": 5800, "allocator_limit_mib": 6000},
            {"memory_pressure": "warning"},
        ),
    ],
)
def test_the_state_of_the_card(readings, expected):
    assert severities(report(card(**readings))) == expected
    assert found(report(replace(card(**readings), used_by_model=False))) == {}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (report(placement=ON_CPU), "not on a GPU"),
        (report(nvml_problem="no driver"), "unavailable (no driver)"),
        (report(gpus=()), "not measured"),
        (report(card(temperature_c=60)), "does not report its utilization"),
        (report(card(utilization_pct=0, samples=1)), "too short"),
        (report(card(utilization_pct=20), wait=0.7), "20%, and could be higher: 70% of the fit"),
        (report(card(utilization_pct=95)), "95%, which is healthy"),
        (report(card(utilization_pct=46)), "46%, and the idle time is unexplained"),
        (replace(report(card(utilization_pct=46)), findings=(EAGER,)), "each op by itself"),
        (report(card(utilization_pct=46), wait=None), "cannot be told apart"),
        (report(card(utilization_pct=99, others_utilization_pct=60)), "other processes"),
        (report(replace(card(utilization_pct=9), used_by_model=False)), "not known"),
    ],
)
def test_the_sentence_on_utilization(record, words):
    assert words in utilization_sentence(record)


def test_decaying_utilization_is_told_and_a_full_pool_is_not_blamed():
    timeline = tuple(
        StepSpan(n, n, 1, n, StepMs(), StepMs(), n, readings={"gpu0/utilization_pct": busy})
        for n, busy in enumerate([35] * 3 + [28] * 3 + [20] * 3)
    )
    gpu = card(utilization_pct=28, memory_used_mib=7900, allocator_used_mib=500)
    record = replace(report(gpu), timeline=timeline)
    assert "fell from 35% to 20%" in utilization_sentence(record)
    assert found(record) == {}
