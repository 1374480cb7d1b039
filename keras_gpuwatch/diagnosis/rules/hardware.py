"""Findings about the GPU: whether the model is on it, and what state the card is in."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import next_steps, thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.facts import compute_s, reading, used_gpus
from keras_gpuwatch.diagnosis.no_gpu import NAMES, why_no_gpu
from keras_gpuwatch.record.report import Report


def gpu_unused(report: Report) -> Iterator[Cause]:
    """Find a model that runs on the CPU of a machine with a GPU, and say why."""
    devices = report.devices
    placement = devices.placement
    machine = devices.machine
    framework = devices.framework
    if placement is None or machine is None or framework is None or framework.backend not in NAMES:
        return
    if placement.on_gpu or not all(label.startswith("CPU") for label in placement.step_devices):
        return
    causes = why_no_gpu(machine, framework)
    cause = next((cause for cause in causes if cause.deliberate), causes[0])
    name = "GPU"
    if machine.cards and machine.cards[0].name:
        name = machine.cards[0].name
    fix = cause.fix
    cost = Cost.BLOCKER
    owned_s = compute_s(report)
    if cause.id == "placed_on_cpu":
        fix += f" {next_steps.command(report, 'doctor')} checks that the GPU works."
        cost = Cost.FAULT
    if cause.deliberate:
        cost = Cost.REMARK
        owned_s = 0.0
    yield Cause(
        "gpu_unused",
        f"The model runs on the CPU and not on this machine's {name}, because {cause.reason}.",
        Advice(fix),
        owned_s * thresholds.LOSS_CPU_FOR_GPU,
        cost,
        evidence={"causes": [cause.id for cause in causes], "gpus": len(machine.cards)},
        lies_in="compute",
        owned_s=owned_s,
    )


def weights_on_cpu(report: Report) -> Iterator[Cause]:
    """Find a model on a GPU that has some of its weights on the CPU."""
    placement = report.devices.placement
    if placement is None or not placement.on_gpu or placement.weights_on_gpu_pct is None:
        return
    on_cpu_pct = 100 - placement.weights_on_gpu_pct
    layers = [layer for layer in placement.layers if any("CPU" in d for d in layer.devices)]
    if on_cpu_pct < thresholds.WEIGHTS_ON_CPU_PCT or not layers:
        return
    largest = max(layers, key=lambda layer: layer.parameters)
    others = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
    is_torch = report.environment.settings.backend == "torch"
    fix = "Build or load the model outside any CPU scope"
    if is_torch:
        fix = 'Call `model.to("cuda")`'
    yield Cause(
        "weights_on_cpu",
        f"{on_cpu_pct:.0f}% of the weights are on the CPU (layer `{largest.name}`{others}), "
        "so every step copies data between the CPU and the GPU.",
        Advice(f"{fix}, unless these weights are too large for the GPU."),
        compute_s(report) * thresholds.LOSS_CPU_FOR_GPU * on_cpu_pct / 100,
        Cost.FAULT,
        evidence={
            "weights_on_cpu_pct": on_cpu_pct,
            "layers": [layer.name for layer in layers[:10]],
        },
        lies_in="compute",
        owned_s=compute_s(report),
    )


def throttled(report: Report) -> Iterator[Cause]:
    """Find each card that is slowed by heat, its hardware brake or its power limit."""
    for gpu in used_gpus(report):
        slowed = reading(gpu, "throttled")
        capped = reading(gpu, "at_power_limit")
        clock = reading(gpu, "sm_clock_mhz")
        top_mhz = gpu.max_sm_clock_mhz
        speed = min(clock.mean / top_mhz, 1.0) if clock and top_mhz else None
        cost = Cost.FAULT
        if (
            slowed
            and slowed.mean >= thresholds.THROTTLED_SHARE
            and round(slowed.mean * slowed.samples) >= thresholds.THROTTLED_SAMPLES
        ):
            share = slowed.mean
            heat = reading(gpu, "throttled_by_heat")
            if heat and heat.mean >= share / 2:
                why = "heat"
                fix = "Improve the cooling: check the fans, the airflow and dust."
            else:
                why = "its hardware brake"
                fix = "Check the power supply, its cables and the cooling."
        elif (
            capped
            and capped.mean >= thresholds.POWER_CAPPED_SHARE
            and speed is not None
            and speed < thresholds.POWER_CAPPED_CLOCK
        ):
            share = capped.mean
            cost = Cost.REMARK
            why = "its power limit"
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
        loss = share * thresholds.LOSS_THROTTLED
        if speed is not None:
            loss = min(1 - speed, share)
        lost_s = compute_s(report) * loss
        yield Cause(
            "throttled",
            f"{summary}.",
            Advice(fix),
            lost_s,
            cost,
            evidence=evidence,
            lies_in="compute",
            owned_s=compute_s(report),
        )


def gpu_shared(report: Report) -> Iterator[Cause]:
    """Find each card that other processes keep busy, or whose memory they hold."""
    fix = "See who with `nvidia-smi`. Stop them, or pick a free card with `CUDA_VISIBLE_DEVICES`."
    for gpu in used_gpus(report):
        busy = reading(gpu, "others_utilization_pct")
        held = reading(gpu, "others_memory_mib")
        if busy and busy.mean >= thresholds.OTHERS_UTILIZATION_PCT:
            summary = f"Other processes kept GPU {gpu.index} at least {busy.mean:.0f}% busy."
            evidence = {"gpu": gpu.index, "others_utilization_pct": busy.mean}
            lost_s = compute_s(report) * busy.mean / 100
            yield Cause(
                "gpu_shared",
                summary,
                Advice(fix),
                lost_s,
                Cost.FAULT,
                evidence=evidence,
                lies_in="compute",
                owned_s=compute_s(report),
            )
        elif (
            held
            and gpu.memory_total_mib
            and held.mean >= thresholds.OTHERS_MEMORY_SHARE * gpu.memory_total_mib
        ):
            summary = (
                f"Other processes held at least {held.mean:,.0f} of GPU {gpu.index}'s "
                f"{gpu.memory_total_mib:,.0f} MiB."
            )
            evidence = {"gpu": gpu.index, "others_memory_mib": held.mean}
            yield Cause("gpu_shared", summary, Advice(fix), 0.0, Cost.REMARK, evidence=evidence)
