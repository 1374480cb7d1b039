"""`try`'s figure beside the same edit made by hand: `python benchmarks/trials.py [JOB ...]`.

A job builds its model and data without an edit, or with the one in the line that `try` printed.
Both are then trained in full: without, with, with and without, each less its first epoch.
"""

import gc
import re
import time

from common import BACKEND, NAMES, STACK, batch, keras, mlp, option, scratch_folder, torch_threads
from diagnosis_cases import ROWS, Loader, in_memory, jpeg_decoding, model, nap, napping, rows

from keras_gpuwatch import try_changes

SECONDS = option("seconds", 30)  # one trial's usual share of the default two minutes
TF, JAX, TORCH = "tensorflow", "jax", "torch"
JOBS = {}


def job(trial, *backends):
    def add(build):
        if BACKEND in backends:
            JOBS[build.__name__] = trial, build
        return build

    return add


def number(line, name, otherwise=None):
    found = re.search(rf"\b{name}(?: ?= ?|\()(\d+)", line)
    return int(found[1]) if found else otherwise


@job("loader_workers", TF, JAX, TORCH)
def remote_reads(line):
    options = {"workers": number(line, "workers", 1), "use_multiprocessing": "multiproc" in line}
    queue = number(line, "max_queue_size", 10)
    return model(), {"x": Loader(nap(0.04), 100, max_queue_size=queue, **options), "epochs": 3}


@job("loader_workers", TORCH)
def dataloader(line):
    import torch

    workers = number(line, "num_workers", 0)
    data = torch.utils.data.DataLoader(Loader(nap(0.03)), batch_size=None, num_workers=workers)
    return model(), {"x": data, "epochs": 4}


@job("parallel_map", TF)
def serial_map(line):
    import tensorflow as tf

    options = tf.data.Options()
    if threads := number(line, "private_threadpool_size"):
        options.threading.private_threadpool_size = threads
    calls = number(line, "num_parallel_calls", tf.data.AUTOTUNE if line else None)
    data = rows(ROWS * 100).batch(ROWS).map(napping(0.04), calls).with_options(options)
    return model(), {"x": data, "epochs": 3}


@job("cache", TF)
def decoding(line):
    return jpeg_decoding(line and {"remedy": "cache"})


@job("prefetch", TF)
def prefetch_that_tensorflow_adds_anyway(line):
    data = rows(ROWS * 100).batch(ROWS).map(napping(0.005))
    return model(), {"x": data.prefetch(-1) if line else data, "epochs": 4}


def tiny(batch_size=8, **options):
    x, y = batch(8192)
    return mlp(16, depth=1, **options), {"x": x, "y": y, "batch_size": batch_size, "epochs": 6}


@job("steps_per_execution", TF, JAX)
def small_steps(line):
    return tiny(steps_per_execution=number(line, "steps_per_execution", 1))


@job("steps_per_execution", JAX)
def large_steps(line):
    return model(steps_per_execution=number(line, "steps_per_execution", 1)), in_memory(96, 4)


@job("batch_size", JAX, TORCH)
def small_batches(line):
    return tiny(batch_size=number(line, "batch_size", 8))


@job("jit_compile", TF)
def without_xla(line):
    return model(jit_compile=bool(line)), in_memory(96, 4)


def later_epochs_s(build, line):
    network, arguments = build(line)
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    clock.async_safe = True
    gc.collect()
    with torch_threads(number(line, "set_num_threads")):
        network.fit(**arguments, callbacks=[clock], verbose=0)
    return ends[-1] - ends[0]


def main(names):
    print(f"{STACK}\n{'job':<38}{'outcome':<9}{'try':<24}by hand  error")
    for name in names:
        trial_id, build = JOBS[name]
        network, arguments = build("")
        results = try_changes(network, only=trial_id, seconds=SECONDS, **arguments)
        (trial,) = results.to_dict()["trials"]
        if trial["speedup"] is None:
            print(f"{name:<38}{trial['outcome']:<9}{trial['note']}", flush=True)
            continue
        a, b, c, d = (later_epochs_s(build, line) for line in ("", *[trial["change"]] * 2, ""))
        by_hand = (a + d) / (b + c)
        figure = "{speedup:.2f} ({low:.2f} to {high:.2f})".format(**trial)
        error = trial["speedup"] / by_hand - 1
        print(f"{name:<38}{trial['outcome']:<9}{figure:<24}{by_hand:<9.2f}{error:+.0%}", flush=True)


if __name__ == "__main__":
    with scratch_folder():
        main(NAMES or list(JOBS))
