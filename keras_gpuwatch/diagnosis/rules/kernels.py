"""A model that is on a GPU but cannot use its fast kernels."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes.model import best_policy, mixed_precision
from keras_gpuwatch.diagnosis.facts import compute_s, gpu_busy_pct, is_on_gpu, listed, used_gpus
from keras_gpuwatch.diagnosis.rules.layers import to_pipeline
from keras_gpuwatch.record.devices import LayerNote, ModelTraits
from keras_gpuwatch.record.report import Report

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
_SAME_MODEL = {"unroll", "use_cudnn", "cell"}
_AUGMENTING = ("Rand", "AugMix", "CutMix", "MixUp")
_FAST_FLOAT64 = (6.0, 7.0, 8.0, 9.0, 10.0)  # the data-centre cards from P100 to B200
_FAST_FLOAT16_BEFORE_VOLTA = (5.3, 6.0, 6.2)


def rnn_not_cudnn(report: Report) -> Iterator[Cause]:
    """Find recurrent layers whose arguments rule out cuDNN's kernel."""
    traits = _traits_on_gpu(report)
    if traits is None or not traits.off_cudnn or not any(gpu.uuid for gpu in used_gpus(report)):
        return  # only an NVIDIA card has cuDNN
    at_fault = (argument for note in traits.off_cudnn for argument in note.arguments)
    arguments = list(dict.fromkeys(at_fault))
    names = list(dict.fromkeys(argument.partition("=")[0] for argument in arguments))
    fix = ", and ".join(_INSTEAD.get(name, f"remove `{name}`") for name in names)
    fix = f"{fix[0].upper()}{fix[1:]}."
    if not _SAME_MODEL.issuperset(names):
        fix += " That changes the model, and what it learns."
    on_jax = report.environment.settings.backend == "jax"
    if on_jax:
        fix += " Time both ways: on JAX, XLA's own loop can be the faster one."
    yield Cause(
        "rnn_not_cudnn",
        f"{_named(traits.off_cudnn)} cannot use the fast cuDNN kernel, because of "
        f"{listed(arguments)}.",
        Advice(fix),
        0.0 if on_jax else compute_s(report) * thresholds.LOSS_OFF_CUDNN,
        Cost.ESTIMATE,
        Part.STEP,
        {"layers": {note.name: list(note.arguments) for note in traits.off_cudnn}},
        owned_s=compute_s(report),
    )


def xla_disabled(report: Report) -> Iterator[Cause]:
    """Find layers that turn XLA off for the whole model."""
    traits = _traits_on_gpu(report)
    settings = report.environment.settings
    if traits is None or not traits.without_xla or settings.jit_compile is not False:
        return
    if settings.backend == "tensorflow":
        # Each of these keeps XLA off whatever the other layers are.
        distributed = settings.workers > 1 or len(used_gpus(report)) > 1
        if traits.recurrent_layers or traits.xla_is_refused or settings.eager or distributed:
            return
    elif settings.backend != "jax":
        return
    # Without XLA, JAX runs op by op.
    on_jax = settings.backend == "jax"
    loss = thresholds.LOSS_CPU_FOR_GPU if on_jax else thresholds.LOSS_NO_XLA
    random = [note.name for note in traits.without_xla if note.kind.startswith(_AUGMENTING)]
    fixed = [note.name for note in traits.without_xla if note.name not in random]
    fixes = []
    if random:
        fixes.append(to_pipeline(random, augments=True))
    if fixed:
        fixes.append(to_pipeline(fixed, augments=False))
    if not on_jax:
        fixes.append("Time both ways: XLA can also be slower.")
    turn = "turns" if len(traits.without_xla) == 1 else "turn"
    yield Cause(
        "xla_disabled",
        f"{_named(traits.without_xla)} {turn} XLA off for the whole model.",
        Advice(" ".join(fixes)),
        compute_s(report) * loss,
        Cost.ESTIMATE if on_jax else Cost.REMARK,
        Part.STEP,
        {"layers": [note.name for note in traits.without_xla]},
        owned_s=compute_s(report),
    )


def precision(report: Report) -> Iterator[Cause]:
    """Find a dtype that the card is slow at, or a busy card that is faster in 16 bits."""
    traits = _traits_on_gpu(report)
    gpus = [gpu for gpu in used_gpus(report) if gpu.compute_capability]
    if traits is None or traits.dtype_policy is None or not gpus:
        return
    gpu = min(gpus, key=lambda gpu: gpu.compute_capability or 0.0)
    policy = traits.dtype_policy
    capability = gpu.compute_capability or 0.0
    card = gpu.name or f"GPU {gpu.index}"
    dtype = policy.removeprefix("mixed_")
    best = "float32" if dtype == "float64" else best_policy(report, gpu)
    unsuited = {
        "float64": capability not in _FAST_FLOAT64,
        "bfloat16": capability < 8,
        "float16": capability < 7 and capability not in _FAST_FLOAT16_BEFORE_VOLTA,
    }
    is_limit = (gpu_busy_pct(report) or 0.0) >= thresholds.BUSY_PCT
    if unsuited.get(dtype):
        summary = f"The dtype policy is `{policy}`, and the {card} has no fast {dtype}."
        loss, cost = thresholds.LOSS_WRONG_PRECISION, Cost.ESTIMATE
    elif policy == "float32" and best != policy and is_limit and report.verdict != "input_bound":
        summary = f"The {card} is the limit, and its tensor cores are fastest in 16 bits."
        loss, cost = thresholds.LOSS_NO_MIXED_PRECISION, Cost.REMARK
    else:
        return
    if best == "float32":
        fix = 'Call `keras.mixed_precision.set_global_policy("float32")` before building the model.'
        if dtype == "float64":
            fix += " Results then have 7 digits, not 16."
        advice = Advice(fix)
    else:
        advice = mixed_precision(report)
    evidence = {"dtype_policy": policy, "compute_capability": capability}
    yield Cause(
        "precision",
        summary,
        advice,
        compute_s(report) * loss,
        cost,
        Part.STEP,
        evidence,
        owned_s=compute_s(report),
    )


def _traits_on_gpu(report: Report) -> ModelTraits | None:
    return report.devices.model if is_on_gpu(report) else None


def _named(notes: tuple[LayerNote, ...]) -> str:
    if len(notes) == 1:
        return f"The {notes[0].kind} layer `{notes[0].name}`"
    return f"The layers {listed([note.name for note in notes])}"
