import threading
import time


def our_threads():
    return [thread.name for thread in threading.enumerate() if "gpuwatch" in thread.name]


def within(seconds, condition):
    """Whether `condition` comes true in time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())
