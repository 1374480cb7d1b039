"""What a model on the CPU loses to workers that make batches on the same cores."""

import math

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import model_is_on_cpu
from keras_gpuwatch.diagnosis.supply import Supply


def crowding_ms(supply: Supply, threads: int | None) -> float:
    """What workers would add to a step, with torch cut to `threads` if that is given."""
    report, load = supply.report, supply.load
    if load is None or not model_is_on_cpu(report):
        return 0.0
    if threads:
        return supply.busy_ms * (math.sqrt(supply.cores / threads) - 1)
    cores = load.loader_cores if load.worker_cores is None else load.worker_cores
    loader_ms = report.time_detail.loader_cpu_ms or (cores or 0.0) * supply.step_ms
    model_ms = load.process_cores * supply.step_ms - loader_ms
    filled = min(max(model_ms / (supply.busy_ms * supply.cores), 0.0), 1.0)
    factor = thresholds.CROWDING_ON_TORCH if _on_torch(supply) else thresholds.CROWDING
    # What the loader does during compute now is in `busy_ms` already.
    moved = supply.share if supply.loader.overlapped or supply.device_runs_behind else 1.0
    added_ms = filled * moved * loader_ms * min(factor / supply.cores, 1.0)
    return min(added_ms, supply.busy_ms)  # beyond that, the total CPU time is the limit


def torch_threads(supply: Supply, busy_workers: int, cpu_ms: float) -> int | None:
    """On a CPU torch has a thread per core, and all spin while one of them waits for its core."""
    if not _on_torch(supply) or not model_is_on_cpu(supply.report):
        return None
    left = max(supply.cores - busy_workers, 1)
    to_keep_up = math.ceil(supply.cores * supply.busy_ms / (cpu_ms / busy_workers))
    if max(left, to_keep_up) < supply.cores:
        return max(left, to_keep_up)
    gains = left < supply.cores and crowding_ms(supply, left) < crowding_ms(supply, None)
    return left if gains else None


def _on_torch(supply: Supply) -> bool:
    return supply.report.environment.settings.backend == "torch"
