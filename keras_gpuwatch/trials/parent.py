"""Runs the user's command for `keras-gpuwatch try`, and again after a trial has brought it down."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from keras_gpuwatch.console import tell
from keras_gpuwatch.record.trials import Trial
from keras_gpuwatch.trials import child
from keras_gpuwatch.trials.progress import NO_TIME, Progress, Results

_POLL_S = 0.1
_GRACE_S = 5.0  # past the time allowed
_HUNG_S = 15.0  # with no step, beyond a few times the baseline's compilation


class CommandFailed(Exception):
    """The command gave no baseline. The message says why."""


class Parent:
    def __init__(
        self, command: Sequence[str], fit: int, only: Sequence[str] | None, seconds: float
    ) -> None:
        self._command, self._fit, self._only, self._left_s = command, fit, only, seconds
        self._progress, self._shown = Progress(), ""
        self.interrupted = False

    def run(self) -> Results:
        with tempfile.TemporaryDirectory(prefix="keras-gpuwatch-") as name:
            folder = Path(name)
            try:
                while self._once(folder):
                    child.write_progress(folder, self._progress)
            except KeyboardInterrupt:
                self.interrupted, self._progress = True, child.read_progress(folder)
        if self._progress.report is None:
            raise CommandFailed("interrupted before the baseline was measured.")
        refusal = self._progress.refusal and f"Stopped, since {self._progress.refusal}"
        return Results(self._progress, "Interrupted." if self.interrupted else refusal or NO_TIME)

    def _once(self, folder: Path) -> bool:
        """Run the command. Return whether trials are left for another run."""
        order = {
            "fit": self._fit,
            "only": self._only,
            "seconds": self._left_s,
            "parent": os.getpid(),
        }
        (folder / child.ORDER).write_text(json.dumps(order), encoding="utf-8")
        (folder / child.BEAT).unlink(missing_ok=True)
        environment = {**os.environ, "KERAS_GPUWATCH": "1", child.VARIABLE: str(folder)}
        try:
            # Standard output is ours. A session of its own lets us end all that it starts.
            process = subprocess.Popen(
                self._command, env=environment, stdout=2, start_new_session=True
            )
        except OSError as error:
            raise CommandFailed(f"cannot run {self._command[0]!r}: {error.strerror}.") from None
        try:
            status = self._follow(process, folder)
        finally:
            _end(process)
        progress = self._progress = child.read_progress(folder)
        reached_fit = (folder / child.BEAT).exists()
        if progress.report is None:
            raise CommandFailed(progress.refusal or self._why_no_baseline(folder, status))
        if progress.finished or progress.refusal or not reached_fit or self._left_s <= 0:
            return False
        if progress.running in progress.pending:
            why = "It hung." if status is None else f"It crashed{_last_words(folder, status)}"
            failed = Trial(progress.running or "", progress.running or "", "failed", note=why)
            self._progress = replace(progress, trials=(*progress.trials, failed), running=None)
            return bool(self._progress.pending) or any(t.speedup for t in progress.trials)
        return False

    def _follow(self, process: "subprocess.Popen[bytes]", folder: Path) -> int | None:
        """Return the exit status, or None if it hung or ran out of time."""
        beat, news = folder / child.BEAT, folder / child.PROGRESS
        before, read_at = time.monotonic(), 0
        while process.poll() is None:
            time.sleep(_POLL_S)
            now, started = time.monotonic(), beat.exists()
            self._left_s, before = self._left_s - (now - before if started else 0.0), now
            if news.exists() and (stamp := news.stat().st_mtime_ns) != read_at:
                self._progress, read_at = child.read_progress(folder), stamp
            report = self._progress.report
            if started:
                self._show()
            if started and report is not None:  # the baseline may take as long as it needs
                quiet_s = time.time() - max(beat.stat().st_mtime, read_at / 1e9)
                allowed_s = _HUNG_S + 4 * (report.time_s.compile or 0.0)
                allowed_s += 100 * (report.step_ms.total or 0.0) / 1000
                if quiet_s > allowed_s or self._left_s < -_GRACE_S:
                    return None
        return process.returncode

    def _show(self) -> None:
        doing = self._progress.describe()
        if doing != self._shown and not self._progress.finished:
            self._shown = doing
            tell(f"keras-gpuwatch: {doing} ({max(self._left_s, 0):.0f} s left)")

    def _why_no_baseline(self, folder: Path, status: int | None) -> str:
        if (folder / child.BEAT).exists():
            sys.stderr.write((folder / child.LOG).read_text(errors="replace")[-6000:])
            return "the script's fit failed as it is, with the error above."
        if status:
            return f"the command failed with exit status {status} before it reached its fit."
        which = "a fit" if self._fit == 1 else f"fit number {self._fit}"
        return (
            f"the command ended without reaching {which}. It must call `model.fit` or "
            "`GPUWatch().training`, in a Python that has keras-gpuwatch installed."
        )


def _last_words(folder: Path, status: int) -> str:
    lines = (folder / child.LOG).read_text(errors="replace").strip().splitlines()
    if status < 0:
        return f", by signal {-status}." + (" That is usually for memory." if status == -9 else "")
    return f" with exit status {status}" + (f": {lines[-1]:.300}" if lines else ".")


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End the process and all that it started."""
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(True) if process.poll() is None else []
        for one in descendants:
            with contextlib.suppress(psutil.Error):
                one.kill()
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
