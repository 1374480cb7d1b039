"""Findings that advise workers for a loader written in Python: how many, and of which kind."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.rules.slowdown import slowdown
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.diagnosis.worker_plan import WorkerPlan, plan_workers, processes_for_threads
from keras_gpuwatch.record.report import Finding, Report

FEWER_BYTES = "return fewer bytes, such as uint8 images that a `Rescaling` layer converts"


def python_loader(report: Report) -> Finding | None:
    """`serial_loader` where threads would help, `gil_bound_loader` where only processes would."""
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_starved or supply.is_saturated:
        return None
    loader, gil_bound = supply.loader, supply.is_gil_bound
    if loader.workers is None or loader.kind not in ("PyDataset", "generator", "DataLoader"):
        return None
    if (supply.workers_keep_up and not gil_bound) or _wait_mostly_grew(supply):
        return None
    plan = plan_workers(supply)
    if (plan.workers <= loader.workers and not gil_bound) or not supply.is_worth(plan.saved_s):
        return None
    processes = gil_bound or loader.processes
    return costed(
        report,
        "gil_bound_loader" if gil_bound else "serial_loader",
        lost_s=plan.saved_s,
        ends_stalls=supply.workers_end_stalls,
        summary=_summary(supply, plan),
        fix=_more_workers(supply, plan.workers, plan.queue, processes) + _also(supply, plan),
        workers=plan.workers,
        max_queue_size=plan.queue,
        torch_threads=plan.torch_threads,
        use_multiprocessing=processes,
        batch_ms=plan.work_ms,
        gil_share=supply.load.loader_gil_share,
    )


def stalled_by_threads(report: Report) -> Finding | None:
    """torch takes the GIL back after every op, so its stalls can be too many to size."""
    supply = supply_of(report)
    if supply is None or supply.is_starved or not supply.is_gil_bound:
        return None
    loader, share = supply.loader, supply.gil_share
    if report.environment.settings.backend != "torch" or not loader.workers or supply.cores < 2:
        return None
    workers = processes_for_threads(supply)
    return costed(
        report,
        "gil_bound_loader",
        lost_s=share * (report.time_s.compute or 0.0),
        predicts=False,
        summary=(
            f"The threads of the {loader.kind} `{loader.name}` hold the GIL {share:.0%} of the "
            "time. That stalls the model's own Python, and the stalls are counted as compute."
        ),
        fix=_more_workers(supply, workers, thresholds.QUEUE_BATCHES, processes=True),
        workers=workers,
        max_queue_size=thresholds.QUEUE_BATCHES,
        use_multiprocessing=True,
        gil_share=share,
    )


def _wait_mostly_grew(supply: Supply) -> bool:
    decay = slowdown(supply.report)
    if decay is None or decay.evidence["part"] != "input_wait":
        return False
    return bool(decay.evidence["early_ms"] <= (1 - thresholds.GROWTH_OF_WAIT) * supply.wait_ms)


def _summary(supply: Supply, plan: WorkerPlan) -> str:
    loader = supply.loader
    text = f"The {loader.kind} `{loader.name}` takes {plan.work_ms:.3g} ms per batch"
    if supply.is_gil_bound:
        text += ", in Python code that holds the GIL, so threads cannot share the work."
    elif (loader.workers or 0) > 1:
        text += f", and its {loader.workers} workers cannot keep up."
    else:
        text += " and makes them one at a time."
    if plan.slowest_ms:
        text += f" The slowest take {plan.slowest_ms:,.0f} ms, and the advice leaves room for them."
    return text


def _also(supply: Supply, plan: WorkerPlan) -> str:
    """The sentences that follow the advice on workers, if any."""
    text, mib = "", supply.batch_mib
    if threads := plan.torch_threads:
        text += f" Call `torch.set_num_threads({threads})` too, to leave the workers their cores."
    if plan.gil_limits:
        text += (
            " Part of each batch is Python that holds the GIL, which limits threads, so "
            "`use_multiprocessing=True` may gain more."
        )
    limits_gain = plan.moving_ms >= thresholds.MOVING_LIMITS_GAIN * supply.busy_ms
    if limits_gain and mib >= thresholds.LARGE_BATCH_MIB:
        text += f" Moving batches of {mib:.3g} MiB limits the gain, so also {FEWER_BYTES}."
    if (held_mib := plan.queue * supply.queued_mib) > thresholds.QUEUE_MIB:
        text += (
            f" Check that you have {held_mib / 1024:.1f} GiB of RAM free for the queued batches."
        )
    return text


def _more_workers(supply: Supply, workers: int, queue: int, processes: bool) -> str:
    environment = supply.report.environment
    if supply.loader.kind == "DataLoader":
        return f"Create it with `num_workers={workers}, persistent_workers=True`."
    if environment.settings.loop == "custom":
        pool = "processes" if processes else "threads"
        return f"Make batches ahead of the loop in {workers} {pool}, as tf.data or a DataLoader do."
    arguments = f"workers={workers}" + (", use_multiprocessing=True" if processes else "")
    if queue > thresholds.QUEUE_BATCHES:
        arguments += f", max_queue_size={queue}"
    keras2 = environment.settings.keras2
    where = f"pass `{arguments}` to `fit`" if keras2 else f"call `super().__init__({arguments})`"
    if supply.loader.kind == "generator":
        base = "Sequence" if keras2 else "PyDataset"
        return f"A generator cannot run in parallel: make it a `keras.utils.{base}` and {where}."
    return f"Load in parallel: {where}{'' if keras2 else ' in its constructor'}."
