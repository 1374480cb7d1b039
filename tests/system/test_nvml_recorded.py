"""A real card's NVML answers, played back through the stand-in and held against nvidia-smi."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from keras_gpuwatch.record.devices import Stat
from keras_gpuwatch.system import nvml
from tests.diagnosis.test_hardware_findings import report, severities
from tests.support.nvml_standin import standin  # noqa: F401
from tests.system.test_nvml import PID, STRANGER, Clock, reader

# ruff: noqa: F811

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "nvml-h200.json").read_text())


def played_back(standin, state):
    """Return the card and its second sample, by when every metric has what it needs."""
    real = RECORDED[state]

    def by_process(entries, field, unit=1):
        pids = (PID if entry["pid"] == real["pid"] else STRANGER for entry in entries)
        return " ".join(f"{p}:{round(e[field] / unit)}" for p, e in zip(pids, entries, strict=True))

    busy = real["process_utilization"]
    plain = (
        "name",
        "max_clock",
        "power",
        "power_limit",
        "energy",
        "temperature",
        "clock",
        "reasons",
    )
    answers = {
        **{key: real[key] for key in plain},
        "capability": "{}.{}".format(*real["capability"]),
        "utilization": real["utilization"]["gpu"],
        "memory": ",".join(
            str(round(real["memory"][part] / nvml.MIB)) for part in ("used", "reserved", "total")
        ),
        "processes": by_process(real["processes"], "usedGpuMemory", nvml.MIB),
        "busy": "!6" if busy == "NotFound" else by_process(busy, "smUtil"),
        "gpm": 1,
        **{f"gpm{metric}": value for metric, value in real["gpm"].items()},
    }
    standin.set(answers)
    clock = Clock()
    card = reader(clock)
    card.read()
    clock.now += 1
    values = card.read()
    card.close()
    return nvml.cards()[0].gpu, values


@pytest.mark.parametrize("state", ["idle", "busy", "shared"])
def test_readings_agree_with_nvidia_smi(standin, state):
    gpu, values = played_back(standin, state)
    shown = dict(RECORDED[state]["nvidia_smi"])
    assert gpu.memory_total_mib == shown.pop("memory_total_mib")
    assert values["memory_used_mib"] == approx(shown["memory_used_mib"], abs=1)
    assert {name: values[name] for name in shown} == approx(shown, rel=0.06)


@pytest.mark.parametrize(("state", "found"), [("busy", {}), ("shared", {"gpu_shared": "warning"})])
def test_a_card_at_its_power_cap_is_healthy_unless_shared(standin, state, found):
    gpu, values = played_back(standin, state)
    assert values["at_power_limit"] == 1
    assert values["tensor_activity_pct"] > 80
    readings = {name: Stat(value, value, value, 20) for name, value in values.items()}
    assert severities(report(replace(gpu, used_by_model=True, readings=readings))) == found
