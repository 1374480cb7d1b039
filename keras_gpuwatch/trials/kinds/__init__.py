"""The trials, and which of them a diagnosis calls for."""

from keras_gpuwatch.diagnosis.facts import is_on_gpu
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.trials.kinds import inputs, model
from keras_gpuwatch.trials.kinds.base import Kind

KINDS: dict[str, Kind] = {
    kind.id: kind
    for kind in (
        inputs.ReadyBatches(),
        inputs.LoaderWorkers(),
        inputs.ParallelMap(),
        inputs.Cache(),
        inputs.Prefetch(),
        model.WithoutCallback(),
        model.JitCompile(),
        model.StepsPerExecution(),
        model.MixedPrecision(),
        model.BatchSize(),
        model.OnCpu(),
    )
}


def chosen(report: Report, has_unrun_callbacks: bool) -> list[str]:
    """The findings' own trials, in their order, and then the others that bear on the verdict."""
    ids = [finding.trial for finding in report.findings if finding.trial]
    if "ready_batches" in ids:
        is_pipeline = report.inputs.loader.kind == "tf.data"
        ids += ["parallel_map", "cache", "prefetch"] if is_pipeline else ["loader_workers"]
    if report.verdict != "input_bound":
        on_gpu = is_on_gpu(report)
        ids += ["mixed_precision"] if on_gpu else []
        ids += ["jit_compile", "steps_per_execution", "batch_size"]
        ids += ["on_cpu"] if on_gpu else []
    ids += ["without_callback"] if has_unrun_callbacks else []
    return list(dict.fromkeys(ids))
