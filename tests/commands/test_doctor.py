import json
from dataclasses import replace

import pytest

from keras_gpuwatch.backends.private import MissingName
from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.commands.doctor import facts as examination
from keras_gpuwatch.commands.doctor.facts import Facts, ListedGpu
from keras_gpuwatch.commands.doctor.probe import display_adapters
from keras_gpuwatch.commands.doctor.verdict import conclude, render
from keras_gpuwatch.record.devices import Framework, Gpu, Machine
from keras_gpuwatch.system import cuda
from tests.support.nvml_standin import NAME, standin  # noqa: F401
from tests.support.stack import BACKEND

# ruff: noqa: F811

CARD = Gpu(0, NAME, "GPU-1234", memory_total_mib=6144, compute_capability=7.5)
MACHINE = Machine("Linux", (CARD,), driver_version="550.1", driver_cuda_major=12, visible_cards=1)
TENSORFLOW = Framework("tensorflow", "2.22.0", True, 12, 6.0, 9.0, gpus=0)
NO_CARDS = {"cards": (), "visible_cards": None}


def facts(machine=(), framework=(), **changes):
    framework = replace(TENSORFLOW, **dict(framework))
    on_cpu = Facts(framework.backend, replace(MACHINE, **dict(machine)), product_on="CPU:0")
    return replace(on_cpu, framework=framework, **changes)


@pytest.mark.parametrize(
    ("machine", "framework", "cause", "fix"),
    [
        (NO_CARDS, {"missing_libraries": ("libcudnn.so.9",)}, "no_gpu", "If this machine has one"),
        ({**NO_CARDS, "adapters": ("Intel", "NVIDIA")}, {}, "no_driver", "--gpus all"),
        ({**NO_CARDS, "nvml_error": 18}, {}, "driver_mismatch", "Reboot"),
        ({**NO_CARDS, "system": "Darwin"}, {}, "macos", "tensorflow-metal"),
        (
            {"cuda_visible_devices": "", "visible_cards": 0, "cuda_error": 100},
            {},
            "hidden",
            "Unset",
        ),
        ({}, {"kept_on_cpu_by": "KERAS_TORCH_DEVICE=cpu"}, "kept_on_cpu", "KERAS_TORCH_DEVICE"),
        ({"system": "Windows"}, {"built_for_cuda": False}, "native_windows", "WSL2"),
        (
            {"system": "Windows"},
            {"built_for_cuda": False, "backend": "torch"},
            "cpu_build",
            "torch",
        ),
        (
            {"system": "Windows"},
            {"built_for_cuda": False, "version": "2.10.1"},
            "cpu_build",
            "<2.11",
        ),
        ({}, {"built_for_cuda": False, "backend": "jax"}, "cpu_build", "jax[cuda12]"),
        ({}, {"missing_libraries": ("libcudnn.so.9",)}, "missing_libraries", "[and-cuda]"),
        ({"driver_cuda_major": 11}, {}, "old_driver", "525"),
        ({"cuda_error": 34}, {}, "broken_driver", "stubs"),
        ({"cards": (replace(CARD, compute_capability=3.5),)}, {}, "old_card", "older TensorFlow"),
        ({}, {}, "not_listed", "logs"),
    ],
)
def test_each_cause_has_its_fix(machine, framework, cause, fix):
    answer = conclude(facts(machine, framework))
    assert answer.will_use_gpu is False
    assert [found.id for found in answer.causes] == [cause]
    assert fix in answer.causes[0].fix


def test_a_laptop_with_two_gpus_learns_which_trains_and_how_to_choose():
    laptop = facts(
        {"adapters": ("Intel", "NVIDIA")}, listed=(ListedGpu("GPU:0", NAME, 0),), product_on="GPU:0"
    )
    text = " ".join(render(conclude(laptop)).split())
    assert text.startswith(f"Yes: Keras will train on GPU 0, {NAME}.")
    for words in ("Intel graphics", "never used", "=GPU-1234", "=-1", "XLA_GPU:0", "ran on GPU:0"):
        assert words in text


def test_a_listed_gpu_that_cannot_multiply_is_a_no():
    broken = facts(
        {"cards": (replace(CARD, compute_capability=12.0),)},
        {"gpus": 1},
        product_on=None,
        framework_failure="no kernel image",
    )
    answer = conclude(broken)
    assert (answer.will_use_gpu, [cause.id for cause in answer.causes]) == (False, ["new_card"])


def test_a_missing_framework_names_the_extra_and_the_installed_alternative():
    answer = conclude(Facts("tensorflow", MACHINE, installed=("jax",)))
    assert answer.will_use_gpu is None
    assert "keras-gpuwatch[tensorflow]" in answer.causes[0].fix
    assert "KERAS_BACKEND=jax" in answer.causes[0].fix


def test_each_feature_that_is_off_has_one_row():
    gone = [("input_wait", "_a"), ("input_wait", "_b"), ("trying", "_c")]
    missing = tuple(MissingName(feature, "keras", "3.99.0", name) for feature, name in gone)
    text = render(conclude(facts(keras_version="3.99.0", missing_names=missing)))
    assert text.count("\nOff ") == 2
    assert "Input wait is off, because keras 3.99.0 has no `_" in text
    assert "all are on" not in text
    assert "all are on" in render(conclude(facts(keras_version="3.16.0", missing_names=())))


def test_a_backend_that_works_is_no_yes_while_keras_does_not_load():
    answer = conclude(facts(product_on="GPU:0", keras_failure="No module named 'scipy'"))
    assert answer.will_use_gpu is None
    assert "Keras does not load (No module named 'scipy')" in answer.summary


def test_the_backend_comes_from_the_variable_and_then_from_keras_json(tmp_path, monkeypatch):
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert examination.keras_backend() == "jax"
    monkeypatch.delenv("KERAS_BACKEND")
    assert examination.keras_backend() == "torch"


def test_display_adapters_are_found_without_a_driver(tmp_path):
    bus = {"a": ("0x030000", "0x8086"), "b": ("0x030200", "0x10de"), "c": ("0x040300", "0x10de")}
    for name, (kind, vendor) in bus.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "class").write_text(kind + "\n")
        (tmp_path / name / "vendor").write_text(vendor + "\n")
    assert display_adapters(tmp_path) == ("Intel", "NVIDIA")


def test_libraries_installed_by_pip_are_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "nvidia/made_up/lib").mkdir(parents=True)
    (tmp_path / "nvidia/made_up/lib/libmadeup.so.12").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert cuda.missing_libraries(["libmadeup.so.12", "libmadeup.so.13"]) == ("libmadeup.so.13",)


def doctor(monkeypatch, capsys, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return main(["doctor", "--json"]), json.loads(capsys.readouterr().out)


def test_a_framework_that_crashes_is_reported_beside_the_cards(
    standin, tmp_path, monkeypatch, capsys
):
    (tmp_path / "jax.py").write_text(
        "raise ImportError('half installed')"
    )  # the child's first path
    monkeypatch.syspath_prepend(tmp_path)
    variables = standin.variables({}, cuda_init="!803")
    code, answer = doctor(monkeypatch, capsys, KERAS_BACKEND="jax", **variables)
    machine = answer["facts"]["machine"]
    assert (code, machine["cards"][0]["name"], machine["cuda_error"]) == (1, NAME, 803)
    assert "JAX does not load (ImportError: half installed)" in answer["summary"]


def test_a_driver_that_hangs_is_reported(standin, monkeypatch, capsys):
    monkeypatch.setattr(examination, "MACHINE_TIMEOUT_S", 1.0)
    code, answer = doctor(monkeypatch, capsys, **standin.variables({}, init="hang"))
    assert (code, answer["causes"][0]["reason"]) == (1, "the NVIDIA driver gave no answer in 1 s")


@pytest.mark.fit
def test_the_real_framework_proves_its_answer(monkeypatch, capsys):
    from tests.support.stack import BACKEND

    code, answer = doctor(monkeypatch, capsys, KERAS_BACKEND=BACKEND, CUDA_VISIBLE_DEVICES="-1")
    assert (code, answer["facts"]["framework"]["backend"]) == (0, BACKEND)
    assert answer["facts"]["product_on"] in ("CPU:0", "MPS:0")
    assert (answer["facts"]["missing_names"], answer["facts"]["keras_failure"]) == ([], None)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="is about TensorFlow")
def test_on_windows_the_dlls_are_those_that_tensorflow_loads(tmp_path, monkeypatch):
    import tensorflow as tf

    from keras_gpuwatch.backends.tensorflow import devices

    versions = {"CUDART": 110, "CUBLAS": 11, "CUFFT": 10, "CURAND": 10, "CUSOLVER": 11}
    header = tmp_path / "external/local_config_cuda/cuda/cuda/cuda_config.h"
    header.parent.mkdir(parents=True)
    header.write_text("".join(f'#define TF_{k}_VERSION "64_{v}"\n' for k, v in versions.items()))
    build = {
        "cudart_dll_name": "cudart64_112.dll",
        "cuda_version": "64_112",
        "cudnn_version": "64_8",
    }
    for name in ("cudart64_110", "cublas64_11", "cublasLt64_11", "cufft64_10", "curand64_10"):
        (tmp_path / f"{name}.dll").touch()
    monkeypatch.setattr(tf.sysconfig, "get_include", lambda: str(tmp_path))
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(devices, "has_started", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        missing = devices.framework().missing_libraries
    assert missing == ("cusolver64_11.dll", "cudnn64_8.dll")
