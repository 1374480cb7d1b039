import hashlib
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from conftest import within

from keras_gpuwatch.system.threads import blocked, runnable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_working_thread_is_runnable_and_a_waiting_one_is_not():
    done, block = threading.Event(), bytes(2**24)

    def work():
        while not done.is_set():
            hashlib.sha256(block)

    worker, waiter = threading.Thread(target=work), threading.Thread(target=done.wait)
    for thread in (worker, waiter):
        thread.start()
    try:
        time.sleep(0.1)
        assert within(5, lambda: runnable([worker.ident, waiter.ident]) == 1)
        assert runnable([waiter.ident]) == 0
    finally:
        done.set()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thread_in_io_is_blocked_and_one_that_waits_for_a_lock_is_not():
    done, (ours, theirs) = threading.Event(), socket.socketpair()
    reader = threading.Thread(target=theirs.recv, args=[1])
    waiter = threading.Thread(target=done.wait)
    with ours, theirs:
        for thread in (reader, waiter):
            thread.start()
        try:
            time.sleep(0.2)
            place = Path(f"/proc/self/task/{waiter.native_id}/wchan")
            if not place.exists() or place.read_text() in ("", "0"):
                pytest.skip("this kernel does not say where a thread waits")
            assert within(5, lambda: blocked([reader.ident, waiter.ident]) == 1)
            assert blocked([waiter.ident]) == 0
        finally:
            done.set()
            ours.send(b"x")
            reader.join()


def test_an_unknown_thread_gives_no_count():
    assert blocked([-1]) is None
    assert runnable([-1]) is None
