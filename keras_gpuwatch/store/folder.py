"""One model's run folder: its name, its event file, its reports and its captures."""

import hashlib
import itertools
import os
import re
import shutil
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keras_gpuwatch.record.codec import dumps
from keras_gpuwatch.record.report import Capture, Report, Worker
from keras_gpuwatch.store import files
from keras_gpuwatch.store.events import file_header
from keras_gpuwatch.store.reports import report_name

_STAMP = "%Y%m%d-%H%M%S"
_FIND_CHIEF_S = 0.8
_SAME_JOB_S = 600  # how long before this worker the chief may have begun


class RunFolder:
    """Touches no file until `open`. Used by one writer thread at a time."""

    def __init__(self, log_dir: str, model_name: str, worker: Worker) -> None:
        self.log_dir = log_dir
        self._worker = worker
        self.path: str | None = None
        self._name = re.sub(r"[^\w.-]+", "_", model_name)[:60].rstrip(".") or "model"
        if worker.size > 1:
            self._name += "-" + hashlib.sha256(worker.job.encode()).hexdigest()[:4]
        self._began = time.time()
        self._event_file = ""
        self._fits = self._event_files = 0

    def open(self) -> "ReportFile":
        """Begin a fit."""
        if self.path is None or not files.exists(self.path):
            self.path = self._create()
            self._fits = 0
            self._event_file = ""
        if not self._event_file:  # TensorBoard lists only folders that have one
            self.write_events(b"")
        self._fits += 1
        return ReportFile(self, self._fits)

    def write_events(self, records: bytes) -> None:
        """Append records to the run's event file.

        An object store cannot append, so there each call writes a file of its own.
        """
        path, self._event_file = self._event_file, ""  # after a failed write, start a new file
        if not path:
            name = f"events.out.tfevents.{time.time_ns() // 10**9}.{socket.gethostname()}"
            path = files.join(self.path or "", f"{name}.{os.getpid()}.{self._event_files:06}")
            self._event_files += 1
            records = file_header() + records
        if files.is_remote(path):
            files.replace(path, records)
            return
        with open(path, "ab") as file:
            file.write(records)
        self._event_file = path

    def save_capture(self, capture: Capture, fit_number: int, mended: bytes | None) -> Capture:
        """Move a capture out of its temporary folder, and return it with its new paths.

        `mended` is a copy to show in its place. The Profile tab opens the last name first.
        """
        # That tab lists everything under plugins/profile, and cannot read torch's traces.
        place = ("torch_traces",) if capture.profiler == "torch" else ("plugins", "profile")
        steps = f"{capture.first_step}-{capture.last_step}"
        original = None
        folder = _make_unique(files.join(self.path or "", *place, f"fit{fit_number}_steps_{steps}"))
        if mended is not None and capture.gpu_busy_share is not None:  # the copy has no GPU tools
            name = f"fit{fit_number}_kernels_{steps}"
            original = _make_unique(files.join(self.path or "", *place, name))
        for path in Path(capture.path).rglob("*"):
            if path.is_file() and not path.name.startswith("events.out."):
                if original is not None:
                    files.copy_in(str(path), files.join(original, path.name))
                if mended is not None and path.name.endswith(".xplane.pb"):
                    files.replace(files.join(folder, path.name), mended)
                else:
                    files.copy_in(str(path), files.join(folder, path.name))
        shutil.rmtree(capture.path, ignore_errors=True)
        return replace(capture, path=folder, original_path=original)

    def _create(self) -> str:
        """Create the run's folder, or this worker's inside it, and return its path."""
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
        """Return the folder that the first worker has made, if any.

        Workers agree on a folder by looking, since we add no collective operation.
        """
        since = time.strftime(_STAMP, time.localtime(self._began - _SAME_JOB_S))
        pattern = re.compile(rf"\d{{8}}-\d{{6}}-{re.escape(self._name)}(-\d+)?")
        names = [name for name in files.names_in(root) if name > since and pattern.fullmatch(name)]
        return files.join(root, names[-1]) if names else None


def _make_unique(path: str) -> str:
    """Create a folder at `path`, with a number added if that is taken, and return its path."""
    candidates = itertools.chain([path], (f"{path}-{n}" for n in itertools.count(2)))
    return next(filter(files.make_folder, candidates))


class ReportFile(NamedTuple):
    folder: RunFolder
    number: int  # counts the folder's fits from 1

    def write(self, report: Report) -> None:
        files.replace(self._path(), dumps(replace(report, run_dir=self.folder.path)).encode())

    def remove(self) -> None:
        files.remove(self._path())

    def _path(self) -> str:
        return files.join(self.folder.path or "", report_name(self.number))
