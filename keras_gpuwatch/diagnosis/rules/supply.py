"""Findings about input of any kind: the wait itself, full cores and slow storage."""

from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.rules.loaders import FEWER_BYTES
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.report import Finding, Report

_FIRST_AID = {
    "tf.data": "Speed up the pipeline's slowest stage, or `cache()` its output.",
    "arrays": "Use a larger `batch_size`, and arrays that are in memory and already float32.",
    "grain": "Raise `worker_count`, or use `mp_prefetch` or more `ReadOptions.num_threads`.",
}
_RECEIVE_FASTER = (
    "The workers keep up, but receiving their batches is slow. Put fewer or smaller tensors in a "
    "batch, or on a GPU pass `pin_memory=True`, which receives them in the background."
)


def input_bound(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.share < thresholds.INPUT_WARNING:
        return None
    crowds = " The loader also takes cores from compute." * supply.is_worth(supply.crowding_s)
    fix = _FIRST_AID.get(
        supply.loader.kind, "Make batches faster, or prepare the data once beforehand."
    )
    if supply.workers_keep_up:
        fix = _pass_faster(supply) if supply.loader.kind == "PyDataset" else _RECEIVE_FASTER
    finding = costed(
        report,
        "input_bound",
        lost_s=supply.ceiling_s,
        ends_stalls=supply.workers_end_stalls,
        summary=(
            f"The model waits for input {supply.share:.0%} of each step "
            f"({supply.wait_ms:.3g} of {supply.step_ms:.3g} ms).{crowds}"
        ),
        fix=fix,
        input_wait_share=supply.share,
        input_wait_ms=supply.wait_ms,
    )
    if supply.waits_only_at_first:
        summary = "Only the first epoch waits for input, as it does while a cache fills."
        return replace(finding, severity="info", summary=summary, fix="None needed.", speedup=None)
    critical = supply.share >= thresholds.INPUT_CRITICAL
    return replace(finding, severity="critical" if critical else "warning")


def _pass_faster(supply: Supply) -> str:
    mib = supply.batch_mib
    cause = "The workers keep up, but passing their batches to TensorFlow is slow"
    if mib >= thresholds.LARGE_BATCH_MIB:
        return f"{cause} at {mib:.3g} MiB each, so {FEWER_BYTES}."
    fix = f"{cause}. Use a larger batch size, or fewer arrays in a batch."
    if not supply.loader.processes:
        fix += " If `__getitem__` loops in pure Python, try `use_multiprocessing=True`."
    return fix


def cpu_saturated(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_saturated:
        return None
    if supply.loader.kind == "arrays":  # there is no loader to blame
        return None
    subject, lost_s = "Input is slow and", supply.ceiling_s
    if not supply.is_starved:
        if not supply.loader_crowds_model:
            return None
        wanted = supply.load.loader_cores or 0.0
        subject = "The loader takes cores from the model, and"
        lost_s = (report.time_s.compute or 0.0) * wanted / (wanted + supply.load.cores)
    finding = costed(
        report,
        "cpu_saturated",
        lost_s=lost_s,
        predicts=False,
        summary=(
            f"{subject} the CPU is already full ({supply.busy_cores:.1f} of "
            f"{supply.load.cores:g} cores busy), so more workers would not help."
        ),
        fix=(
            "Do less work per batch: cache the prepared data, or decode and resize it once "
            "beforehand. Otherwise get more cores, or stop what else is using them."
        ),
        busy_cores=supply.busy_cores,
        process_cores=supply.load.process_cores,
        cores=supply.load.cores,
    )
    # Where a stage that the user never made parallel fills the cores, that stage is the news.
    slow, ours = report.inputs.slow_stage, supply.load.process_cores / (supply.busy_cores or 1.0)
    if slow and slow.stage.parallel_calls is None and ours >= thresholds.CPU_SATURATED:
        return replace(finding, severity="info", time_lost_s=None)
    return finding


def slow_storage(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_starved:
        return None
    load = supply.load
    # Results from loader processes arrive through pipes, which count as file reads too.
    from_files = 0.0 if supply.loader.processes else load.file_read_mib_per_s or 0.0
    rate = max(load.disk_read_mib_per_s or 0.0, from_files)
    if rate < thresholds.HEAVY_READ_MIB_PER_S or not supply.is_idle or supply.workers_keep_up:
        return None
    return costed(
        report,
        "slow_storage",
        lost_s=supply.wait_cost_s + supply.drain_s,
        predicts=False,
        summary=(
            f"The fit waits for input while the CPU is mostly idle and files are read at "
            f"{rate:.3g} MiB/s, which points to slow storage."
        ),
        fix=(
            "Copy the data to a local SSD, pack small files into a few large ones, or cache it "
            "in memory after the first epoch."
        ),
        read_mib_per_s=rate,
        disk_read_mib_per_s=load.disk_read_mib_per_s,
        busy_cores=supply.busy_cores,
    )
