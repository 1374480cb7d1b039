"""The supervisor's sleeps. Each wake is a random sample of whether the GIL is free."""

import random
import time
from collections.abc import Callable, Iterator

from keras_gpuwatch.system.threads import times_blocked

_PROMPT_S = 0.001  # a shorter wait for the GIL is not counted


def ticks(
    mean_s: Callable[[], float],
    wait: Callable[[float], bool],
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator[bool]:
    """Sleep in `wait` until it returns True. After each sleep, yield whether the GIL was taken.

    The sleeps vary, or steps of about their length would always be sampled at the same point.
    """
    draw = random.Random()  # the module's own generator is the user's, who may have seeded it
    while True:
        waited_s = gil_wait_after(mean_s() * draw.uniform(0.5, 1.5), wait, clock)
        if waited_s is None:
            return
        yield waited_s > _PROMPT_S


def gil_wait_after(
    sleep_s: float, wait: Callable[[float], bool], clock: Callable[[], float] = time.perf_counter
) -> float | None:
    """Sleep in `wait`, and return how long it then took to get the GIL. None if it returns True."""
    due, blocked = clock() + sleep_s, times_blocked()
    if wait(sleep_s):
        return None
    late_s = clock() - due
    # The sleep blocks once, and a wait for the GIL again. A wait for a core does not.
    return late_s if times_blocked() - blocked > 1 else 0.0
