"""Makes a job of the arguments of `fit`, in which nothing of the user's is written or used up."""

import inspect
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.backends.keras.call import members_of
from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.keras.state import own_copy
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.trials.callbacks import sorted_out
from keras_gpuwatch.trials.fit_runner import FitRunner
from keras_gpuwatch.trials.job import Job, Setup
from keras_gpuwatch.watch.attach import Member

_NOT_PASSED_ON = ("self", "x", "callbacks", "epochs", "initial_epoch", "verbose")


def refuse_distributed(model: Any) -> None:
    adapter = adapter_for(model, float)
    if adapter.worker().size > 1 or adapter.replicas() > 1:
        raise ValueError("this training is distributed, and trials run on one device only.")


def fit_job(
    fit: Callable[..., Any],
    model: Any,
    call: tuple[tuple[Any, ...], dict[str, Any]],
    scratch: str,
    on_step: Callable[[], None],
    guarded: bool,
) -> Job:
    """`fit` takes a model and `call`'s arguments. Validation is left out."""
    given = inspect.signature(fit).bind(model, *call[0], **call[1]).arguments
    given.update(given.pop("kwargs", {}))
    data = given.get("x")
    arguments = {
        k: v for k, v in given.items() if k not in _NOT_PASSED_ON and "validation" not in k
    }
    if split := given.get("validation_split"):  # keep an epoch as long as it would be
        arguments.update(validation_split=split, validation_freq=10**9)
    listed = given.get("callbacks") or []
    callbacks = list(members_of(listed)) if hasattr(listed, "callbacks") else list(leaves(listed))
    ours = [one for one in callbacks if isinstance(one, Member)]
    running, unrun = sorted_out([one for one in callbacks if one not in ours], scratch, guarded)
    base = Setup(
        own_data(data, scratch), arguments, tuple(running), queued=_queued(data, arguments)
    )
    log_dir = ours[0].plan().log_dirs[0] if ours else None
    return Job(FitRunner(model, fit, on_step), base, scratch, tuple(unrun), log_dir)


def own_data(data: Any, scratch: str) -> Any:
    """Data whose shuffling, and whose cache files, are not the user's."""
    if is_a(data, "tensorflow", "DatasetV2"):
        from keras_gpuwatch.backends.tensorflow import pipeline, rebuild

        stages = pipeline.describe_pipeline(data).stages
        if any(stage.kind in ("Shuffle", "Cache") or stage.is_random for stage in stages):
            try:
                return rebuild.rebuilt(data, scratch)
            except rebuild.NotRebuildable as why:
                raise ValueError(f"the pipeline cannot be copied, since {why}.") from None
    elif is_a(data, "torch", "DataLoader"):
        from keras_gpuwatch.backends.torch.loaders import with_workers

        return with_workers(data, data.num_workers)
    elif is_a(data, "keras", "PyDataset") or is_a(data, "keras", "Sequence"):
        return own_copy(data)
    return data


def _queued(data: Any, arguments: dict[str, Any]) -> int:
    if is_a(data, "torch", "DataLoader"):
        return int(2 * data.num_workers)
    return int(
        arguments.get("workers") or (data.workers if is_a(data, "keras", "PyDataset") else 0)
    )
