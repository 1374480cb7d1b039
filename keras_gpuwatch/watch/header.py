"""The part of a report that is known before the first step."""

import os
import socket
import sys
import uuid
from datetime import datetime, timezone
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.keras import call as keras_call
from keras_gpuwatch.backends.keras.call import KerasCall
from keras_gpuwatch.backends.keras.model import is_jit_compiled
from keras_gpuwatch.backends.randomness import global_seed
from keras_gpuwatch.backends.sites import source_of
from keras_gpuwatch.console import notebook
from keras_gpuwatch.options import format_profile_steps
from keras_gpuwatch.record.report import Environment, Report, Settings, Worker
from keras_gpuwatch.watch.plan import Plan

_LIBRARIES = ("keras_gpuwatch", "keras", "tf_keras", "tensorflow", "jax", "torch", "grain", "numpy")


def report_header(
    plan: Plan, adapter: Adapter, worker: Worker, call: KerasCall | None, callbacks: list[Any]
) -> Report:
    """Return a report with only its fixed fields.

    `call` is None for a hand-written loop, and `callbacks` are those that are not ours.
    """
    model = adapter.model()
    name = getattr(model, "name", None)
    if not isinstance(name, str):
        name = "loop" if model is None else type(model).__name__
    policy = getattr(getattr(model, "dtype_policy", None), "name", None)
    is_fit = call is not None and call.kind == "fit"
    of_call: dict[str, Any] = {"loop": "custom"}
    if call is not None:
        of_call = _settings_of_call(call, adapter, callbacks)
    settings = Settings(
        seed=global_seed(),
        backend=adapter.name,
        dtype_policy=policy if isinstance(policy, str) else None,
        weight_tensors=weight_tensors(model),
        workers=worker.size,
        replicas=adapter.replicas(),
        log_dir=plan.log_dirs[0],
        profile_steps=format_profile_steps(plan.profile_steps),
        update_freq=str(plan.update_freq) if plan.update_freq else None,
        **of_call,
    )
    return Report(
        fit_id=uuid.uuid4().hex[:12],
        started_at=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        kind=call.kind if call else "fit",
        model_name=name,
        worker=worker.rank,
        progress=keras_call.plan_of(call) if call else None,
        environment=Environment(
            _versions(), settings, socket.gethostname(), notebook() is not None, _notebook_file()
        ),
        source=source_of(call.frame if call and call.frame else sys._getframe(), is_fit),
    )


def weight_tensors(model: Any) -> int | None:
    """Count the model's trainable tensors. None if it is unbuilt, or has none."""
    if not getattr(model, "built", False):
        return None
    return len(model.trainable_weights) or None


def _settings_of_call(call: KerasCall, adapter: Adapter, callbacks: list[Any]) -> dict[str, Any]:
    """Return the fields of `Settings` that only a call of Keras's has."""
    given = call.frame.f_locals if call.frame and call.is_stock else {}

    def whole(name: str) -> int | None:
        value = call.arguments.get(name, given.get(name))
        return value if type(value) is int else None

    def names(chosen: Any) -> tuple[str, ...]:
        return tuple(type(callback).__name__ for callback in chosen)

    begin, end = (f"on_{keras_call.MODES[call.kind]}_batch_{side}" for side in ("begin", "end"))
    waits = keras_call.keras_waits_for_device(call.callback_list, call.kind)
    forcing_sync = []
    if waits and adapter.name != "tensorflow":
        at_end = keras_call.with_batch_hooks(callbacks, end)
        forcing_sync = [
            callback for callback in at_end if not getattr(callback, "async_safe", False)
        ]
    return {
        "keras2": keras_call.is_keras2_list(call.callback_list),
        "steps_per_execution": adapter.spe,
        "eager": adapter.is_eager(),
        "jit_compile": is_jit_compiled(adapter.model()),
        "auto_jit": adapter.has_auto_jit(),
        "epochs": whole("epochs"),
        "steps_per_epoch": whole("steps_per_epoch") or whole("steps"),
        "validation_freq": whole("validation_freq"),
        "validation_steps": whole("validation_steps"),
        "validation_batch_size": whole("validation_batch_size"),
        "sync_forced_by": names(forcing_sync),
        "batch_callbacks": names(keras_call.with_batch_hooks(callbacks, begin, end)),
        "validation_readers": names(filter(keras_call.reads_validation, callbacks)),
    }


def _notebook_file() -> str | None:
    """The file that Jupyter started this kernel for, unless it has been renamed since."""
    path = os.environ.get("JPY_SESSION_NAME", "")
    is_there = notebook() is not None and path.endswith(".ipynb") and os.path.isfile(path)
    return path if is_there else None


def _versions() -> dict[str, str]:
    """The versions of the libraries that the program has imported."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        version = getattr(sys.modules.get(name), "__version__", None)
        if isinstance(version, str):
            found[name] = str(version)
    return found
