"""The part of a report that is known before the first step."""

import socket
import uuid
from datetime import datetime, timezone
from typing import Any

from keras_gpuwatch.backends.adapter import Adapter, Worker
from keras_gpuwatch.backends.keras.call import (
    FitCall,
    is_keras2,
    keras_waits_for_device,
    sync_forced_by,
)
from keras_gpuwatch.backends.keras.loaders import versions
from keras_gpuwatch.options import format_profile_steps
from keras_gpuwatch.record.report import Environment, Report, Settings
from keras_gpuwatch.watch.plan import Plan


def report_header(
    plan: Plan, adapter: Adapter, worker: Worker, fit: FitCall | None, callbacks: list[Any]
) -> Report:
    model = adapter.model
    name = getattr(model, "name", None)
    if not isinstance(name, str):
        name = "loop" if model is None else type(model).__name__
    policy = getattr(getattr(model, "dtype_policy", None), "name", None)
    validation_freq = fit.arguments.get("validation_freq") if fit else None
    forces_sync = fit and adapter.name != "tensorflow" and keras_waits_for_device(fit.callback_list)
    settings = Settings(
        backend=adapter.name,
        keras2=fit is not None and is_keras2(fit.callback_list),
        loop="fit" if fit else "custom",
        steps_per_execution=adapter.spe if fit else 1,
        eager=adapter.is_eager() if fit else None,
        jit_compile=bool(getattr(model, "jit_compile", False)) if fit else None,
        dtype_policy=policy if isinstance(policy, str) else None,
        weight_tensors=weight_tensors(model),
        validation_freq=validation_freq if type(validation_freq) is int else None,
        sync_forced_by=sync_forced_by(callbacks) if forces_sync else (),
        workers=worker.size,
        log_dir=plan.log_dirs[0],
        profile_steps=format_profile_steps(plan.profile_steps),
        update_freq=str(plan.update_freq) if plan.update_freq else None,
    )
    return Report(
        fit_id=uuid.uuid4().hex[:12],
        started_at=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        model_name=name,
        worker=worker.rank,
        environment=Environment(versions(), settings, socket.gethostname()),
    )


def weight_tensors(model: Any) -> int | None:
    if not getattr(model, "built", False):
        return None
    return len(model.trainable_weights) or None
