"""The training thread takes no lock, and a forked child inherits nothing that is in use."""

import _thread
import os
import re
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import keras_gpuwatch
from keras_gpuwatch import GPUWatch, load_report
from keras_gpuwatch.store import files
from keras_gpuwatch.system import background
from keras_gpuwatch.system.background import Background
from tests.support.waiting import our_threads, within

PACKAGE = Path(keras_gpuwatch.__file__).parent
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_child(check):
    """Return whether `check` is true in a forked child."""
    if not (child := os.fork()):
        passed = False
        try:
            passed = check()
        finally:
            os._exit(not passed)
    return os.waitpid(child, 0)[1] == 0


def serving():
    thread = Background(lambda: thread.serve(None), "gpuwatch-test")
    thread.start()
    return thread


def test_the_watcher_makes_no_lock_and_starts_threads_in_one_place():
    paths = [*PACKAGE.glob("callbacks/*.py"), *PACKAGE.glob("watch/*.py")]
    paths += PACKAGE.glob("backends/*/adapter.py")
    made = set()
    for path in paths:  # and all that they import
        text = path.read_text("utf-8")
        made |= {(path.name, n) for n in re.findall(r"\b(?:threading|queue)\.([A-Z]\w+)\(", text)}
        for package, names in re.findall(r"from keras_gpuwatch\.?([\w.]*) import (.+)", text):
            if package.startswith("tune"):  # the start hands a script under `try` over to that
                continue
            home = PACKAGE.joinpath(*package.split("."))
            modules = [home.with_suffix(".py"), *(home / f"{n}.py" for n in names.split(", "))]
            paths += [module for module in modules if module.is_file() and module not in paths]
    assert made == {("background.py", "Thread"), ("background.py", "SimpleQueue")}


@pytest.mark.fit
def test_no_code_of_ours_leads_the_training_thread_to_a_lock(monkeypatch, caplog):
    """Python itself releases a plain lock that a `with` block took, so only calls count."""
    from tests.support.fits import at_step, watched
    from tests.support.stack import Batches, arrays, small_model

    takers, watch = set(), GPUWatch(epoch_logs=True)
    library = os.path.dirname(os.__file__)

    def on_event(frame, event, function):
        lock = getattr(function, "__self__", None)
        is_lock = event == "c_call" and isinstance(lock, (_thread.LockType, _thread.RLock))
        if is_lock and function.__name__ in ("acquire", "__enter__"):
            while (file := frame.f_code.co_filename).startswith(
                library
            ) and "-packages" not in file:
                frame = frame.f_back
            takers.add(frame.f_code.co_filename)

    monkeypatch.setattr("keras_gpuwatch.watch.run.state_memory", None)  # for a warning
    model = small_model()
    keras_gpuwatch.enable()
    sys.setprofile(on_event)
    try:
        asks = at_step(3, lambda: watch.report)
        report = watched(Batches(12, 0.02), model, [asks], watch, validation_data=Batches(2))
        for _ in range(12):
            model.predict(arrays(1)[0], verbose=0)
        threading.Event().set()
    finally:
        keras_gpuwatch.disable()
        sys.setprofile(None)
    assert (report.steps, len(caplog.messages) > 0, __file__ in takers) == (12, True, True)
    assert [file for file in takers if Path(file).is_relative_to(PACKAGE)] == []


def test_a_job_runs_on_the_thread_and_on_the_caller_once_that_has_ended():
    thread = serving()
    assert thread.ask(lambda: threading.current_thread().name) == "gpuwatch-test"
    with pytest.raises(ZeroDivisionError):
        thread.ask(lambda: 1 / 0)
    thread.wake()
    assert thread.ask(threading.current_thread) is threading.current_thread()
    assert thread.join(5)


@forks
def test_a_fork_waits_until_our_threads_hold_no_file_and_no_lock(monkeypatch):
    monkeypatch.setattr(background, "_HUNG_AFTER_S", 30)
    thread, lock = serving(), threading.Lock()

    def work():
        with open("log", "w"), lock:
            time.sleep(0.2)

    def is_clean():
        names = [Path(file.path).name for file in psutil.Process().open_files()]
        return not (lock.locked() or "log" in names or thread.is_alive())

    thread.post(work)
    thread.post(work)
    assert within(5, lock.locked)
    assert in_child(is_clean)
    thread.wake()
    assert thread.join(5)


@forks
def test_forks_do_not_keep_waiting_for_a_thread_that_hangs():
    thread, release = serving(), threading.Event()
    thread.post(lambda: release.wait(60))
    assert all(in_child(lambda: thread.join(60)) for _ in range(3))
    assert not thread.catch_up(0.01)
    release.set()
    thread.wake()


@forks
def test_a_child_leaves_its_parents_run_alone_and_gets_a_folder_of_its_own():
    watch = GPUWatch(verbose=0)

    def train(steps, midway=lambda: None):
        with watch.training() as run:
            list(run.batches(range(steps)))
            midway()
        return watch.report

    def own_run():
        return our_threads() == [] and train(7).steps == 7

    results = []
    first = train(5, lambda: results.append(in_child(own_run)))
    assert results == [True]
    assert load_report(first.run_dir).steps == 5
    assert len(list(Path(first.run_dir).parent.iterdir())) == 2
    assert len(list(Path(first.run_dir).glob("report-*"))) == 1


def test_a_report_is_replaced_once_its_reader_lets_go(monkeypatch):
    """Windows refuses to replace a file that is open."""
    refusals, replace = [PermissionError()] * 2, os.replace

    def refusing(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", refusing)
    files.replace("report.json", b"new")
    assert (os.listdir(), files.read("report.json", 9)) == (["report.json"], b"new")
