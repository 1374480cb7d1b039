"""From `doctor`'s facts to its answer, and from that to text."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from keras_gpuwatch.commands.doctor.facts import Facts
from keras_gpuwatch.console import printable
from keras_gpuwatch.diagnosis.no_gpu import (
    NAMES,
    Obstacle,
    is_newer_than_build,
    reinstall,
    upgrade,
    why_no_gpu,
)
from keras_gpuwatch.record.devices import Framework, Gpu


@dataclass(frozen=True)
class Answer:
    will_use_gpu: bool | None  # None where that could not be found out
    summary: str
    causes: tuple[Obstacle, ...]
    notes: tuple[str, ...]
    facts: Facts


def conclude(facts: Facts) -> Answer:
    """Decide whether Keras will use a GPU, and list what stands in the way."""
    framework = facts.framework
    notes = tuple(_notes(facts))
    if framework is None or facts.timed_out:
        cause = _no_answer(facts)
        return Answer(None, f"Cannot tell, because {cause.reason}.", (cause,), notes, facts)
    if facts.keras_failure:
        cause = _no_keras(facts)
        return Answer(None, f"Cannot tell, because {cause.reason}.", (cause,), notes, facts)
    if facts.product_on and not facts.product_on.startswith("CPU"):
        where = facts.product_on
        for gpu in facts.listed:
            if gpu.label == facts.product_on:
                number = gpu.label if gpu.index is None else f"GPU {gpu.index}"
                where = ", ".join(filter(None, [number, gpu.name]))
        return Answer(True, f"Yes: Keras will train on {where}.", (), notes, facts)
    causes = why_no_gpu(facts.machine, framework)
    if facts.framework_failure:
        unexplained = ("placed_on_cpu", "not_listed")
        causes = [cause for cause in causes if cause.id not in unexplained]
        causes.append(_failed_product(facts, framework))
    outcome = "will train on the CPU"
    if facts.framework_failure:
        outcome = "cannot train here"
    summary = f"No: Keras {outcome}, because {causes[0].reason}."
    return Answer(False, summary, tuple(causes), notes, facts)


def _no_answer(facts: Facts) -> Obstacle:
    """Return why the framework could not be asked."""
    backend = facts.backend
    if facts.timed_out:
        subject = "the NVIDIA driver" if facts.machine_failure else NAMES[backend]
        reason = f"{subject} gave {facts.machine_failure or facts.framework_failure}"
        return Obstacle("no_answer", reason, "See whether `nvidia-smi` answers. If not, reboot.")
    if backend in facts.installed:
        reason = f"{NAMES[backend]} does not load ({facts.framework_failure})"
        return Obstacle(
            "import_failed", reason, f'Run `python -c "import {backend}"` for the details.'
        )
    other = facts.installed[0] if facts.installed else None
    if backend not in NAMES:
        reason = f"Keras is set to the backend {backend!r}, whose devices keras-gpuwatch cannot see"
        fix = "To see them, set `KERAS_BACKEND` to tensorflow, jax or torch."
        return Obstacle("other_backend", reason, fix)
    switch = f", or set `KERAS_BACKEND={other}`, which is installed" if other else ""
    return Obstacle(
        "no_framework",
        f"Keras's backend, {NAMES[backend]}, is not installed",
        f'Run `pip install "keras-gpuwatch[{backend}]"`{switch}.',
    )


def _no_keras(facts: Facts) -> Obstacle:
    return Obstacle(
        "import_failed",
        f"Keras does not load ({facts.keras_failure})",
        'Run `python -c "import keras"` for the details. If it is not installed, run '
        "`pip install keras`.",
    )


def _failed_product(facts: Facts, framework: Framework) -> Obstacle:
    if is_newer_than_build(facts.machine, framework):
        reason = f"the card is newer than this build of {NAMES[facts.backend]}"
        return Obstacle("new_card", reason, upgrade(framework))
    reason = f"a small convolution and matrix product failed ({facts.framework_failure})"
    fix = f"See in `nvidia-smi` whether the card is full. If it is not: {reinstall(framework)}"
    return Obstacle("product_failed", reason, fix)


def _notes(facts: Facts) -> Iterator[str]:
    """Yield what is good to know on this machine, whatever the answer."""
    machine, framework = facts.machine, facts.framework
    if machine.system != "Darwin":
        note = "An integrated Intel or AMD GPU is never used, and has no number here."
        if machine.system == "Windows":
            note += " Task Manager counts it, so its GPU 1 is often this GPU 0."
        yield note
    if machine.system == "Windows" and facts.listed:
        yield "Task Manager's default graphs miss CUDA work: look at `nvidia-smi` instead."
    if framework and facts.listed and facts.product_on and is_newer_than_build(machine, framework):
        yield f"A card is newer than this build, so a first step may be slow. {upgrade(framework)}"
    if facts.backend == "tensorflow" and 0 < len(facts.listed) < (machine.visible_cards or 0):
        yield (
            "TensorFlow lists fewer GPUs than are visible. It drops a small card beside a bigger "
            "one, unless `TF_MIN_GPU_MULTIPROCESSOR_COUNT` is lowered."
        )
    if not machine.cards:
        return
    yield (
        '"GPU 0" is the number in nvidia-smi and in our charts. A framework counts only the cards '
        'that it may see, from 0 and fastest first: "/physical_device:GPU:0", "/device:GPU:0" '
        'and "cuda:0" all name its first. "XLA_GPU:0" is the same card again.'
    )
    last = machine.cards[-1]
    yield (
        "Keras takes the first of them by itself; no `tf.device` or similar is needed. "
        f"To pick GPU {last.index}, set `CUDA_VISIBLE_DEVICES={last.uuid or last.index}`. "
        "A plain number matches nvidia-smi's if `CUDA_DEVICE_ORDER=PCI_BUS_ID` is set too."
    )
    yield "To compare with a CPU run, set `CUDA_VISIBLE_DEVICES=-1` before Python starts."


def render(answer: Answer) -> str:
    """Return the answer as text for a terminal."""
    lines = _wrapped(answer.summary, "")
    for position, cause in enumerate(answer.causes):
        if position:
            lines += _wrapped(f"Also, {cause.reason}.", "")
        lines += _wrapped(cause.fix, "  Fix: ")
    if rows := list(_rows(answer.facts)):
        lines += ["", *(line for name, text in rows for line in _wrapped(text, f"{name:<10}"))]
    if answer.notes:
        lines += ["", "Good to know"]
        lines += [line for note in answer.notes for line in _wrapped(note, "- ")]
    return "\n".join(lines)


def _rows(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each fact that was found."""
    machine, framework = facts.machine, facts.framework
    if framework:
        build = "built without CUDA"
        if framework.built_for_cuda:
            build = f"built for CUDA {framework.cuda_major or ''}".strip()
        yield "Backend", f"{NAMES[facts.backend]} {framework.version}, {build}"
    if facts.keras_version:
        yield "Keras", facts.keras_version
    yield from _watching_rows(facts)
    if driver := _driver(facts):
        yield "Driver", driver
    for card in machine.cards:
        yield f"GPU {card.index}", _card(card, facts)
    if others := [maker for maker in machine.adapters if maker != "NVIDIA"]:
        yield "Not CUDA", f"{' and '.join(others)} graphics"
    if machine.cuda_visible_devices is not None:
        yield "Setting", f'CUDA_VISIBLE_DEVICES="{machine.cuda_visible_devices}"'
    if facts.product_on:
        yield "Proof", f"a small convolution and matrix product ran on {facts.product_on}"


def _driver(facts: Facts) -> str | None:
    """Return the driver's version and the newest CUDA that it runs, or why it gave no answer."""
    machine = facts.machine
    if facts.machine_failure:
        return f"unavailable ({facts.machine_failure})"
    if machine.driver_version and machine.driver_cuda_major:
        return f"{machine.driver_version}, up to CUDA {machine.driver_cuda_major}"
    return machine.driver_version


def _watching_rows(facts: Facts) -> Iterator[tuple[str, str]]:
    """Say which features these versions turn off, with one row for each."""
    by_feature = {missing.feature: missing for missing in facts.missing_names or ()}
    for missing in by_feature.values():
        yield "Off", missing.sentence
    if facts.keras_version and facts.missing_names == ():
        yield "Features", "all are on: these versions have every private name that we need"


def _card(card: Gpu, facts: Facts) -> str:
    labels = [gpu.label for gpu in facts.listed if gpu.index == card.index]
    parts = [card.name]
    if card.memory_total_mib:
        parts.append(f"{card.memory_total_mib:,.0f} MiB")
    if card.compute_capability:
        parts.append(f"compute capability {card.compute_capability}")
    if labels:
        parts.append(f"{NAMES[facts.backend]}'s {' and '.join(labels)}")
    return ", ".join(filter(None, parts)) or "unnamed"


def _wrapped(text: str, lead: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        96,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
