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
        sleep_s = mean_s() * draw.uniform(0.5, 1.5)
        due, blocked = clock() + sleep_s, times_blocked()
        if wait(sleep_s):
            return
        # The sleep blocks once, and a wait for the GIL again. A wait for a core does not.
        yield clock() - due > _PROMPT_S and times_blocked() - blocked > 1
