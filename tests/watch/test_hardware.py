"""`HardwareWatch` on the stand-in NVML: which cards it watches, and what it says."""

import time

import pytest

from keras_gpuwatch.console import Console
from keras_gpuwatch.record.codec import decode, encode
from keras_gpuwatch.record.devices import Devices, Stat
from keras_gpuwatch.system.host import HostReader
from keras_gpuwatch.system.monitor_options import MonitorOptions, monitor_options
from keras_gpuwatch.system.sampler import Sampler, Tally
from tests.support.nvml_standin import NAME, PretendModel, Watch, standin, uuid_of, watched  # noqa: F401
from tests.support.waiting import within

# ruff: noqa: F811


def cards_logged(watch):
    return {tag.split("/")[0] for tag in watch.scalars if tag.startswith("gpu")}


def test_a_fit_shorter_than_the_interval_gets_its_samples_and_one_line(standin, capsys):
    standin.pretend("GPU:0", allocator=lambda: {"allocator_used_mib": 40.0})
    watch = watched(PretendModel(), interval_s=60)
    assert capsys.readouterr().err == f"keras-gpuwatch: Training on GPU 0, {NAME}\n"
    assert watch.scalars["gpu0/utilization_pct"][0] == 55
    assert watch.scalars["gpu0/allocator_used_mib"][0] == 40
    assert watch.scalars["placement/weights_on_gpu_pct"] == [100]
    assert watch.scalars["host/rss_mib"][0] > 1
    devices = watch.snapshot()
    assert devices.gpus[0].used_by_model
    assert decode(Devices, encode(devices)) == devices


def test_only_the_models_own_cards_are_watched(standin, monkeypatch):
    standin.set({}, {}, {}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    standin.pretend("GPU:0", "GPU:1")
    watch = watched(PretendModel())
    assert cards_logged(watch) == {"gpu1", "gpu3"}
    devices = watch.snapshot()
    assert devices.summary == f"Training on GPUs 1 and 3, {NAME} (GPU:0 and GPU:1 in this process)"
    assert [gpu.framework_devices for gpu in devices.gpus] == [("GPU:1",), ("GPU:0",)]


def test_the_cuda_driver_settles_which_card_an_ordinal_is(standin):
    standin.set({"cuda_uuid": 3}, {}, {})
    standin.pretend("GPU:0")
    assert cards_logged(watched(PretendModel())) == {"gpu2"}


def test_a_card_that_cannot_be_identified_is_not_guessed(standin):
    standin.set({"name": "Slow"}, {}, {})
    standin.pretend("GPU:0")
    devices = watched(PretendModel()).snapshot()
    assert devices.summary == f"Training on GPU:0, {NAME}"
    assert [gpu.used_by_model for gpu in devices.gpus] == [False] * 3


def test_a_mig_instance_gives_its_own_memory(standin, monkeypatch):
    instance = {"uuid": uuid_of(9, "MIG-"), "parent": 1, "memory": "100,0,5000"}
    standin.set({}, {"utilization": None, "memory": "!4"}, instance, count=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", instance["uuid"])
    standin.pretend("GPU:0")
    (gpu,) = watched(PretendModel()).snapshot().gpus
    assert (gpu.index, gpu.memory_total_mib, gpu.readings["memory_used_mib"].last) == (1, 5000, 100)
    assert "utilization_pct" not in gpu.readings


def test_an_unbuilt_model_claims_no_card_until_it_has_weights(standin, capsys):
    standin.set({}, {})
    standin.pretend("GPU:1")
    model = PretendModel(layers=0)
    with Watch(model) as watch:
        assert within(5, lambda: watch.count("host/rss_mib") > 3)
        assert (cards_logged(watch), capsys.readouterr().err) == (set(), "")
        model.weights = PretendModel().weights
        watch.after_first_step()
    assert cards_logged(watch) == {"gpu1"}
    assert "Training on GPU 1" in capsys.readouterr().err


def test_a_model_on_the_cpu_has_every_card_watched_and_the_machine_described(standin):
    standin.set({}, {})
    standin.pretend("CPU:0")
    watch = watched(PretendModel())
    devices = watch.snapshot()
    assert (devices.summary, cards_logged(watch)) == ("Training on CPU", {"gpu0", "gpu1"})
    assert (devices.machine.driver_cuda_major, devices.framework.built_for_cuda) == (12, False)


def test_chosen_devices_are_watched_and_an_absent_one_is_named(standin, caplog):
    standin.set({}, {}, {})
    watch = watched(backend=None, devices=[2, uuid_of(1), 7])
    assert cards_logged(watch) == {"gpu1", "gpu2"}
    assert [message[:43] for message in caplog.messages] == [
        "keras-gpuwatch: devices=[7] names no GPU he"
    ]
    assert watch.snapshot().summary is None


def test_placement_alone_names_the_card_and_samples_nothing(standin):
    standin.pretend("GPU:0", "CPU:0")
    watch = watched(PretendModel(), monitor=False)
    assert watch.scalars == {"placement/weights_on_gpu_pct": [50]}
    assert watch.snapshot().summary.endswith(f"GPU 0, {NAME}, with 50% of the weights on the CPU")


def test_without_nvml_one_line_says_so_and_the_rest_works(standin, capsys, caplog):
    standin.set(init="!9")
    standin.pretend("GPU:0", allocator=lambda: {"allocator_used_mib": 40.0})
    watched(PretendModel())
    watch = watched(PretendModel())
    assert capsys.readouterr().err.count("No GPU readings: the NVIDIA driver is not loaded") == 1
    assert {tag for tag in watch.scalars if "gpu0" in tag} == {"gpu0/allocator_used_mib"}
    assert (watch.snapshot().machine, caplog.messages) == (None, [])


def test_a_line_said_once_outlives_a_fit_that_leaves_no_output(standin, capsys):
    for console in (Console(held=True), Console(held=True), Console()):
        console.say_once("No GPU readings")
        console.say_once("No GPU readings")
    assert capsys.readouterr().err == "keras-gpuwatch: No GPU readings\n"


def test_samples_during_first_compilation_stay_out_of_the_means(standin):
    standin.set({"utilization": 0})
    with Watch(backend=None) as watch:
        assert within(5, lambda: watch.count("gpu0/utilization_pct") > 3)
        standin.set({"utilization": 90})
        watch.after_first_step()
        assert within(5, lambda: watch.scalars["gpu0/utilization_pct"].count(90) > 3)
    assert watch.snapshot().gpus[0].readings["utilization_pct"].mean == 90


def test_a_tally_keeps_mean_maximum_and_last():
    tally = Tally()
    for value in (2.0, 8.0, 5.0):
        tally.add({"x": value}, steady=True)
    assert tally.stats() == {"x": Stat(5.0, 8.0, 5.0, 3)}


def test_host_rates_need_a_window_long_enough_to_be_true():
    now = [0.0]
    reader = HostReader(lambda: now[0])
    assert "cpu_pct" not in reader.read() | reader.read()
    started = time.process_time()
    while time.process_time() - started < 0.1:
        pass
    now[0] = 1.0
    values = reader.read()
    assert 0 < values["cpu_pct"] <= 100
    assert values["process_cores"] >= 0.1


def test_a_long_table_is_cut_but_keeps_misplaced_layers(standin):
    standin.pretend(*["GPU:0"] * 999, "CPU:0")
    placement = watched(PretendModel(1000)).snapshot().placement
    assert (len(placement.layers), placement.layers_omitted) == (300, 700)
    assert placement.layers[-1].devices == ("CPU:0",)


def test_options_take_one_device_or_several():
    assert monitor_options(1, 2) == MonitorOptions((1,), 2.0)
    assert monitor_options(["GPU-ab", 0, 0], 0.5) == MonitorOptions(("GPU-ab", 0), 0.5)


@pytest.mark.parametrize("devices", [-1, True, "0,1", "cuda:0", [], [0, None], 1.5])
def test_bad_devices_are_refused_by_name(devices):
    with pytest.raises(ValueError, match="nvidia-smi") as error:
        monitor_options(devices, 1.0)
    assert f"devices={devices!r}" in str(error.value)


@pytest.mark.parametrize("interval_s", [0, -1, "1", None, True, float("nan"), float("inf")])
def test_a_bad_interval_is_refused_by_name(interval_s):
    with pytest.raises(ValueError, match=f"interval_s={interval_s!r}"):
        monitor_options(None, interval_s)


def test_a_fits_first_seconds_are_sampled_faster_than_its_interval():
    samples = []
    sampler = Sampler("test", samples.append, 3600, Console())
    sampler.thread.start()
    sampler.settle()
    try:
        assert within(10, lambda: samples.count(True) >= 3)
    finally:
        sampler.stop()
