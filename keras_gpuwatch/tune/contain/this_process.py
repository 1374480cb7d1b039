"""Contains the trials of `try_changes`, which share their process with the user's other work."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import psutil

from keras_gpuwatch.tune.contain import channel
from keras_gpuwatch.tune.contain.effects import Answer, Effect
from keras_gpuwatch.tune.contain.hooks import Hooks, unannounced
from keras_gpuwatch.tune.contain.keeper import Keeper, keeping


@functools.cache
def _hooks() -> Hooks:
    return Hooks(watch_files=True)


@contextlib.contextmanager
def contained_here(scratch: str, allow_network: bool) -> Iterator[Keeper]:
    """Threads that are running already, such as a notebook's own, are left alone."""
    with keeping(scratch, allow_network) as keeper:
        keeper.in_trials, keeper.script, pid = True, lambda: [psutil.Process()], os.getpid()

        def decide(effect: Effect) -> Answer:
            with unannounced():
                return keeper.decide(effect)

        server = channel.Server(decide)  # for workers that are forked
        others = set(threading.enumerate()) - {threading.current_thread()}
        others = {one for one in others if not one.name.startswith("Dummy")}  # a framework's pool

        def ask(effect: Effect) -> Answer:
            if os.getpid() != pid:
                return Answer(channel.ask(server.address, effect))
            return Answer.ALLOW if threading.current_thread() in others else keeper.decide(effect)

        _hooks().ask = ask
        try:
            yield keeper
        finally:
            _hooks().ask = None
            server.close()
