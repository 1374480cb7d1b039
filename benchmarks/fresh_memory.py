"""What does memory cost the first time it is filled? `python benchmarks/fresh_memory.py`.

After a rest, 512 MiB of new arrays are filled, then filled again. The difference is what a queue of
batches costs once. It is large on a virtual machine whose host takes unused memory back.
"""

import time

import numpy as np
from common import interval, option

ARRAYS, MIB, REST_S = 32, 16, 10


def fill_ms_per_mib(arrays):
    began = time.perf_counter()
    for array in arrays:
        array.fill(1)
    return 1000 * (time.perf_counter() - began) / (ARRAYS * MIB)


def extra_ms_per_mib(rest_s):
    time.sleep(rest_s)
    arrays = [np.empty(MIB * 2**20, "uint8") for _ in range(ARRAYS)]
    return fill_ms_per_mib(arrays) - fill_ms_per_mib(arrays)


if __name__ == "__main__":
    rounds = [(extra_ms_per_mib(REST_S), extra_ms_per_mib(0)) for _ in range(option("rounds", 8))]
    labels = (f"unused for {REST_S} s", "just freed")
    for label, costs in zip(labels, zip(*rounds, strict=True), strict=True):
        print("{}: {:.2f} ± {:.2f} ms per MiB".format(label, *interval(costs)))
