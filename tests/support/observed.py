"""Observes versions of a script in this process, and stores what the judge needs of them."""

import dataclasses
import json
import linecache
import lzma
import sys
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np

from keras_gpuwatch.record import observation

FOLDER = Path(__file__).parents[1] / "fixtures" / "judge"


def observe_all(versions, folder, seconds=0.2):
    """Return each version's `SeenFit`, by name. The first is the original."""
    from keras_gpuwatch.tune.observe.observer import Reference

    reference, seen = Reference(), {}
    for name, source in versions.items():
        path = folder / f"version{len(seen)}.py"
        path.write_text(source)
        seen[name] = _observe(path, reference, seconds, is_original=not seen)
    return seen


def _observe(path, reference, seconds, is_original):
    from keras_gpuwatch.backends import sites
    from keras_gpuwatch.tune.live.fit_setup import arguments_of
    from keras_gpuwatch.tune.live.job import Job, Surroundings, fit_runner
    from keras_gpuwatch.tune.observe.fit_settings import glance_at
    from keras_gpuwatch.tune.observe.observer import Observer
    from keras_gpuwatch.tune.observe.trace import SeenFit
    from tests.support.stack import keras

    keras.backend.clear_session()
    keras.utils.set_random_seed(1)
    linecache.checkcache()
    module = sys.modules["observed_script"] = types.ModuleType("observed_script")
    module.__file__ = str(path)
    fit = keras.Model.fit
    with mock.patch.object(keras.Model, "fit", autospec=True) as called:
        exec(compile(path.read_text(), path, "exec"), vars(module))
    model, *args = called.call_args.args
    arguments = arguments_of(fit, model, args, called.call_args.kwargs)
    glance = glance_at(model, arguments)
    frame = sys._getframe()
    origin = Surroundings(sites.source_of(frame), sites.sites_of(frame, model, {}))
    runner = fit_runner(model, fit, lambda: None)
    job = Job(model, arguments, origin, str(path.parent), runner, lambda callback: True)
    found = Observer(job, reference, seconds).whole(is_original, 0, time.monotonic() + 200)
    return SeenFit("train.py:1", glance, found)


def save(name, seen):
    FOLDER.mkdir(exist_ok=True)
    plain = {key: _plain((fit.glance, fit.observation)) for key, fit in seen.items()}
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(plain).encode()))


def load(name):
    from keras_gpuwatch.tune.observe.trace import SeenFit

    plain = json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))
    return {key: SeenFit("train.py:1", *_record(value)) for key, value in plain.items()}


def _plain(value):
    """A row of an array is stored as text of its own, so that equal rows compress to little."""
    if dataclasses.is_dataclass(value):
        return [type(value).__name__, {name: _plain(item) for name, item in vars(value).items()}]
    if isinstance(value, np.ndarray):
        return ["array", [row.tobytes().hex() for row in value.astype("<f4")]]
    if isinstance(value, dict):
        return ["dict", [_plain(pair) for pair in value.items()]]
    if isinstance(value, (tuple, frozenset)):
        return [type(value).__name__, [_plain(item) for item in value]]
    return value


def _record(value):
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "array":
        numbers = np.frombuffer(bytes.fromhex("".join(content)), "<f4")
        return numbers.reshape(len(content), -1).astype("float64")
    if collection := {"dict": dict, "tuple": tuple, "frozenset": frozenset}.get(kind):
        return collection(map(_record, content))
    return getattr(observation, kind)(**{name: _record(item) for name, item in content.items()})
