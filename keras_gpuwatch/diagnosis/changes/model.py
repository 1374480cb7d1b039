"""Changes to how the model is compiled, built or called."""

import math

from keras_gpuwatch.diagnosis.changes.advice import (
    Advice,
    Refused,
    require_arguments_of_fit,
    the_call,
)
from keras_gpuwatch.diagnosis.facts import is_on_gpu, listed, used_gpus
from keras_gpuwatch.record import changes
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.record.report import Report

_MOST_STEPS = 32  # in one execution
_LONGEST_EXECUTION_MS = 250
_LARGEST_VALIDATION_MIB = 64  # of a batch
_FLOAT16, _BFLOAT16 = "mixed_float16", "mixed_bfloat16"


def jit_compile(report: Report) -> list[Advice]:
    """Propose compiling the step. An eager one on TensorFlow first becomes a plain graph."""
    settings = report.environment.settings
    _require_own_compile(report)
    if settings.jit_compile and not settings.eager:
        raise Refused("the model is compiled that way already")
    obstacle = _obstacle_to_jit(report)
    once = "Python in your layers then runs only once."
    remove = f"Remove `run_eagerly=True` from {_compile(report)}"
    ways = []
    if settings.eager and settings.backend == "tensorflow":
        text = f"{remove}, and any `tf.config.run_functions_eagerly`. {once}"
        as_graph = changes.Compile(jit=False, was_eager=True)
        ways.append(Advice(text, "jit_compile", changes=(as_graph,)))
    elif obstacle:
        raise Refused(f"Keras cannot compile this model that way, because of {obstacle}")
    if not obstacle:
        text = f"Pass `jit_compile=True` to {_compile(report)}."
        if settings.eager:
            unset = " Unset any JAX_DISABLE_JIT." if settings.backend == "jax" else ""
            text = f"{remove}, and pass `jit_compile=True`.{unset} {once}"
        change = changes.Compile(jit=True, was_eager=bool(settings.eager))
        ways.append(Advice(text, "jit_compile", changes=(change,)))
    return ways


def _obstacle_to_jit(report: Report) -> str | None:
    """Name what keeps Keras from compiling this model with XLA, if anything does."""
    settings, traits = report.environment.settings, report.devices.model
    if traits is None:
        return None
    if traits.xla_is_refused and not settings.keras2:
        return "op determinism or Apple's GPU"
    if traits.without_xla:
        return f"the layer {listed([note.name for note in traits.without_xla], 1)}"
    uses_cudnn = traits.recurrent_layers > len(traits.off_cudnn) and is_on_gpu(report)
    if uses_cudnn and settings.backend == "tensorflow":
        return "a cuDNN recurrent layer"
    return None


def no_jit_compile(report: Report) -> Advice:
    """Propose turning XLA off. It has slow kernels for some ops, and compiles for each shape."""
    settings = report.environment.settings
    _require_own_compile(report)
    if not settings.jit_compile or settings.eager:
        raise Refused("the model is not compiled that way")
    if settings.backend == "jax":
        raise Refused("without XLA, JAX runs op by op")
    text = f"Pass `jit_compile=False` to {_compile(report)}."
    return Advice(text, "no_jit_compile", {"jit_compile": False}, (changes.Compile(False),))


def steps_per_execution(report: Report) -> Advice:
    """Propose several steps for each call into the backend.

    Keras 3 never cuts an epoch's last execution, so the count must divide the steps asked for.
    """
    settings, traits = report.environment.settings, report.devices.model
    _require_own_compile(report)
    if settings.backend == "torch" or settings.eager:
        raise Refused("it gains nothing where the step runs op by op, as on torch")
    is_spread = settings.replicas > 1 or (traits is not None and traits.under_strategy)
    if is_spread and not settings.keras2 and settings.backend == "tensorflow":
        raise Refused("Keras 3 fails on it under a strategy")
    if settings.steps_per_execution >= _MOST_STEPS / 2:
        raise Refused(f"the model runs {settings.steps_per_execution} steps per execution already")
    limits = math.gcd(settings.steps_per_epoch or 0, settings.validation_steps or 0)
    most = min(_MOST_STEPS, _LONGEST_EXECUTION_MS / (report.step_ms.compute or 1e-9))
    counts = [
        n for n in range(int(most), 2 * settings.steps_per_execution - 1, -1) if limits % n == 0
    ]
    if most < 2 * settings.steps_per_execution:
        raise Refused("the steps are so long that starting them costs next to nothing")
    if not counts:
        raise Refused("no larger value divides `steps_per_epoch` and `validation_steps`")
    # On JAX, the steps that are left over at an epoch's end are compiled once more.
    steps = report.time_detail.first_epoch_steps or 0
    count = next((n for n in counts if steps % n == 0 and 2 * n >= counts[0]), counts[0])
    text = f"Pass `steps_per_execution={count}` to {_compile(report)}."
    if settings.batch_callbacks:
        names = listed(settings.batch_callbacks)
        text += f" The batch hooks of {names} then run once in {count} steps."
    change = changes.StepsPerExecution(count)
    return Advice(text, "steps_per_execution", {"steps_per_execution": count}, (change,))


def best_policy(report: Report, gpu: Gpu | None) -> str:
    """Return the 16-bit type that suits that card, this framework and model, or "float32"."""
    settings, traits = report.environment.settings, report.devices.model
    if settings.backend == "jax" and traits and traits.recurrent_layers and is_on_gpu(report):
        return "float32"  # cuDNN's LSTM has no 16-bit form there, and fails after tracing
    if gpu is None:  # Apple's GPUs before the M3 only emulate bfloat16, and a CPU has no float16
        return _FLOAT16 if is_on_gpu(report) else _BFLOAT16
    capability, name = gpu.compute_capability or 0.0, gpu.name or ""
    if capability < 7 or "GTX" in name or "MX" in name:  # no tensor cores
        return "float32"
    version = report.environment.versions.get("tensorflow", "").split(".")[:2]
    is_old = settings.backend == "tensorflow" and version in (["2", str(n)] for n in range(13))
    # Before 2.13 TensorFlow has few bfloat16 kernels for a GPU, and cuDNN's RNNs got none later.
    has_cudnn_rnn = settings.backend == "tensorflow" and traits and traits.recurrent_layers
    return _BFLOAT16 if capability >= 8 and not is_old and not has_cudnn_rnn else _FLOAT16


def mixed_precision(report: Report) -> Advice:
    """Propose the 16-bit type that suits the oldest card in use."""
    traits = report.devices.model
    gpus = [gpu for gpu in used_gpus(report) if gpu.compute_capability]
    oldest = min(gpus, key=lambda gpu: gpu.compute_capability or 0, default=None)
    policy = best_policy(report, oldest)
    if policy == "float32":
        raise Refused("this card, or this model on it, has no fast 16-bit type")
    if traits and traits.dtype_policy == policy:
        raise Refused(f"the model's policy is `{policy}` already")
    text = (
        f'Call `keras.mixed_precision.set_global_policy("{policy}")` before building the model, '
        'and give the last layer `dtype="float32"`. The layers before it lose precision.'
    )
    if report.environment.settings.loop == "custom":
        if policy == _FLOAT16:
            scaler = "keras.mixed_precision.LossScaleOptimizer"
            text += f" Your loop needs `{scaler}`, or gradients vanish."
        return Advice(text)
    return Advice(text, "mixed_precision", changes=(changes.Policy(policy),))


def batch_size(report: Report) -> list[Advice]:
    """Propose batches that are four times as large, and twice as large."""
    size, loader = report.environment.settings.batch_size, report.inputs.loader
    batching = [
        n for n, stage in enumerate(loader.stages) if "Batch" in stage.kind and stage.size == size
    ]
    if not size or not (batching or loader.kind in ("arrays", "DataLoader")):
        raise Refused("this loader makes its own batches")
    if loader.kind == "arrays":
        require_arguments_of_fit(report)
    steps = report.time_detail.first_epoch_steps
    if steps == 1:
        raise Refused("one batch holds all the data")
    return [
        Advice(
            f"Use `batch_size={size * factor}` in place of {size}. This changes training: an epoch "
            f"has 1/{factor} of the optimizer's steps, so the learning rate may need tuning.",
            "batch_size",
            changes=(changes.BatchSize(size * factor, factor, batching[-1] if batching else None),),
        )
        for factor in (4, 2)
        if factor <= (steps or factor)
    ]


def validation_batch_size(report: Report) -> Advice:
    """Propose larger validation batches, which fit since they have no backward pass."""
    settings, loader = report.environment.settings, report.inputs.validation_loader
    if loader is None or loader.kind != "arrays":
        raise Refused("only validation on arrays has a `validation_batch_size`")
    require_arguments_of_fit(report)
    if settings.validation_steps:
        raise Refused("with `validation_steps`, larger batches would validate on other samples")
    if settings.validation_batch_size or not settings.batch_size:
        raise Refused("the fit has a `validation_batch_size` already")
    validation = report.time_detail.validation
    if validation and validation.runs and validation.steps <= validation.runs:
        raise Refused("one batch holds all of the validation data already")
    size = settings.batch_size * _validation_factor(report.inputs.batch_mib)
    text = f"Pass `validation_batch_size={size}` to {the_call(report)}."
    change = changes.ValidationBatch(size)
    return Advice(text, "validation_batch_size", {"validation_batch_size": size}, (change,))


def _validation_factor(batch_mib: float | None) -> int:
    """Return how many training batches may make one of validation's."""
    batches_that_fit = _LARGEST_VALIDATION_MIB / batch_mib if batch_mib else 1
    if batches_that_fit >= 1000:
        return 16
    return 4 if batches_that_fit >= 4 else 2


def without_callback(report: Report) -> Advice:
    if not (timed := report.time_detail.callbacks):
        raise Refused("no callback that could be run here takes time")
    name = timed[0].name
    text = f"Take `{name}` out of `callbacks`. Whatever it logs, saves or steers is lost."
    return Advice(text, "without_callback", changes=(changes.WithoutCallback(name),))


def async_checkpoint(report: Report) -> Advice:
    _require_fit(report)
    if not any(callback.name == "ModelCheckpoint" for callback in report.time_detail.callbacks):
        raise Refused("no `ModelCheckpoint` takes time")
    if report.environment.settings.keras2:
        raise Refused(
            "a checkpoint can be written in the background only on Keras 3, and this is Keras 2"
        )
    text = (
        "Use `keras_gpuwatch.BackgroundCheckpoint` in place of `ModelCheckpoint`. It saves the "
        "same `.keras` or `.weights.h5` files while training goes on, from a copy of the weights "
        "in the host's memory."
    )
    return Advice(text, "async_checkpoint", changes=(changes.AsyncCheckpoint(),))


def ready_batches(report: Report) -> Advice:
    if report.inputs.loader.kind == "arrays":
        raise Refused("the data is arrays, which have no loader")
    text = "A few batches, replayed from memory."
    return Advice(text, "ready_batches", changes=(changes.ReadyBatches(),))


def on_cpu(report: Report) -> Advice:
    _require_fit(report)
    if not is_on_gpu(report):
        raise Refused("the model is on the CPU already")
    text = "Run with `CUDA_VISIBLE_DEVICES=-1`, on the CPU."
    return Advice(text, "on_cpu", changes=(changes.OnCpu(),))


def _compile(report: Report) -> str:
    """Name the call of `compile` that the user is to edit."""
    name = report.source.model
    if name and name.isidentifier() and name != "model":
        return f"`{name}`'s `compile`"
    if report.source.library and not name:
        return "`compile`, in your function that builds the model"
    return "`compile`"


def _require_own_compile(report: Report) -> None:
    _require_fit(report)
    if report.look and report.look.library_compiles:
        raise Refused("a library compiles the model, and only it can pass that argument")


def _require_fit(report: Report) -> None:
    if report.environment.settings.loop != "fit" or report.kind != "fit":
        raise Refused("in a hand-written loop, only the batches can be changed")
