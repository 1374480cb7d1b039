"""Findings about the GPU: whether the model is on it, and what state the card is in."""

from collections.abc import Callable

from keras_gpuwatch.diagnosis import gpu_thresholds as limits
from keras_gpuwatch.diagnosis.gpu_common import compute_s, reading, used_gpus
from keras_gpuwatch.diagnosis.no_gpu import NAMES, why_no_gpu
from keras_gpuwatch.diagnosis.rules.kernels import precision, rnn_not_cudnn, xla_disabled
from keras_gpuwatch.diagnosis.utilization import utilization_sentence
from keras_gpuwatch.record.report import Finding, Report, Severity

__all__ = ["RULES", "utilization_sentence"]


def gpu_unused(report: Report) -> Finding | None:
    devices = report.devices
    placement, machine, framework = devices.placement, devices.machine, devices.framework
    if placement is None or machine is None or framework is None or framework.backend not in NAMES:
        return None
    if placement.on_gpu or not all(label.startswith("CPU") for label in placement.step_devices):
        return None
    causes = why_no_gpu(machine, framework)
    cause = next((cause for cause in causes if cause.deliberate), causes[0])
    severity: Severity = "warning" if cause.id == "placed_on_cpu" else "critical"
    name = (machine.cards[0].name if machine.cards else None) or "GPU"
    return Finding(
        "gpu_unused",
        "info" if cause.deliberate else severity,
        f"The model trains on the CPU and not on this machine's {name}, because {cause.reason}.",
        cause.fix,
        {"causes": [cause.id for cause in causes], "gpus": len(machine.cards)},
        time_lost_s=0.0 if cause.deliberate else compute_s(report) * limits.LOSS_CPU_FOR_GPU,
    )


def weights_on_cpu(report: Report) -> Finding | None:
    placement = report.devices.placement
    if placement is None or not placement.on_gpu or placement.weights_on_gpu_pct is None:
        return None
    on_cpu_pct = 100 - placement.weights_on_gpu_pct
    layers = [layer for layer in placement.layers if any("CPU" in d for d in layer.devices)]
    if on_cpu_pct < limits.WEIGHTS_ON_CPU_PCT or not layers:
        return None
    largest = max(layers, key=lambda layer: layer.parameters)
    others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    is_torch = report.environment.settings.backend == "torch"
    return Finding(
        "weights_on_cpu",
        "warning",
        f"{on_cpu_pct:.0f}% of the weights are on the CPU (layer `{largest.name}`{others}), "
        "so every step copies data between the CPU and the GPU.",
        ('Call `model.to("cuda")`' if is_torch else "Build or load the model outside any CPU scope")
        + ", unless these weights are too large for the GPU.",
        {"weights_on_cpu_pct": on_cpu_pct, "layers": [layer.name for layer in layers[:10]]},
        time_lost_s=compute_s(report) * limits.LOSS_CPU_FOR_GPU * on_cpu_pct / 100,
    )


def throttled(report: Report) -> Finding | None:
    found = []
    for gpu in used_gpus(report):
        slowed, capped = reading(gpu, "throttled"), reading(gpu, "at_power_limit")
        clock, top_mhz = reading(gpu, "sm_clock_mhz"), gpu.max_sm_clock_mhz
        speed = min(clock.mean / top_mhz, 1.0) if clock and top_mhz else None
        severity: Severity = "warning"
        if (
            slowed
            and slowed.mean >= limits.THROTTLED_SHARE
            and round(slowed.mean * slowed.samples) >= limits.THROTTLED_SAMPLES
        ):
            share, heat = slowed.mean, reading(gpu, "throttled_by_heat")
            if heat and heat.mean >= share / 2:
                why, fix = "heat", "Improve the cooling: check the fans, the airflow and dust."
            else:
                why, fix = (
                    "its hardware brake",
                    "Check the power supply, its cables and the cooling.",
                )
        elif (
            capped
            and capped.mean >= limits.POWER_CAPPED_SHARE
            and speed is not None
            and speed < limits.POWER_CAPPED_CLOCK
        ):
            share, severity, why = capped.mean, "info", "its power limit"
            fix = "Plug a laptop in, or see whether `nvidia-smi -q -d POWER` allows a higher limit."
        else:
            continue
        summary = f"GPU {gpu.index} was slowed by {why} in {share:.0%} of the samples"
        evidence = {"gpu": gpu.index, "throttled_share": share}
        if clock and top_mhz:
            summary += f", and averaged {clock.mean:.0f} of {top_mhz:.0f} MHz"
            evidence["sm_clock_mhz"] = clock.mean
        if temperature := reading(gpu, "temperature_c"):
            evidence["max_temperature_c"] = temperature.max
        loss = share * limits.LOSS_THROTTLED if speed is None else min(1 - speed, share)
        lost_s = compute_s(report) * loss
        found.append(Finding("throttled", severity, summary + ".", fix, evidence, None, lost_s))
    return _worst(found)


def gpu_shared(report: Report) -> Finding | None:
    found = []
    fix = "See who with `nvidia-smi`. Stop them, or pick a free card with `CUDA_VISIBLE_DEVICES`."
    for gpu in used_gpus(report):
        busy, held = reading(gpu, "others_utilization_pct"), reading(gpu, "others_memory_mib")
        if busy and busy.mean >= limits.OTHERS_UTILIZATION_PCT:
            summary = f"Other processes kept GPU {gpu.index} at least {busy.mean:.0f}% busy."
            evidence = {"gpu": gpu.index, "others_utilization_pct": busy.mean}
            lost_s = compute_s(report) * busy.mean / 100
            found.append(Finding("gpu_shared", "warning", summary, fix, evidence, None, lost_s))
        elif (
            held
            and gpu.memory_total_mib
            and held.mean >= limits.OTHERS_MEMORY_SHARE * gpu.memory_total_mib
        ):
            summary = (
                f"Other processes held at least {held.mean:,.0f} of GPU {gpu.index}'s "
                f"{gpu.memory_total_mib:,.0f} MiB."
            )
            evidence = {"gpu": gpu.index, "others_memory_mib": held.mean}
            found.append(Finding("gpu_shared", "info", summary, fix, evidence, None, 0.0))
    return _worst(found)


def memory_pressure(report: Report) -> Finding | None:
    # NVML's figure is left out: TensorFlow and JAX reserve most of a card whatever they need.
    found = []
    fix = "Use a smaller batch (`gradient_accumulation_steps` makes up for it) or mixed precision."
    for gpu in used_gpus(report):
        retries, limit, peak, used = (
            gpu.readings.get(f"allocator_{name}")
            for name in ("retries", "limit_mib", "peak_mib", "used_mib")
        )
        room_mib = limit.last if limit else gpu.memory_total_mib
        # A count that stands still is from the first steps, when kernels are tried out.
        if retries and retries.last > retries.mean:
            summary = (
                f"GPU {gpu.index} ran out of memory {retries.last:.0f} times, and each time the "
                "allocator stopped to empty its cache."
            )
            evidence = {"gpu": gpu.index, "allocator_retries": retries.last}
            lost_s = compute_s(report) * limits.LOSS_MEMORY_RETRIES
            found.append(
                Finding("memory_pressure", "warning", summary, fix, evidence, None, lost_s)
            )
        elif (
            peak
            and used
            and room_mib
            and peak.max >= limits.MEMORY_PEAK_SHARE * room_mib
            and used.max >= limits.MEMORY_HELD_SHARE * room_mib
        ):
            summary = (
                f"Tensors on GPU {gpu.index} peaked at {peak.max:,.0f} of {room_mib:,.0f} MiB, "
                "so the fit is close to running out of memory."
            )
            evidence = {"gpu": gpu.index, "allocator_peak_mib": peak.max, "limit_mib": room_mib}
            severity: Severity = (
                "warning" if used.max >= limits.MEMORY_PEAK_SHARE * room_mib else "info"
            )
            found.append(Finding("memory_pressure", severity, summary, fix, evidence, None, 0.0))
    return _worst(found)


def _worst(findings: list[Finding]) -> Finding | None:
    return max(findings, key=lambda f: (f.severity != "info", f.time_lost_s or 0.0), default=None)


RULES: tuple[Callable[[Report], Finding | None], ...] = (
    gpu_unused,
    weights_on_cpu,
    rnn_not_cudnn,
    xla_disabled,
    precision,
    throttled,
    gpu_shared,
    memory_pressure,
)
