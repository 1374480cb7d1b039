"""Looks at the data of an `evaluate` or a `predict`, which an edit to a loader may reach too."""

import time
from dataclasses import replace
from typing import Any

from keras_gpuwatch.backends.randomness import seed_globally
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.object_state import ObjectState
from keras_gpuwatch.tune.observe.reach import Reach
from keras_gpuwatch.tune.observe.replay import replayed
from keras_gpuwatch.tune.observe.sketch import on_host, pass_of, sketch
from keras_gpuwatch.tune.observe.streams import shuffle_reach_of
from keras_gpuwatch.tune.observe.trace import SeenPass

_BATCHES = 3
_ROWS = 256  # of arrays
_MOST_S = 30.0


def described(kind: str, place: str, model: Any, arguments: dict[str, Any]) -> SeenPass:
    """Return what can be told before the call, without reading any data."""
    data: Any = arguments.get("x")
    sources = [data, *(arguments.get(name) for name in ("y", "sample_weight"))]
    code = Reach(sources, [model], is_quick=True).code
    return SeenPass(kind, place, code, is_shuffled=bool(shuffle_reach_of(data)))


def state_to_restore(kind: str, model: Any, arguments: dict[str, Any]) -> ObjectState | None:
    """Note the state of a loader that an `evaluate` is about to read for as long as time allows.

    A seeded one draws by how many batches it has given, so that must not reach a later fit.
    """
    data = arguments.get("x")
    if kind == "evaluate" and fit_setup.is_indexed(data):
        return ObjectState([data], skip=[model])
    return None


def with_samples(seen: SeenPass, arguments: dict[str, Any]) -> SeenPass:
    """Add the first samples. This comes after the call, whose timing it would otherwise warm up."""
    data: Any = arguments.get("x")
    with ignoring(Exception):  # the judge then does without them
        if fit_setup.is_arrays(data):
            batch = fit_setup.first_rows((data, arguments.get("y")), _ROWS)
            return replace(seen, samples=pass_of([sketch(on_host(batch))]))
        if fit_setup.is_indexed(data):
            seed_globally()
            data.on_epoch_end()  # its order must not depend on how far the call got
        return replace(seen, samples=replayed(data, _BATCHES, 1, time.monotonic() + _MOST_S))
    return seen
