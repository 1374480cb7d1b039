"""Why a framework is not on the GPU. `doctor` and the `gpu_unused` finding share these checks."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras_gpuwatch.record.devices import Framework, Machine

NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}

_NVML_MISMATCH = 18
_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
_OLDEST_FOR_CUDA_12 = 5.2
_REBOOT = "Reboot. If that does not help, reinstall the NVIDIA driver."
_CUDA_ERRORS = {
    -1: (
        "its driver library is missing",
        "Reinstall the NVIDIA driver. In a container, set `NVIDIA_DRIVER_CAPABILITIES=all`.",
    ),
    34: (
        "a stub library is loaded in place of the driver's",
        "Remove the CUDA toolkit's `stubs` folder from `LD_LIBRARY_PATH`.",
    ),
    100: ("it finds no device", "Check that this job was granted a GPU. Otherwise, reboot."),
    802: ("the system is not ready", "Start `nvidia-fabricmanager`, in the driver's version."),
    803: ("the driver's parts differ in version", _REBOOT),
    804: (
        "this card cannot use the forward-compatibility driver",
        "Upgrade the NVIDIA driver, or remove the `cuda-compat` package.",
    ),
}
_FROM_PYTORCH = "Reinstall torch with the CUDA command from the Get Started page of pytorch.org."
_ON_A_MAC = {
    "tensorflow": "Install `tensorflow-metal`, with a TensorFlow release that it supports.",
    "jax": "Use `KERAS_BACKEND=torch`, which runs on an Apple GPU.",
    "torch": "An Apple GPU needs an arm64 Python and a current torch and macOS.",
}


@dataclass(frozen=True)
class Obstacle:
    id: str
    reason: str  # a clause, to follow "because"
    fix: str
    deliberate: bool = False


def why_no_gpu(machine: Machine, framework: Framework) -> list[Obstacle]:
    """Return everything that stands in the way, the first to deal with first. Never empty."""
    causes = [*_hidden(machine, framework), *_driver(machine, framework)]
    if machine.cards or "NVIDIA" in machine.adapters or machine.nvml_error == _NVML_MISMATCH:
        causes += _installation(machine, framework)
    return causes or [_unexplained(framework)]


def is_newer_than_build(machine: Machine, framework: Framework) -> bool:
    newest = framework.newest_capability
    return newest is not None and any(
        int(card.compute_capability or 0) > newest for card in machine.cards
    )


def reinstall(framework: Framework) -> str:
    """Say how to install the framework again, in the same release and for the same CUDA.

    Other packages may pin the release.
    """
    if framework.backend == "torch":
        return _FROM_PYTORCH
    if framework.backend == "tensorflow" and _release(framework) < [2, 14]:  # before `[and-cuda]`
        return (
            f'Run `pip install "tensorflow=={framework.version}"`, and install CUDA 11 and cuDNN.'
        )
    return f'Run `pip install "{_requirement(framework)}=={framework.version}"`.'


def upgrade(framework: Framework) -> str:
    """Say how to install the framework's newest release."""
    if framework.backend == "torch":
        return _FROM_PYTORCH
    return f'Run `pip install --upgrade "{_requirement(framework)}"`, if nothing pins its release.'


def _requirement(framework: Framework) -> str:
    is_jax = framework.backend == "jax"
    if is_jax:
        return f"jax[cuda{framework.cuda_major or 12}]"
    return "tensorflow[and-cuda]"


def _release(framework: Framework) -> list[int]:
    return [int(part) for part in framework.version.split(".")[:2] if part.isdecimal()]


def _hidden(machine: Machine, framework: Framework) -> Iterator[Obstacle]:
    """Yield the settings that keep the framework from seeing a GPU."""
    value = machine.cuda_visible_devices
    if machine.visible_cards == 0 and value is not None:
        deliberate = value.strip().lower() in ("", "-1", "none", "nodevfiles")
        effect = "is not a valid list of this machine's GPUs"
        if deliberate:
            effect = "hides every GPU"
        yield Obstacle(
            "hidden",
            f'`CUDA_VISIBLE_DEVICES="{value}"` {effect}',
            "Unset `CUDA_VISIBLE_DEVICES`, or set it to 0. Under a job scheduler, ask for a GPU.",
            deliberate,
        )
    if setting := framework.kept_on_cpu_by:
        fix = f"Remove `{setting}` to use the GPU."
        yield Obstacle("kept_on_cpu", f"`{setting}` keeps it on the CPU", fix, deliberate=True)


def _driver(machine: Machine, framework: Framework) -> Iterator[Obstacle]:
    """Yield what is wrong with the NVIDIA driver, or that there is none."""
    install = "install the NVIDIA driver"
    if machine.system != "Windows":
        install += " (under WSL2, on Windows itself), and start any container with `--gpus all`"
    if machine.system == "Darwin":
        reason = "macOS has no CUDA, and no support for an Apple GPU was found"
        yield Obstacle("macos", reason, _ON_A_MAC[framework.backend])
    elif machine.nvml_error == _NVML_MISMATCH:
        reason = "the loaded NVIDIA driver and its libraries differ in version, as after an upgrade"
        yield Obstacle("driver_mismatch", reason, _REBOOT)
    elif not machine.cards and "NVIDIA" in machine.adapters:
        reason = "this machine has an NVIDIA GPU, but no driver for it answers"
        yield Obstacle("no_driver", reason, f"To reach it, {install}.")
    elif not machine.cards and not framework.gpus:
        reason = "no NVIDIA GPU with a working driver was found"
        yield Obstacle("no_gpu", reason, f"If this machine has one, {install}.")
    elif machine.cuda_error and machine.visible_cards:
        why, fix = _CUDA_ERRORS.get(machine.cuda_error, (f"error {machine.cuda_error}", _REBOOT))
        yield Obstacle("broken_driver", f"CUDA cannot start: {why}", fix)


def _installation(machine: Machine, framework: Framework) -> Iterator[Obstacle]:
    """Yield what is wrong with the framework's build, for this machine's driver and cards."""
    name = f"{NAMES[framework.backend]} {framework.version}"
    if framework.built_for_cuda is False:
        yield _built_without_cuda(machine, framework, name)
        return
    needed, offered = framework.cuda_major, machine.driver_cuda_major
    if needed and offered and offered < needed:
        series = _DRIVER_FOR_CUDA.get(needed)
        target = f" to {series} or later" if series else ""
        yield Obstacle(
            "old_driver",
            f"{name} needs CUDA {needed}, and driver {machine.driver_version} stops at {offered}",
            f"Upgrade the NVIDIA driver{target}, or install a build for CUDA {offered}.",
        )
    best = max((card.compute_capability or 0 for card in machine.cards), default=0)
    if framework.oldest_capability and 0 < best < framework.oldest_capability:
        yield Obstacle(
            "old_card",
            f"the card has compute capability {best}, and {name} needs "
            f"{framework.oldest_capability}",
            _fix_for_old_card(framework, best),
        )
    if framework.missing_libraries:
        yield Obstacle(
            "missing_libraries",
            f"{name} cannot find {', '.join(framework.missing_libraries)}",
            _fix_for_libraries(machine, framework),
        )


def _built_without_cuda(machine: Machine, framework: Framework, name: str) -> Obstacle:
    reason = f"this {name} was built without CUDA"
    if machine.system != "Windows" or framework.backend == "torch":
        return Obstacle("cpu_build", reason, reinstall(framework))
    if framework.backend == "tensorflow" and _release(framework) <= [2, 10]:
        return Obstacle("cpu_build", reason, 'Replace it with `pip install "tensorflow<2.11"`.')
    fix = "Train inside WSL2, or use `KERAS_BACKEND=torch` with a CUDA build of torch."
    return Obstacle("native_windows", f"{name} has no GPU support on native Windows", fix)


def _fix_for_old_card(framework: Framework, capability: float) -> str:
    cuda_12_would_do = framework.cuda_major == 13 and capability >= _OLDEST_FOR_CUDA_12
    if not cuda_12_would_do or framework.backend == "tensorflow":
        return f"Install an older {NAMES[framework.backend]} that was built for this card."
    if framework.backend == "jax":
        return (
            "Run `pip uninstall jax-cuda13-plugin jax-cuda13-pjrt`, then "
            f'`pip install "jax[cuda12]=={framework.version}"`.'
        )
    return "Install this release's build for CUDA 12, from Get Started on pytorch.org."


def _fix_for_libraries(machine: Machine, framework: Framework) -> str:
    needed = framework.cuda_major
    pip_has_them = machine.system != "Windows" and (needed or 12) >= 12  # as in `[and-cuda]`
    if pip_has_them:
        return reinstall(framework)
    variable = "PATH" if machine.system == "Windows" else "LD_LIBRARY_PATH"
    return f"Install CUDA {needed or 11} and cuDNN, and add their libraries to `{variable}`."


def _unexplained(framework: Framework) -> Obstacle:
    """Return what is left to say when the driver and the build are in order."""
    name = NAMES[framework.backend]
    if framework.gpus == 0:
        reason = f"{name} lists no GPU, though the driver does"
        return Obstacle(
            "not_listed", reason, f"Read what {name} logs as it starts. {reinstall(framework)}"
        )
    move = "Remove"
    if framework.backend == "torch":
        move = 'Call `model.to("cuda")`, or remove'
    return Obstacle(
        "placed_on_cpu",
        "the program left the model on the CPU",
        f"{move} the device scope or setting that builds it there.",
    )
