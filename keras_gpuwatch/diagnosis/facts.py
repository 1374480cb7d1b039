"""Facts about a fit that several rules need."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.next_steps import verify_command
from keras_gpuwatch.record.devices import Gpu, Stat
from keras_gpuwatch.record.report import Report


def working_s(report: Report) -> float:
    """Return the time without first compilation and the watcher, which gains are of."""
    time = report.time_s
    return max(time.total - (time.compile or 0.0) - (time.watcher or 0.0), 1e-9)


def of_whole(report: Report, seconds: float) -> str:
    """Return a share, such as "74% of the fit".

    Every share that is shown is of the whole call, as in its bar.
    """
    whole = "the fit" if report.kind == "fit" else "the call"
    return f"{seconds / max(report.time_s.total, 1e-9):.0%} of {whole}"


def is_worth(report: Report, seconds: float) -> bool:
    """Whether a loss of so many seconds is large enough to mention."""
    return seconds >= thresholds.MENTION_SHARE * working_s(report)


def compute_s(report: Report) -> float:
    """Return the time that a faster device could shorten: all, where compute is unmeasured."""
    if report.time_s.compute is None:
        return working_s(report)
    return report.time_s.compute


def epoch_steps(report: Report) -> float:
    """Return the mean number of steps in an epoch so far."""
    return report.steps / max(report.time_detail.epochs, 1)


def is_on_cpu(report: Report) -> bool:
    placement = report.devices.placement
    return placement is not None and not placement.on_gpu


def is_on_gpu(report: Report) -> bool:
    placement = report.devices.placement
    return placement is not None and placement.on_gpu


def used_gpus(report: Report) -> list[Gpu]:
    return [gpu for gpu in report.devices.gpus if gpu.used_by_model]


def reading(gpu: Gpu, name: str) -> Stat | None:
    """Return the metric, if it has enough samples to go by."""
    least = thresholds.MIN_SAMPLES
    if name == "utilization_pct":
        least = thresholds.MIN_UTILIZATION_SAMPLES
    stat = gpu.readings.get(name)
    return stat if stat and stat.samples >= least else None


def gpu_busy_pct(report: Report) -> float | None:
    """Return the utilization of the model's busiest card."""
    if report.environment.settings.workers > 1:
        return None  # among workers, an idle card may be waiting for the others
    stats = (reading(gpu, "utilization_pct") for gpu in used_gpus(report))
    return max((stat.mean for stat in stats if stat), default=None)


def gpu_idle_s(report: Report) -> float | None:
    """Return the part of compute in which the GPU ran nothing, at least.

    Utilization is averaged over more than the steps, so it is all put down to them.
    """
    busy_pct = gpu_busy_pct(report)
    if busy_pct is None or not report.time_s.compute:
        return None
    return max(report.time_s.compute - max(busy_pct, 1.0) / 100 * working_s(report), 0.0)


def listed(names: "list[str] | tuple[str, ...]", most: int = 4) -> str:
    """Return the first few names, such as "`a`, `b` and `c`"."""
    items = [f"`{name}`" for name in names[:most]]
    if len(names) > most:
        items.append(f"{len(names) - most} more")
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def batch_shape(report: Report) -> str | None:
    """Return a batch's shapes, such as "(32, 400) and (32,)"."""
    return listed(list(map(str, report.inputs.batch_shapes))).replace("`", "") or None


def in_mib(mib: float) -> str:
    if mib < 1:
        return "under 1 MiB"
    if mib >= 1024:
        return f"about {mib / 1024:,.1f} GiB"
    return f"about {mib:,.0f} MiB"


def fits_in_memory(report: Report, mib: float) -> bool:
    """Whether so much may be kept in the host's memory. Where that is unknown, it may."""
    free_mib = report.inputs.load.free_memory_mib if report.inputs.load else None
    return free_mib is None or mib <= thresholds.CACHE_MEMORY_SHARE * free_mib


def then_verify(report: Report, fix: str) -> str:
    """Add how to check an edit that is larger than a patch, and is meant to train the same."""
    if report.kind != "fit" or report.environment.settings.loop != "fit":
        return fix
    return f"{fix} Check the edit with {verify_command(report)}."


def at(place: str | None) -> str:
    """Return a place in brackets, after a space, or else ""."""
    return f" ({place})" if place else ""
