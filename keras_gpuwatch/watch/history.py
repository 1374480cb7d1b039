"""What carries over from one call on a model to its next."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from keras_gpuwatch.measure.per_model import PerModel
from keras_gpuwatch.record.report import CallKind, Worker
from keras_gpuwatch.store.folder import RunFolder
from keras_gpuwatch.system.background import in_forked_child


@dataclass
class History:
    """The step axis and the run folders of one kind of call on one model.

    `evaluate` and `predict` each have their own, so that they leave the fit's charts alone.
    """

    kind: CallKind
    steps: int | None = None
    folders: dict[str, RunFolder] = field(default_factory=dict)

    def folder(self, log_dir: str, model_name: str, worker: Worker) -> RunFolder:
        name = model_name if self.kind == "fit" else f"{model_name[:50]}-{self.kind}"
        return self.folders.setdefault(log_dir, RunFolder(log_dir, name, worker))


_histories: PerModel[dict[CallKind, History]] = PerModel()
in_forked_child(_histories.clear)  # or it would write over its parent's reports


@contextlib.contextmanager
def set_aside(model: Any) -> Iterator[None]:
    """Calls made inside get a folder of their own, and leave the model's step axis alone."""
    kept = _histories.get(model) or {}
    _histories.set(model, {})
    try:
        yield
    finally:
        _histories.set(model, kept)


def history_of(model: Any, kind: CallKind) -> History:
    by_kind = _histories.get(model) or _histories.set(model, {})
    return by_kind.setdefault(kind, History(kind, None if kind == "fit" else 0))
