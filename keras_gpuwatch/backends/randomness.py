"""Seeds the program's random generators, and tells whether any of them has been drawn from."""

import contextlib
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private

_SEED = 20_240_229
_NUMPY_ENTROPY = "numpy.random.bit_generator"  # its `randbits` seeds a generator that is given none

_entropy = random.Random(_SEED)  # takes its place in a script that is seeded from the start


class RandomGenerator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    is_torch: bool = False


def random_generator(value: Any) -> RandomGenerator | None:
    import numpy as np

    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return RandomGenerator(value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        return RandomGenerator(value.get_state, value.set_state)
    if issubclass(kind, (np.random.Generator, np.random.BitGenerator)):
        bits = getattr(value, "bit_generator", value)
        return RandomGenerator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return RandomGenerator(value.get_state, value.set_state, is_torch=True)
    return None


def global_generators() -> list[RandomGenerator]:
    import numpy as np

    found = [
        RandomGenerator(np.random.get_state, np.random.set_state),
        RandomGenerator(random.getstate, random.setstate),
    ]
    if torch := sys.modules.get("torch"):
        found.append(RandomGenerator(torch.get_rng_state, torch.set_rng_state, True))
        if torch.cuda.is_initialized():
            cuda = torch.cuda
            found.append(RandomGenerator(cuda.get_rng_state_all, cuda.set_rng_state_all, True))
    return found


def global_seed() -> int | None:
    """Return what `keras.utils.set_random_seed` was given. Older releases tell only TensorFlow."""
    modules = sys.modules
    in_keras = private(modules.get("keras.src.utils.rng_utils"), "get_random_seed")
    seed = in_keras() if in_keras else None
    if seed is None:
        seed = private(modules.get("tensorflow.python.eager.context"), "_context._seed")
    return seed if type(seed) is int else None


def seed_globally(draw: int = 0) -> None:
    """Seed the generators that loaders use. TensorFlow's would have its functions compiled anew."""
    import numpy as np

    random.seed(_SEED + draw)
    np.random.seed(_SEED + draw)
    _entropy.seed(_SEED + draw)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(_SEED + draw)


def seed_later_code(draw: int) -> None:
    """Have the code after a fit draw the same numbers, however many the fit has drawn."""
    seed_globally(draw)
    if seeds := private(sys.modules.get("tensorflow.python.eager.context"), "_context._rng"):
        seeds.seed(_SEED + draw)


def seed_from_the_start() -> None:
    """Have a script that sets no seed make the same data and weights each time that it is run."""
    pid = os.getpid()

    def entropy(randbits: Callable[[int], int], bits: int) -> int:
        if os.getpid() != pid:  # a loader's workers must not all get the same
            return randbits(bits)
        return _entropy.getrandbits(bits)

    def seed_numpy(module: Any) -> None:
        module.seed(_SEED)
        Overrides().wrap(sys.modules[_NUMPY_ENTROPY], "randbits", entropy)

    random.seed(_SEED)
    after_import("numpy.random", seed_numpy)
    after_import("tensorflow", lambda tf: tf.random.set_seed(_SEED))
    after_import("torch", lambda torch: torch.manual_seed(_SEED))


@contextlib.contextmanager
def watching_draws(generators: Sequence[RandomGenerator]) -> Iterator[Callable[[], bool]]:
    """Yield what tells whether any generator has moved, or a new one was made, since last asked."""
    made = 0
    last_seen = b""

    def counted(randbits: Callable[[int], int], bits: int) -> int:
        nonlocal made
        made += 1
        return randbits(bits)

    def has_drawn() -> bool:
        nonlocal last_seen
        earlier = last_seen
        last_seen = pickle.dumps((list(map(_state_bytes, generators)), made))
        return earlier != last_seen

    overrides = Overrides()
    overrides.wrap(sys.modules[_NUMPY_ENTROPY], "randbits", counted)
    try:
        has_drawn()
        yield has_drawn
    finally:
        overrides.remove()


def _state_bytes(generator: RandomGenerator) -> bytes:
    state = generator.get()
    if not generator.is_torch:
        return pickle.dumps(state)
    tensors = state if isinstance(state, list) else [state]  # a pickled one holds its address
    return b"".join(tensor.numpy().tobytes() for tensor in tensors)
