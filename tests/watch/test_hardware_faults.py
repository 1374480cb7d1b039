"""A sick driver, a fork or a thousand fits: training must not notice."""

import gc
import os
import subprocess
import sys
import time
import weakref

import psutil
import pytest

from keras_gpuwatch.watch import hardware
from tests.support.nvml_standin import PretendModel, Watch, standin, watched  # noqa: F401
from tests.support.waiting import our_threads, within

# ruff: noqa: F811

BUSY = "gpu0/utilization_pct"


def goes_on(watch, tag):
    before = watch.count(tag)
    return within(5, lambda: watch.count(tag) > before + 3)


def test_a_lost_card_costs_one_warning_and_the_others_go_on(standin, caplog):
    standin.set({}, {})
    with Watch(backend=None) as watch:
        assert goes_on(watch, BUSY)
        standin.set({"all": "!15"}, {})
        assert within(5, lambda: caplog.messages)
        before = watch.count(BUSY)
        assert goes_on(watch, "gpu1/utilization_pct")
    assert watch.count(BUSY) == before
    (message,) = caplog.messages
    assert "GPU 0 is no longer watched" in message


def test_a_card_that_gives_only_errors_is_rested_and_comes_back(standin, caplog):
    with Watch(backend=None, interval_s=0.002) as watch:
        assert goes_on(watch, BUSY)
        standin.set({"all": "!999"})
        assert within(5, lambda: caplog.messages)
        standin.set({})
        assert goes_on(watch, BUSY)
    assert len(caplog.messages) == 1


def test_readings_survive_someone_elses_shutdown(standin, caplog):
    with Watch(backend=None) as watch:
        assert goes_on(watch, BUSY)
        standin.library.nvmlShutdown()
        assert goes_on(watch, BUSY)
    assert caplog.messages == []


def test_a_hang_mid_run_costs_one_warning_and_host_readings_go_on(standin, caplog, monkeypatch):
    monkeypatch.setattr(hardware, "HUNG_AFTER_S", 0.3)
    with Watch(backend=None) as watch:
        assert goes_on(watch, BUSY)
        standin.set({"power": "hang"})
        assert within(5, lambda: caplog.messages)
        assert goes_on(watch, "host/rss_mib")
        assert watch.snapshot().nvml_problem == "NVML is not answering"
    assert len(caplog.messages) == 1
    before = watch.count(BUSY)
    standin.set({})
    assert within(5, lambda: not our_threads())
    assert watch.count(BUSY) == before


def test_a_hang_at_init_neither_stalls_nor_piles_up_threads(standin, capsys):
    standin.set({}, init="hang")
    standin.pretend("GPU:0")
    started = time.monotonic()
    for _ in range(20):
        watch = watched(PretendModel())
    assert time.monotonic() - started < 4  # waiting for each would take 8 s
    assert our_threads() == ["gpuwatch GPU monitoring"]
    assert watch.count("host/rss_mib")
    assert capsys.readouterr().err.count("Training on GPU:0\n") == 20
    standin.set({})
    assert within(5, lambda: not our_threads())
    assert watched(PretendModel()).count(BUSY)


def test_the_process_exits_while_nvml_hangs(standin):
    code = (
        "from keras_gpuwatch.watch.hardware import *; from keras_gpuwatch.console import Console\n"
        "watch = HardwareWatch(None, None, monitor=MonitorOptions(), placement=True,"
        " on_scalars=len, console=Console())\n"
        "watch.start(); watch.stop()"
    )
    variables = {**os.environ, **standin.variables({"power": "hang"})}
    done = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr.count("NVML is not answering")) == (0, 1)


@pytest.mark.parametrize("broken", ["locate", "accelerator", "allocator"])
def test_a_framework_that_raises_costs_one_warning(standin, caplog, broken):
    setattr(standin.pretend("GPU:0"), broken, lambda *_: 1 / 0)
    with Watch(PretendModel()) as watch:
        watch.after_first_step()
        assert goes_on(watch, BUSY)
    (message,) = caplog.messages
    assert "ZeroDivisionError" in message


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_stop_the_watch_it_inherited(standin):
    with Watch(backend=None, interval_s=60) as watch:
        assert within(5, lambda: watch.count(BUSY))
        child = os.fork()
        if not child:
            watch.stop()
            os._exit(len(watch.snapshot().gpus))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_many_fits_leak_nothing(standin, caplog):
    standin.set({"gpm": 1})
    standin.pretend("GPU:0")
    files = psutil.Process().num_fds()
    model = PretendModel()
    watches = [weakref.ref(watched(model)) for _ in range(200)]
    kept, model = watched(model), weakref.ref(model)
    kept.model = None
    kept.stop()
    gc.collect()
    assert not any(reference() for reference in [model, *watches])
    assert (our_threads(), caplog.messages) == ([], [])
    assert psutil.Process().num_fds() <= files
    assert (standin.counter("users").value, standin.counter("gpm_samples").value) == (1, 0)
