"""One model's run folder: its name, its event file, its reports and its captures."""

import hashlib
import itertools
import os
import re
import shutil
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_gpuwatch.measure.per_model import PerModel
from keras_gpuwatch.record.codec import dumps
from keras_gpuwatch.record.report import Capture, Report
from keras_gpuwatch.store import files
from keras_gpuwatch.store.events import file_header
from keras_gpuwatch.store.reports import report_name

if TYPE_CHECKING:
    from keras_gpuwatch.backends.adapter import Worker

_STAMP = "%Y%m%d-%H%M%S"
_FIND_CHIEF_S = 0.8
_SAME_JOB_S = 600  # how long before this worker the chief may have begun


class RunFolder:
    """Touches no file until `open`. Used by one writer thread at a time."""

    def __init__(self, log_dir: str, model_name: str, worker: "Worker") -> None:
        self.log_dir, self._worker = log_dir, worker
        self.path: str | None = None
        self._name = re.sub(r"[^\w.-]+", "_", model_name)[:60].rstrip(".") or "model"
        if worker.size > 1:
            self._name += "-" + hashlib.sha256(worker.job.encode()).hexdigest()[:4]
        self._began = time.time()
        self._event_file = ""
        self._fits = 0

    def open(self) -> int:
        """Begin a fit, and return its number."""
        if self.path is None or not files.exists(self.path):
            self.path, self._fits = self._create(), 0
            self._event_file = ""
        if not self._event_file:
            name = f"events.out.tfevents.{time.time_ns() // 10**9}.{socket.gethostname()}"
            self._event_file = files.join(self.path, f"{name}.{os.getpid()}.{self._fits}")
            self.write_events(file_header())
        self._fits += 1
        return self._fits

    def write_events(self, records: bytes) -> None:
        path, self._event_file = self._event_file, ""  # after a failed write, start a new file
        files.append(path, records)
        self._event_file = path

    def write_report(self, number: int, report: Report) -> None:
        files.replace(files.join(self.path or "", report_name(number)), dumps(report).encode())

    def save_capture(self, capture: Capture, fit_number: int) -> str:
        """Move a capture out of its temporary folder, and return its new one."""
        # The Profile tab lists everything under plugins/profile, and cannot read torch's traces.
        place = ("torch_traces",) if capture.profiler == "torch" else ("plugins", "profile")
        name = f"fit{fit_number}_steps_{capture.first_step}-{capture.last_step}"
        folder = _make_unique(files.join(self.path or "", *place, name))
        for path in Path(capture.path).rglob("*"):
            if path.is_file() and not path.name.startswith("events.out."):
                files.move_in(str(path), files.join(folder, path.name))
        shutil.rmtree(capture.path, ignore_errors=True)
        return folder

    def _create(self) -> str:
        root = files.join(self.log_dir, "gpuwatch")
        worker = f"worker-{self._worker.rank}"
        deadline = time.monotonic() + _FIND_CHIEF_S
        while self._worker.rank and time.monotonic() < deadline:
            run = self._chiefs_run(root)
            if run is not None and files.make_folder(files.join(run, worker)):
                return files.join(run, worker)
            time.sleep(0.05)
        stamp = time.strftime(_STAMP, time.localtime(self._began))
        run = _make_unique(files.join(root, f"{stamp}-{self._name}"))
        if self._worker.size == 1:
            return run
        files.make_folder(files.join(run, worker))
        return files.join(run, worker)

    def _chiefs_run(self, root: str) -> str | None:
        """Workers agree on a folder by looking, since we add no collective operation."""
        since = time.strftime(_STAMP, time.localtime(self._began - _SAME_JOB_S))
        pattern = re.compile(rf"\d{{8}}-\d{{6}}-{re.escape(self._name)}(-\d+)?")
        names = [name for name in files.names_in(root) if name > since and pattern.fullmatch(name)]
        return files.join(root, names[-1]) if names else None


def _make_unique(path: str) -> str:
    candidates = itertools.chain([path], (f"{path}-{n}" for n in itertools.count(2)))
    return next(filter(files.make_folder, candidates))


@dataclass
class ModelHistory:
    """What carries over from one fit of a model to its next."""

    steps: int | None = None
    folders: dict[str, RunFolder] = field(default_factory=dict)

    def folder(self, log_dir: str, model_name: str, worker: "Worker") -> RunFolder:
        return self.folders.setdefault(log_dir, RunFolder(log_dir, model_name, worker))


_histories: PerModel[ModelHistory] = PerModel()


def history_of(model: Any) -> ModelHistory:
    return _histories.get(model) or _histories.set(model, ModelHistory())
