"""A stand-in NVML library under the unmodified binding, and a stand-in for a framework's GPUs.

The default values are made up. A test module imports the fixture `standin` from here.
"""

import ctypes
import functools
import shutil
import subprocess
import sys
import types
import uuid
from pathlib import Path

import pynvml
import pytest

from keras_gpuwatch import console
from keras_gpuwatch.console import Console
from keras_gpuwatch.record.devices import Framework
from keras_gpuwatch.system import cuda, nvml
from keras_gpuwatch.system.gpus import Accelerator
from keras_gpuwatch.system.monitor_options import monitor_options
from keras_gpuwatch.watch import hardware

NAME = "Stand-in GPU"
HEALTHY = {
    "handle": 0,
    "name": NAME,
    "capability": "8.6",
    "utilization": 55,
    "memory": "2000,300,8192",
    "power": 120500,
    "power_limit": 170000,
    "energy": 5000000,
    "temperature": 64,
    "clock": 1800,
    "max_clock": 2100,
    "reasons": 0,
}


def uuid_of(index, prefix="GPU-"):
    return prefix + str(uuid.UUID(bytes=bytes([index + 1]) * 16))


def scenario(*cards, **machine):
    """Each card is a dict of what differs from `HEALTHY`; None removes a key."""
    lines = {"init": 0, "count": len(cards), "driver": "550.1", "cuda": 12040, **machine}
    for index, changes in enumerate(cards):
        card = {**HEALTHY, "uuid": uuid_of(index), **changes}
        lines.update({f"{index}.{key}": value for key, value in card.items()})
    return "\n".join(f"{key}={value}" for key, value in lines.items() if value is not None)


@functools.cache
def _compiled(folder, *flags):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in NVML needs Linux and a C compiler")
    folder.mkdir()
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("standin.c")
    command = ["cc", "-shared", "-fPIC", "-pthread", "-w", *flags, "-o", library, source]
    subprocess.run(command, check=True)
    (folder / "libcuda.so.1").symlink_to(library)
    return library


class StandIn:
    def __init__(self, root, monkeypatch):
        self._root, self._monkeypatch = root, monkeypatch
        self.library = None
        self.load()

    def load(self, old_driver=False):
        """Point the binding at the library for this test only."""
        name, flags = ("nvml-old", ["-DOLD_DRIVER"]) if old_driver else ("nvml", [])
        self._path = _compiled(self._root / name, *flags)
        self.library = ctypes.CDLL(str(self._path))
        self.counter("users").value = 0
        self._monkeypatch.setattr(pynvml, "nvmlLib", self.library)
        self._monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self._monkeypatch.setattr(nvml, "_initialised_in", None)
        self._monkeypatch.setattr(cuda, "_driver", lambda: self.library)
        self.set({})

    def set(self, *cards, **machine):
        self.library.standin_set(scenario(*cards, **machine).encode(errors="surrogateescape"))

    def counter(self, name):
        return ctypes.c_int.in_dll(self.library, f"standin_{name}")

    def variables(self, *cards, **machine):
        """The environment that gives a child process this library as its driver."""
        text = scenario(*cards, **machine)
        return {"LD_LIBRARY_PATH": str(self._path.parent), "NVML_STANDIN": text}

    def pretend(self, *labels, **options):
        """Make every framework seem to hold the weights on `labels`, by turns."""
        framework = PretendFramework(labels, **options)
        self._monkeypatch.setattr(hardware, "devices_for", lambda backend: framework)
        return framework


@pytest.fixture
def standin(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(console, "_said_once", set())
    library = StandIn(tmp_path_factory.getbasetemp(), monkeypatch)
    yield library
    library.set()  # releases a call that hangs
    for thread in hardware._stuck:
        thread.join(5)


class PretendFramework:
    """A stand-in NVML gives no framework a GPU, so tests replace the framework's adapter."""

    def __init__(self, labels, name=NAME, allocator=dict, facts=None):
        self.labels, self.name, self.allocator = labels, name, allocator
        self.facts = facts or Framework("torch", "2.0", built_for_cuda=False)

    def locate(self, value):
        return (self.labels[getattr(value, "position", 0) % len(self.labels)],)

    def values_in_flight(self, model):
        return {}

    def step_devices(self, model, weights_on):
        return weights_on

    def devices_in_use(self):
        return set(self.labels)

    def accelerator(self, label):
        return Accelerator(label, int(label[4:]), self.name, allocator=self.allocator)

    def cpu_scope(self):
        return None

    def framework(self):
        return self.facts


class PretendModel:
    """Shaped like a `torch.nn.Module` whose layers have 100 parameters each."""

    def __init__(self, layers=2):
        self.weights = [types.SimpleNamespace(shape=(10, 10), position=n) for n in range(layers)]

    def named_modules(self):
        for weight in self.weights:
            layer = types.SimpleNamespace(parameters=lambda recurse, weight=weight: [weight])
            yield f"layer{weight.position}", layer


class Watch(hardware.HardwareWatch):
    """A `HardwareWatch` that keeps its scalars, and stops at the end of a `with` block."""

    def __init__(self, model=None, backend="torch", *, monitor=True, interval_s=0.01, devices=None):
        self.scalars, self.model = {}, model  # the watch itself holds it weakly
        options = monitor_options(devices, interval_s) if monitor else None
        super().__init__(
            model,
            backend,
            monitor=options,
            placement=True,
            on_scalars=self._keep,
            console=Console(),
        )

    def _keep(self, values):
        for tag, value in values.items():
            self.scalars.setdefault(tag, []).append(value)

    def count(self, tag):
        return len(self.scalars.get(tag, ()))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


def watched(model=None, backend="torch", **options):
    """Go through a whole, very short fit."""
    with Watch(model, backend, **options) as watch:
        watch.after_first_step()
    return watch
