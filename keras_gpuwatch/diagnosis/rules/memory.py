"""Memory: what it holds, how close the fit is to running out, and why it did."""

import math
from collections.abc import Iterator
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.facts import compute_s, is_on_gpu, used_gpus
from keras_gpuwatch.record.devices import Gpu
from keras_gpuwatch.record.model import Activation, Memory, OutOfMemory
from keras_gpuwatch.record.report import Report

_TENSORS = {
    "output": "the output",
    "scores": "the attention scores",
    "weights": "a tensor as large as the weights",
    "inner": "a working tensor",
}
_PURPOSES = {
    "arrays": (
        "TensorFlow copies NumPy arrays to the GPU whole, so a smaller batch does not help. Build "
        'a dataset under `with tf.device("CPU"):`, with `tf.data.Dataset.from_tensor_slices((x, '
        "y)).shuffle(len(x)).batch(batch_size)`, and pass that in their place."
    ),
    "library": (
        "A CUDA library found no room for its own use. Free some of the card, or use a smaller "
        "batch. An index that is too large for an `Embedding` can raise the same error: one step "
        "on the CPU shows that."
    ),
}


def with_peak(report: Report) -> Memory:
    """Return the report's memory with the fullest card's peak and limit.

    NVML's figure is left out: it is mostly reserved.
    """
    cards = [(gpu.own_peak_mib, _limit_mib(report, gpu)) for gpu in used_gpus(report)]
    peak, limit = max(cards, key=lambda card: card[0] or 0.0, default=(None, None))
    return replace(report.memory, peak_mib=peak, limit_mib=limit)


def _limit_mib(report: Report, gpu: Gpu) -> float | None:
    """Return what the allocator may take of a card, if that is known.

    torch may take the whole card. TensorFlow takes less than was free when it started.
    """
    if limit := gpu.readings.get("allocator_limit_mib"):
        return limit.last
    if report.environment.settings.backend == "tensorflow":
        return None
    return gpu.memory_total_mib


def _smaller_batch(report: Report, size: int | None, parts: int = 2) -> str:
    """Say how to divide a batch of `size` into `parts`, and what that changes."""
    settings = report.environment.settings
    traits = report.devices.model
    failure = report.out_of_memory
    if size is not None and size < parts * settings.replicas:
        return (
            "A smaller batch cannot help. Make each sample smaller, with a shorter sequence or a "
            "smaller image, or make the model smaller. Either changes what it learns."
        )
    divide = f"Divide the batch size by {parts} or more"
    if parts == 2:
        divide = "Halve the batch size"
    if size:
        divide += f" (it is {size})"
    if report.kind != "fit":
        return f"{divide}, which changes no result."
    # Under `MirroredStrategy`, Keras raises at the first step that accumulates.
    is_mirrored = (traits and traits.under_strategy) or (failure and failure.under_strategy)
    if settings.keras2 or settings.loop == "custom" or is_mirrored or settings.replicas > 1:
        return f"{divide}. The optimizer then takes {parts} steps for each that it takes now."
    return (
        f"{divide}, and pass `gradient_accumulation_steps={parts}` to the optimizer. "
        "Its steps then stay the same, though batch normalization sees smaller batches."
    )


def memory_pressure(report: Report) -> Iterator[Cause]:
    """Find each card that is close to running out of memory, or that keeps recovering from it."""
    if report.out_of_memory is not None:
        return
    advice = Advice(_smaller_batch(report, report.environment.settings.batch_size))
    for gpu in used_gpus(report):
        retries = gpu.readings.get("allocator_retries")
        used = gpu.readings.get("allocator_used_mib")
        peak = gpu.own_peak_mib or (used.max if used else 0.0)
        room = _limit_mib(report, gpu)
        # A count that stands still is from the first steps, when kernels are tried out.
        if retries and retries.last > retries.mean:
            summary = (
                f"GPU {gpu.index} ran out of memory {retries.last:.0f} times, and each time the "
                "allocator stopped to empty its cache."
            )
            lost_s = compute_s(report) * thresholds.LOSS_MEMORY_RETRIES
            evidence = {"gpu": gpu.index, "allocator_retries": retries.last}
            yield Cause(
                "memory_pressure",
                summary,
                advice,
                lost_s,
                Cost.FAULT,
                evidence=evidence,
                lies_in="compute",
                owned_s=compute_s(report),
            )
        elif used and room and peak >= thresholds.MEMORY_PEAK_SHARE * room:
            if used.max < thresholds.MEMORY_HELD_SHARE * room:
                continue
            summary = (
                f"Tensors on GPU {gpu.index} peaked at {peak:,.0f} of {room:,.0f} MiB, so the fit "
                "is close to running out of memory."
            )
            is_full = used.max >= thresholds.MEMORY_PEAK_SHARE * room
            evidence = {"gpu": gpu.index, "allocator_peak_mib": peak, "limit_mib": room}
            cost = Cost.FAULT if is_full else Cost.REMARK
            yield Cause("memory_pressure", summary, advice, 0.0, cost, evidence=evidence)


def out_of_memory(report: Report) -> Iterator[Cause]:
    """Explain the allocation that ended the call."""
    failure = report.out_of_memory
    if failure is None:
        return
    on_gpu = is_on_gpu(report) and not failure.on_host
    shape, earlier = failure.batch_shape, failure.earlier_shape
    grew = bool(shape and earlier and _items(shape) > _items(earlier))
    parts = [_where_it_ran_out(failure, on_gpu), *_what_took_it(failure, grew)]
    others_mib = 0.0
    if on_gpu:
        others_mib = max(map(_others_mib, used_gpus(report)), default=0.0)
    if others_mib:
        parts.append(f"Other processes held at least {_size(others_mib)} of the card.")
    evidence = {
        "step": failure.step,
        "asked_mib": failure.asked_mib,
        "batch_shape": list(shape) if shape else None,
        "earlier_shape": list(earlier) if earlier else None,
        "others_memory_mib": others_mib or None,
    }
    cards = (_limit_mib(report, gpu) or gpu.memory_total_mib or 0.0 for gpu in used_gpus(report))
    room_mib = max(cards, default=None) if on_gpu else failure.host_mib
    advice = Advice(_avoid(report, failure, grew, others_mib, room_mib))
    yield Cause("out_of_memory", " ".join(parts), advice, 0.0, Cost.BLOCKER, evidence=evidence)


def _where_it_ran_out(failure: OutOfMemory, on_gpu: bool) -> str:
    if not failure.step:
        when = "before the first step"
    elif failure.in_validation:
        when = f"in validation after step {failure.step:,}"
    else:
        when = f"at step {failure.step:,}"
    device = "GPU" if on_gpu else "host"
    asked = f", asking for {_size(failure.asked_mib)}" if failure.asked_mib else ""
    return f"The {device} ran out of memory {when}{asked}."


def _what_took_it(failure: OutOfMemory, grew: bool) -> Iterator[str]:
    """Yield sentences on the tensor that found no room, the batch and the largest tensors."""
    failed = next((tensor for tensor in failure.activations if tensor.failed), None)
    if failed:
        yield f"That was for {_tensor(failed)}, of shape {failed.shape}."
    shape, earlier = failure.batch_shape, failure.earlier_shape
    if grew:
        yield f"The batch had the shape {shape}, where the largest before it had {earlier}."
    elif shape and earlier:
        yield f"The batch had the shape {shape}, as earlier ones had."
    elif shape:
        yield f"The batch had the shape {shape}."
    if others := [tensor for tensor in failure.activations if not tensor.failed][:3]:
        largest = ", ".join(f"{_tensor(tensor)} ({_size(tensor.mib)})" for tensor in others)
        which = "other tensors" if failed else "tensors"
        yield f"The largest {which} of known size: {largest}."


def _avoid(
    report: Report, failure: OutOfMemory, grew: bool, others_mib: float, room_mib: float | None
) -> str:
    """Return the fix for an allocation that failed, by what it was for."""
    if others_mib and others_mib >= (failure.asked_mib or math.inf):
        return "Stop those processes, or pick a free card with `CUDA_VISIBLE_DEVICES`."
    if failure.purpose:
        return _PURPOSES[failure.purpose]
    if failure.batch_shape is None and failure.on_host:
        return "It did not fail in the model: see what the loader or a callback allocates or keeps."
    size = report.environment.settings.batch_size
    if failure.batch_shape:
        size = failure.batch_shape[0]
    too_large = (failure.asked_mib or 0.0) / room_mib if room_mib else 0.0
    parts = 2 ** math.ceil(math.log2(max(too_large, 2)))
    largest = failure.activations[0] if failure.activations else Activation("", 0.0)
    if largest.kind == "weights":
        return f"Give `{largest.layer}` fewer weights, with fewer units or a smaller input to it."
    if size is not None and size < parts * report.environment.settings.replicas:
        if largest.kind != "scores":
            return _smaller_batch(report, size, parts)
        return (
            f"Give `{largest.layer}` a shorter sequence: its scores grow with the square of the "
            "length, and a smaller batch cannot help. Cut the samples into windows, or pool or "
            "stride before that layer. Either changes what the model sees."
        )
    if failure.in_validation:
        return "Use smaller validation batches (`validation_batch_size`), which changes no figure."
    if grew:
        return (
            "Put fewer samples in the batches that are largest, or cut those samples to a fixed "
            "size, which drops data."
        )
    return _smaller_batch(report, size, parts)


def _tensor(tensor: Activation) -> str:
    return f"{_TENSORS[tensor.kind]} of `{tensor.layer}`"


def _others_mib(gpu: Gpu) -> float:
    held = gpu.readings.get("others_memory_mib")
    return held.last if held else 0.0


def _items(shape: tuple[int | None, ...]) -> int:
    return math.prod(filter(None, shape))


def _size(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:,.1f} GiB"
    if mib >= 10:
        return f"{mib:,.0f} MiB"
    return f"{mib:.2g} MiB"
