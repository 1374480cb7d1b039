"""Gathers the facts in child processes, since a driver can hang and a framework can crash."""

import contextlib
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends.private import MissingName
from keras_gpuwatch.diagnosis.no_gpu import NAMES
from keras_gpuwatch.record.codec import decode
from keras_gpuwatch.record.devices import Framework, Machine

MARK = "gpuwatch-probe "
MACHINE_TIMEOUT_S = 30.0
FRAMEWORK_TIMEOUT_S = 300.0  # a card newer than the wheel compiles its kernels first

# So that asking takes no memory from a job that is already running.
_MODEST = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass(frozen=True)
class ListedGpu:
    label: str  # the framework's, such as "GPU:0"
    name: str | None = None
    index: int | None = None  # NVML's


@dataclass(frozen=True)
class Facts:
    backend: str  # the one that Keras is set to
    machine: Machine
    installed: tuple[str, ...] = ()
    framework: Framework | None = None
    listed: tuple[ListedGpu, ...] = ()
    product_on: str | None = None  # where a matrix product gave the right result
    machine_failure: str | None = None
    framework_failure: str | None = None
    timed_out: bool = False
    keras_version: str | None = None
    keras_failure: str | None = None  # why Keras does not load, though its backend does
    missing_names: tuple[MissingName, ...] | None = None  # None where they were not looked up


def examine() -> Facts:
    """Ask the driver, and then the framework if it is installed and the driver answered."""
    installed = [name for name in NAMES if importlib.util.find_spec(name)]
    backend = keras_backend()
    found: dict[str, Any] = {"backend": backend, "installed": installed}
    found["machine"] = {"system": platform.system()}
    found["machine_failure"] = _probe("machine", MACHINE_TIMEOUT_S, found)
    if backend in installed and not found.get("timed_out"):
        found["framework_failure"] = _probe(backend, FRAMEWORK_TIMEOUT_S, found)
    return decode(Facts, found)


def keras_backend() -> str:
    """Return the backend that `import keras` would choose."""
    if chosen := os.getenv("KERAS_BACKEND"):
        return chosen
    folder = os.getenv("KERAS_HOME") or os.path.expanduser("~/.keras")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(Path(folder, "keras.json").read_bytes())["backend"])
    return "tensorflow"


def _probe(subject: str, timeout_s: float, found: dict[str, Any]) -> str | None:
    """Add to `found` all that the child learns before it ends, and return why it failed."""
    # Files rather than pipes, and no wait after the kill: a process stuck in a driver lingers.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            [sys.executable, "-m", "keras_gpuwatch.commands.doctor.probe", subject],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
            env={**os.environ, **_MODEST, "KERAS_GPUWATCH": "0"},
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout_s)
        if child.returncode is None:
            found["timed_out"] = True
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
        out.seek(0)
        errors.seek(0)
        for line in out.read().decode(errors="replace").splitlines():
            with contextlib.suppress(ValueError):
                found.update(json.loads(line.partition(MARK)[2]))
        error_lines = errors.read().decode(errors="replace").strip().splitlines()
    if found.get("timed_out"):
        return f"no answer in {timeout_s:.0f} s"
    if not child.returncode:
        return None
    last_words = error_lines[-1] if error_lines else f"exit code {child.returncode}"
    return str(found.pop("error", None) or last_words)[:300]
