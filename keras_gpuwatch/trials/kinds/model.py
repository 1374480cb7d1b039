"""Trials that change how the model is compiled, built or called."""

import contextlib
from dataclasses import replace
from typing import Any

import psutil

from keras_gpuwatch.backends.keras.call import with_batch_hooks
from keras_gpuwatch.backends.registry import devices_for
from keras_gpuwatch.diagnosis.facts import is_on_gpu, listed, of_whole, used_gpus
from keras_gpuwatch.diagnosis.rules.dispatch import steps_per_execution
from keras_gpuwatch.diagnosis.rules.kernels import best_policy
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.store.reports import fits_under, read_fit
from keras_gpuwatch.trials.job import Candidate, Known, Setup, Skip
from keras_gpuwatch.trials.kinds.base import Kind
from keras_gpuwatch.trials.kinds.inputs import edited

_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")


def _as_variant(known: Known, line: str, **changes: Any) -> Candidate:
    if known.job.runner.is_loop:
        raise Skip("in a hand-written loop, only the batches can be changed")
    return Candidate(line, lambda setup: replace(setup, variant=setup.variant._replace(**changes)))


class WithoutCallback(Kind):
    id, line = "without_callback", "The fit without its costliest callback"

    def candidates(self, known: Known) -> list[Candidate]:
        running = {type(one).__name__ for one in known.job.base.callbacks}
        timed = [one for one in known.report.time_detail.callbacks if one.name in running]
        if known.epoch_steps is None:
            timed = [one for one in timed if one.in_hooks_s("on_train_batch")]
        is_costly = any(finding.id == "slow_callback" for finding in known.report.findings)
        if known.job.unrun_callbacks and not is_costly:
            raise Skip(self._from_a_watched_fit(known))
        if not timed:
            raise Skip("no callback takes time" + ("" if known.epoch_steps else " between steps"))
        name = timed[0].name

        def apply(setup: Setup) -> Setup:
            kept = tuple(one for one in setup.callbacks if type(one).__name__ != name)
            return replace(setup, callbacks=kept)

        changes = f"Whatever `{name}` logs, saves or steers is lost."
        return [Candidate(f"Take `{name}` out of `callbacks`.", apply, changes)]

    def _from_a_watched_fit(self, known: Known) -> str:
        names = [type(one).__name__ for one in known.job.unrun_callbacks]
        why = f"{listed(names)} may write, and so ran in no trial"
        with contextlib.suppress(ReportError):
            fits = fits_under(known.report.environment.settings.log_dir or "")
            for report in (read_fit(fit.paths) for fit in reversed(fits[-20:])):
                times = [one for one in report.time_detail.callbacks if one.name in names]
                if times and report.model_name == known.report.model_name:
                    share = of_whole(report, times[0].total_s)
                    return f"{why}. When it was last watched, `{times[0].name}` took {share}"
        return f"{why}. A run with `KERAS_GPUWATCH=1` times each callback"


class JitCompile(Kind):
    id, line = "jit_compile", "Pass `jit_compile=True` to `compile`."

    def candidates(self, known: Known) -> list[Candidate]:
        settings = known.report.environment.settings
        if settings.jit_compile and not settings.eager:
            raise Skip("the model is compiled that way already")
        if not settings.eager:
            return [_as_variant(known, self.line, jit_compile=True)]
        line = "Remove `run_eagerly=True` from `compile`"
        ways = [_as_variant(known, f"{line}.", compiled=True)] if settings.backend != "jax" else []
        line += ", and pass `jit_compile=True`."
        return [*ways, _as_variant(known, line, compiled=True, jit_compile=True)]


class StepsPerExecution(Kind):
    id, line = "steps_per_execution", "`steps_per_execution` in `compile`"

    def candidates(self, known: Known) -> list[Candidate]:
        count = steps_per_execution(known.report)
        line = f"Pass `steps_per_execution={count}` to `compile`."
        candidate = _as_variant(known, line, steps_per_execution=count)
        if count is None:
            raise Skip("it gains nothing on torch or eagerly, and must divide `steps_per_epoch`")
        hooks = (*known.job.unrun_callbacks, *known.job.base.callbacks)
        names = [type(one).__name__ for one in with_batch_hooks(hooks, *_BATCH_HOOKS)]
        changes = f"The batch hooks of {listed(names)} run once in {count} steps."
        return [replace(candidate, changes_training=changes if names else None)]


class MixedPrecision(Kind):
    id, line = "mixed_precision", "A mixed-precision policy"

    def candidates(self, known: Known) -> list[Candidate]:
        policy = min(map(best_policy, used_gpus(known.report)), default="mixed_bfloat16")
        if policy == "float32":
            raise Skip("this card has no tensor cores")
        line = (
            f'Call `keras.mixed_precision.set_global_policy("{policy}")` before building the '
            'model, and give the last layer `dtype="float32"`.'
        )
        changes = "Layers compute in 16 bits, so results differ slightly."
        return [replace(_as_variant(known, line, policy=policy), changes_training=changes)]


class BatchSize(Kind):
    id, line = "batch_size", "A larger batch"

    def candidates(self, known: Known) -> list[Candidate]:
        size, kind = known.report.environment.settings.batch_size, known.report.inputs.loader.kind
        if not size or kind not in ("arrays", "tf.data", "DataLoader"):
            raise Skip("this loader makes its own batches")
        factors = [factor for factor in (2, 4) if factor <= (known.epoch_steps or factor)]
        if not factors:
            raise Skip("one batch holds all the data")
        return [self._times(known, size, factor) for factor in factors]

    def afterwards(self, known: Known, speedup: float) -> str | None:
        report, placement = known.report, known.report.devices.placement
        devices = devices_for(report.environment.settings.backend)
        if devices is None or placement is None or not placement.on_gpu:
            return f"The process then holds {psutil.Process().memory_info().rss / 2**20:,.0f} MiB."
        peak = devices.accelerator(placement.step_devices[0]).allocator().get("allocator_peak_mib")
        return f"Tensors have peaked at {peak:,.0f} MiB, in any trial so far." if peak else None

    def _times(self, known: Known, size: int, factor: int) -> Candidate:
        loader = known.report.inputs.loader

        def apply(setup: Setup) -> Setup:
            arguments = dict(setup.arguments)
            if arguments.get("steps_per_epoch"):
                arguments["steps_per_epoch"] = max(arguments["steps_per_epoch"] // factor, 1)
            if loader.kind == "arrays":
                arguments["batch_size"] = size * factor
            elif loader.kind == "DataLoader":
                from keras_gpuwatch.backends.torch.loaders import with_batch_size

                if setup.data.batch_size is None:
                    raise Skip("this loader makes its own batches")
                setup = replace(setup, data=with_batch_size(setup.data, size * factor))
            else:
                from keras_gpuwatch.backends.tensorflow.rebuild import remade

                stage = next(
                    (s for s in loader.stages if "Batch" in s.kind and s.size == size), None
                )
                if stage is None:
                    raise Skip("the pipeline has no `batch` of that size")
                setup = edited(
                    known, stage, lambda node: remade(node, batch_size=size * factor), setup
                )
            return replace(setup, arguments=arguments, batch_factor=factor)

        changes = f"This changes training: an epoch has 1/{factor} of the optimizer's steps."
        return Candidate(f"Use `batch_size={size * factor}`, in place of {size}.", apply, changes)


class OnCpu(Kind):
    id, line, is_advice = "on_cpu", "Run with `CUDA_VISIBLE_DEVICES=-1`, on the CPU.", False

    def candidates(self, known: Known) -> list[Candidate]:
        if not is_on_gpu(known.report):
            raise Skip("the model is on the CPU already")
        return [_as_variant(known, self.line, on_cpu=True)]

    def afterwards(self, known: Known, speedup: float) -> str | None:
        return f"So the GPU trains this {1 / speedup:.2g} times as fast as the CPU."
