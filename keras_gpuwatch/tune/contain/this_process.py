"""Contains the trials of `try_changes`, which share their process with the user's other work."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence

from keras_gpuwatch.store.set_aside import trying_here
from keras_gpuwatch.tune.contain import channel
from keras_gpuwatch.tune.contain.effects import Decision, Effect
from keras_gpuwatch.tune.contain.hooks import Hooks
from keras_gpuwatch.tune.contain.keeper_link import KeeperLink, keeping
from keras_gpuwatch.tune.contain.writers import claim_folder


@functools.cache
def _hooks() -> Hooks:
    return Hooks(watch_files=True)


@contextlib.contextmanager
def contained_here(allow_network: bool, snapshots: Sequence[str]) -> Iterator[KeeperLink]:
    """Guard this process with hooks. Threads that run already, as a notebook's do, are left alone.

    The keeper puts the files back even if this process is killed.

    Args:
        snapshots: The folders that pipelines were told to write in, before any hook could see it.
    """
    pid = os.getpid()
    others = set(threading.enumerate()) - {threading.current_thread()}
    others = {thread for thread in others if not thread.name.startswith("Dummy")}  # a native pool

    def ask(effect: Effect) -> Decision:
        if os.getpid() == pid and threading.current_thread() in others:
            return Decision.ALLOW
        return Decision(channel.ask(keeper.address, ("decide", (effect,))))

    with keeping(has_filter=False, allow_network=allow_network) as keeper, trying_here():
        keeper.call("admit")
        _hooks().ask = ask
        try:
            for folder in snapshots:
                claim_folder(_hooks().announce, folder)
            yield keeper
        finally:
            _hooks().ask = None
            keeper.finish()
