"""Findings about a model that is on a GPU but cannot use its fast kernels."""

from dataclasses import replace
from typing import Any

from keras_gpuwatch.diagnosis import gpu_thresholds as limits
from keras_gpuwatch.diagnosis.costs import costed
from keras_gpuwatch.diagnosis.gpu_common import compute_s, reading, used_gpus
from keras_gpuwatch.diagnosis.pace import behind_loader
from keras_gpuwatch.record.devices import LayerNote, ModelTraits
from keras_gpuwatch.record.report import Finding, Report

_INSTEAD = {
    "activation": 'use `activation="tanh"`',
    "recurrent_activation": 'use `recurrent_activation="sigmoid"`',
    "recurrent_dropout": "use `dropout` in place of `recurrent_dropout`",
    "unroll": "remove `unroll=True`",
    "use_bias": "remove `use_bias=False`",
    "reset_after": "use `reset_after=True`",
    "use_cudnn": "remove `use_cudnn=False`",
    "cell": "use the `LSTM` or `GRU` layer in place of `RNN` around a cell",
}
_FAST_FLOAT64 = (6.0, 7.0, 8.0, 9.0, 10.0)  # the data-centre cards from P100 to B200
_FAST_FLOAT16_BEFORE_VOLTA = (5.3, 6.0, 6.2)


def rnn_not_cudnn(report: Report) -> Finding | None:
    traits = _traits_on_gpu(report)
    if traits is None or not traits.off_cudnn or not any(gpu.uuid for gpu in used_gpus(report)):
        return None  # only an NVIDIA card has cuDNN
    first = traits.off_cudnn[0]
    arguments = [argument for note in traits.off_cudnn for argument in note.arguments]
    names = dict.fromkeys(argument.partition("=")[0] for argument in arguments)
    finding = costed(
        report,
        "rnn_not_cudnn",
        lost_s=compute_s(report) * limits.LOSS_OFF_CUDNN,
        summary=f"{_named(traits.off_cudnn)} cannot use the fast cuDNN kernel, because of "
        + " and ".join(f"`{argument}`" for argument in first.arguments)
        + ".",
        fix="If the model allows it, "
        + ", and ".join(_INSTEAD.get(name, f"remove `{name}`") for name in names)
        + ".",
        predicts=False,
        layers={note.name: list(note.arguments) for note in traits.off_cudnn},
    )
    if report.environment.settings.backend != "jax":
        return behind_loader(report, finding)
    fix = f"{finding.fix} Time both ways: on JAX, XLA's own loop can be the faster one."
    return replace(finding, severity="info", fix=fix, time_lost_s=None)


def xla_disabled(report: Report) -> Finding | None:
    traits, settings = _traits_on_gpu(report), report.environment.settings
    if traits is None or not traits.without_xla or settings.jit_compile is not False:
        return None
    if settings.backend == "tensorflow":
        # Each of these keeps XLA off whatever the other layers are.
        distributed = settings.workers > 1 or len(used_gpus(report)) > 1
        if traits.recurrent_layers or settings.eager or distributed:
            return None
    elif settings.backend != "jax":
        return None
    # Without XLA, JAX runs op by op.
    loss = limits.LOSS_CPU_FOR_GPU if settings.backend == "jax" else limits.LOSS_NO_XLA
    finding = costed(
        report,
        "xla_disabled",
        lost_s=compute_s(report) * loss,
        summary=f"{_named(traits.without_xla)} turns XLA off for the whole model.",
        fix="Move such layers out of the model and into the input pipeline, as in "
        "`dataset.map(lambda x, y: (layer(x), y), num_parallel_calls=tf.data.AUTOTUNE)`.",
        predicts=False,
        layers=[note.name for note in traits.without_xla],
    )
    return behind_loader(report, finding)


def precision(report: Report) -> Finding | None:
    traits = _traits_on_gpu(report)
    gpus = [gpu for gpu in used_gpus(report) if gpu.compute_capability]
    if traits is None or traits.dtype_policy is None or not gpus:
        return None
    gpu = min(gpus, key=lambda gpu: gpu.compute_capability or 0.0)
    policy, capability = traits.dtype_policy, gpu.compute_capability or 0.0
    card = gpu.name or f"GPU {gpu.index}"
    tensor_cores = capability >= 7 and "GTX" not in card and "MX" not in card
    best = "float32"
    if tensor_cores:
        best = "mixed_bfloat16" if capability >= 8 else "mixed_float16"
    fix = f'Call `keras.mixed_precision.set_global_policy("{best}")` before building the model.'
    evidence: dict[str, Any] = {"dtype_policy": policy, "compute_capability": capability}

    if policy == "float32":
        busy = reading(gpu, "utilization_pct")
        is_limit = report.verdict == "compute_bound" and busy and busy.mean >= limits.BUSY_PCT
        if not (tensor_cores and is_limit):
            return None
        summary = f"The {card} is the limit, and `float32` makes little use of its tensor cores."
        lost_s = compute_s(report) * limits.LOSS_NO_MIXED_PRECISION
        return Finding("precision", "info", summary, fix, evidence, time_lost_s=lost_s)

    unsuited = {
        "float64": capability not in _FAST_FLOAT64,
        "bfloat16": capability < 8,
        "float16": capability < 7 and capability not in _FAST_FLOAT16_BEFORE_VOLTA,
    }
    dtype = policy.removeprefix("mixed_")
    if not unsuited.get(dtype):
        return None
    finding = costed(
        report,
        "precision",
        lost_s=compute_s(report) * limits.LOSS_WRONG_PRECISION,
        summary=f"The dtype policy is `{policy}`, and the {card} has no fast {dtype}.",
        fix=fix,
        predicts=False,
        **evidence,
    )
    return behind_loader(report, finding)


def _traits_on_gpu(report: Report) -> ModelTraits | None:
    placement = report.devices.placement
    return report.devices.model if placement and placement.on_gpu else None


def _named(notes: tuple[LayerNote, ...]) -> str:
    more = f", like {len(notes) - 1} more," if len(notes) > 1 else ""
    return f"The {notes[0].kind} layer `{notes[0].name}`{more}"
