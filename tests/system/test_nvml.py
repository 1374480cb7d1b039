"""The unmodified binding on the stand-in library: decoding, fallbacks and errors."""

import os

import pytest

from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.card_reader import CardReader
from tests.support.nvml_standin import NAME, standin, uuid_of  # noqa: F401

# ruff: noqa: F811

PID = os.getpid()
STRANGER, OTHER_STRANGER = 4_000_001, 4_000_002
HEALTHY_VALUES = {
    "utilization_pct": 55,
    "memory_used_mib": 2000,
    "power_w": 120.5,
    "power_limit_w": 170,
    "temperature_c": 64,
    "sm_clock_mhz": 1800,
    "throttled": 0,
    "throttled_by_heat": 0,
    "throttled_by_hardware": 0,
    "at_power_limit": 0,
}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def reader(clock=None):
    return CardReader(nvml.cards()[0], clock or Clock())


def test_a_healthy_card_is_described_and_read_in_our_units(standin):
    assert nvml.cards()[0].gpu == Gpu(
        0, NAME, uuid_of(0), memory_total_mib=8192, compute_capability=8.6, max_sm_clock_mhz=2100
    )
    assert reader().read() == HEALTHY_VALUES


def test_an_unsupported_metric_is_absent_and_not_asked_for_again(standin):
    standin.set({"utilization": None, "power": "!4"})
    card = reader()
    assert HEALTHY_VALUES.keys() - card.read().keys() == {"utilization_pct", "power_w"}
    standin.set({})
    assert "power_w" not in card.read()


@pytest.mark.parametrize("code", [6, 21, 999])
def test_a_passing_error_costs_one_sample_of_one_metric(standin, code):
    standin.set({"power": f"!{code}"})
    card = reader()
    assert HEALTHY_VALUES.keys() - card.read().keys() == {"power_w"}
    standin.set({})
    assert card.read() == HEALTHY_VALUES


def test_an_old_driver_is_read_through_the_older_calls(standin):
    standin.load(old_driver=True)
    standin.set({"processes": f"{PID}:900 {STRANGER}:700", "gpm": 1})
    assert reader().read() == {**HEALTHY_VALUES, "memory_used_mib": 2300, "others_memory_mib": 700}


def test_impossible_values_are_dropped(standin):
    standin.set({"utilization": 4294967295, "memory": "9000,0,8192"})
    assert HEALTHY_VALUES.keys() - reader().read().keys() == {"utilization_pct", "memory_used_mib"}


def test_a_name_that_is_not_utf8_costs_only_the_name(standin):
    standin.set({"name": "\udcf8\udc95"})
    gpu = nvml.cards()[0].gpu
    assert (gpu.name, gpu.uuid) == (None, uuid_of(0))


def test_a_forbidden_card_is_left_out_and_the_rest_keep_their_index(standin):
    standin.set({"handle": "!4"}, {})
    assert [card.gpu.index for card in nvml.cards()] == [1]


def test_energy_counts_from_the_first_sample(standin):
    clock = Clock()
    card = reader(clock)
    assert "energy_j" not in card.read()
    standin.set({"energy": 5_250_000})
    clock.now = 2.0
    assert card.read()["energy_j"] == 250


@pytest.mark.parametrize(
    ("bits", "active"),
    [
        (0x1 | 0x2 | 0x100 | 0x8000, set()),
        (0x4, {"at_power_limit"}),
        (0x20, {"throttled", "throttled_by_heat"}),
        (0x80, {"throttled", "throttled_by_hardware"}),
    ],
)
def test_only_heat_and_hardware_count_as_throttling(standin, bits, active):
    standin.set({"reasons": bits})
    assert {name for name, value in reader().read().items() if value == 1} == active


def test_activity_needs_two_samples_apart_and_frees_them(standin):
    standin.set({"gpm": 1, "gpm2": 61.5, "gpm5": 12})
    clock = Clock()
    card = reader(clock)
    assert "sm_activity_pct" not in card.read() | card.read()
    clock.now = 1.0
    assert card.read() == {**HEALTHY_VALUES, "sm_activity_pct": 61.5, "tensor_activity_pct": 12}
    standin.set({"gpm": 1, "gpm2": 40})
    clock.now = 2.0
    assert card.read() == {**HEALTHY_VALUES, "sm_activity_pct": 40}
    card.close()
    assert standin.counter("gpm_samples").value == 0


@pytest.mark.parametrize(
    ("listed", "others"),
    [
        (f"{PID}:60", 0),
        (f"{PID}:10 {STRANGER}:70", 70),
        (f"{STRANGER}:60", 0),  # in a container, this may be us
        (f"{STRANGER}:60 {OTHER_STRANGER}:30", 30),
    ],
)
def test_other_processes_are_never_overstated(standin, listed, others):
    standin.set({"processes": listed, "busy": listed})
    card = reader()
    assert "others_utilization_pct" not in card.read()
    values = card.read()
    assert (values["others_memory_mib"], values["others_utilization_pct"]) == (others, others)


def test_processes_without_memory_figures_give_none(standin):
    standin.set({"processes": f"{PID}:-1 {STRANGER}:-1"})
    assert "others_memory_mib" not in reader().read()


def test_nvml_is_initialised_once_and_never_shut_down(standin):
    nvml.cards()
    nvml.cards()
    assert standin.counter("users").value == 1
