"""Reads one card's metrics. Each is probed on its own, so a missing one is simply absent."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.neighbours import Neighbours
from keras_gpuwatch.system.nvml import MIB, Card, NvmlError, call

Values = dict[str, float]

# NVML's clock event bits. A software power cap is usual at full load, so it is no fault.
_POWER_CAP = 0x4
_HEAT = 0x20 | 0x40
_HARDWARE = 0x8 | 0x80

_ACTIVITY = {2: "sm_activity_pct", 5: "tensor_activity_pct"}  # by GPM metric id
_ACTIVITY_WINDOW_S = 0.11  # GPM wants its two samples over 100 ms apart
_ENERGY_WINDOW_S = 0.5  # the counter ticks about every 100 ms
_SM_CLOCK = 1
_DIE = 0


class CardReader:
    def __init__(self, card: Card, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._handle = card.handle
        self._memory_handle = card.handle if card.instance is None else card.instance
        self._first_energy: tuple[float, int] | None = None
        self._gpm_samples: list[Any] = []
        self._gpm_taken_at: float | None = None
        neighbours = Neighbours(self._memory_handle)
        # Each entry holds the ways to get one metric, best first.
        self._probes: list[list[Callable[[], Values]]] = [
            [self._utilization],
            [lambda: self._memory(nvml.binding("nvmlMemory_v2")), self._memory],
            [partial(self._plain, "power_w", 1000, "PowerUsage")],
            [partial(self._plain, "power_limit_w", 1000, "EnforcedPowerLimit")],
            [self._energy],
            [
                partial(self._plain, "temperature_c", 1, function, _DIE)
                for function in ("TemperatureV", "Temperature")
            ],
            [partial(self._plain, "sm_clock_mhz", 1, "ClockInfo", _SM_CLOCK)],
            [partial(self._throttling, word) for word in ("Event", "Throttle")],
            [partial(neighbours.memory, version) for version in ("v3", "v2")],
            [neighbours.utilization],
            [self._activity] if card.instance is None else [],
        ]

    def read(self) -> Values:
        """Return what the card gives now. Raise `NvmlError` if it is lost or gives only errors."""
        values: Values = {}
        fault = None
        for alternatives in self._probes:
            try:
                values.update(_first_supported(alternatives))
            except NvmlError as error:
                if error.code in nvml.LOST:
                    raise
                if error.code not in nvml.NO_DATA_YET:
                    fault = NvmlError(error.code, str(error))  # without the traceback's cycle
        if fault is not None and not values:
            raise fault
        return values

    def close(self) -> None:
        self._probes.clear()
        while self._gpm_samples:
            nvml.optional("GpmSampleFree", self._gpm_samples.pop())

    def _plain(self, name: str, divisor: int, function: str, *arguments: int) -> Values:
        return {name: call(f"DeviceGet{function}", self._handle, *arguments) / divisor}

    def _utilization(self) -> Values:
        busy_pct = call("DeviceGetUtilizationRates", self._handle).gpu
        return {"utilization_pct": float(busy_pct)} if busy_pct <= 100 else {}

    def _memory(self, *version: int) -> Values:
        memory = call("DeviceGetMemoryInfo", self._memory_handle, *version)
        return {"memory_used_mib": memory.used / MIB} if memory.used <= memory.total else {}

    def _energy(self) -> Values:
        """Return the energy used since the first reading."""
        now = self._clock()
        millijoules = call("DeviceGetTotalEnergyConsumption", self._handle)
        if self._first_energy is None:
            self._first_energy = (now, millijoules)
        since, first = self._first_energy
        if now - since < _ENERGY_WINDOW_S or millijoules <= first:
            return {}
        return {"energy_j": (millijoules - first) / 1000}

    def _throttling(self, word: str) -> Values:
        bits = call(f"DeviceGetCurrentClocks{word}Reasons", self._handle)
        return {
            "throttled": float(bool(bits & (_HEAT | _HARDWARE))),
            "throttled_by_heat": float(bool(bits & _HEAT)),
            "throttled_by_hardware": float(bool(bits & _HARDWARE)),
            "at_power_limit": float(bool(bits & _POWER_CAP)),
        }

    def _activity(self) -> Values:
        """Return how busy the cores were since the last reading, on a card that has GPM."""
        while len(self._gpm_samples) < 2:
            if not call("GpmQueryDeviceSupport", self._handle).isSupportedDevice:
                raise NvmlError(nvml.FUNCTION_NOT_FOUND, "this card has no GPM")
            self._gpm_samples.append(call("GpmSampleAlloc"))
        now, before = self._clock(), self._gpm_taken_at
        if before is not None and now - before < _ACTIVITY_WINDOW_S:
            return {}
        call("GpmSampleGet", self._handle, self._gpm_samples[0])
        self._gpm_samples.reverse()
        self._gpm_taken_at = now
        if before is None:
            return {}
        request = nvml.binding("c_nvmlGpmMetricsGet_t")()
        request.version = nvml.binding("NVML_GPM_METRICS_GET_VERSION")
        request.numMetrics = len(_ACTIVITY)
        request.sample1, request.sample2 = self._gpm_samples
        for position, metric_id in enumerate(_ACTIVITY):
            request.metrics[position].metricId = metric_id
        call("GpmMetricsGet", request)
        return {
            name: metric.value
            for name, metric in zip(_ACTIVITY.values(), request.metrics, strict=False)
            if metric.nvmlReturn == 0 and 0 <= metric.value <= 100
        }


def _first_supported(alternatives: list[Callable[[], Values]]) -> Values:
    """Call the first alternative that works, dropping for good each that the card lacks."""
    while alternatives:
        try:
            return alternatives[0]()
        except NvmlError as error:
            if error.code not in nvml.UNSUPPORTED:
                raise
            del alternatives[0]
    return {}
