"""The supervisor's sleeps. Each wake is a random sample of whether the GIL is free."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpuwatch.system.threads import times_blocked

_PROMPT_S = 0.001  # a shorter wait for the GIL is not counted


class GilWait(NamedTuple):
    seconds: float
    was_forced: bool  # whether Python took it from its holder, who then stands anywhere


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
        waited = gil_wait_after(mean_s() * draw.uniform(0.5, 1.5), wait, clock)
        if waited is None:
            return
        yield waited.seconds > _PROMPT_S


def gil_wait_after(
    sleep_s: float, wait: Callable[[float], bool], clock: Callable[[], float] = time.perf_counter
) -> GilWait | None:
    """Sleep in `wait`, and return how the GIL then came back. None if `wait` returns True."""
    due = clock() + sleep_s
    blocked = times_blocked()
    if wait(sleep_s):
        return None
    late_s = clock() - due
    blocks = times_blocked() - blocked
    # The sleep blocks once, and a wait for the GIL again. A wait for a core does not. Asking for
    # the GIL blocks a third time, and each moment for which its holder let go blocks once more.
    if blocks < 2:
        return GilWait(0.0, was_forced=False)
    return GilWait(late_s, was_forced=blocks in (3, 4) and late_s >= sys.getswitchinterval())
