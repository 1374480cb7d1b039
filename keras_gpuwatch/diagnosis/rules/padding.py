"""Sequences that are mostly padding, which the model works through all the same."""

import math
from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.facts import compute_s, is_on_gpu, is_worth, listed, then_verify
from keras_gpuwatch.diagnosis.rules.dispatch import dispatch_s
from keras_gpuwatch.record.inputs import Padding
from keras_gpuwatch.record.report import Report

_BUCKETS = 4


def padding(report: Report) -> Iterator[Cause]:
    """Find batches that are mostly padding, and advise by how the model takes sequences."""
    seen = report.inputs.padding
    if seen is None or 1 - seen.mean_length / seen.padded_length < thresholds.PADDING_SHARE:
        return
    needed = seen.longest if seen.sequences.flattened else seen.batch_longest
    spared = 1 - needed / seen.padded_length
    summary = (
        f"In the {seen.batches} batches that were read, "
        f"{1 - seen.mean_length / seen.padded_length:.0%} is padding: sequences of "
        f"{seen.mean_length:,.0f} steps on average are padded to {seen.padded_length:,.0f}, and a "
        f"batch's longest has {seen.batch_longest:,.0f}."
    )
    cost = Cost.REMARK if _kernel_skips_it(report, seen) else Cost.ESTIMATE
    if seen.sequences.flattened:
        fix = (
            f"Pad to a shorter length: the longest sequence that was read has {seen.longest:,} "
            "steps. `Flatten` gives each step its own weights, so that makes a smaller model."
        )
    elif spared >= thresholds.PADDING_SHARE:
        fix = _to_longest(report, seen)
    else:  # it takes other batches to gain much, and those train differently
        spared = 1 - seen.mean_length / seen.padded_length
        cost = Cost.REMARK
        fix = (
            "Put sequences of like length in one batch, as `Dataset.bucket_by_sequence_length` "
            f"does. That changes which samples share a batch. {_mind(report, seen)}"
        )
    if is_worth(report, lost_s := spared * _in_layers_s(report)):
        evidence = {
            "padded_length": seen.padded_length,
            "mean_length": seen.mean_length,
            "batch_longest": seen.batch_longest,
            "masked": seen.sequences.masked,
        }
        can_be_tried = _is_hidden(seen) and report.inputs.loader.kind == "tf.data"
        advice = Advice(fix, "shorter_padding" if can_be_tried else None)
        yield Cause("padding", summary, advice, lost_s, cost, Part.STEP, evidence)


def _to_longest(report: Report, seen: Padding) -> str:
    """Say how to pad each batch only to its own longest sequence."""
    how = {
        "tf.data": "use `padded_batch`, or map `TextVectorization` over whole batches without its "
        "`output_sequence_length`",
        "arrays": "feed the model from a `PyDataset` that calls `pad_sequences` on each batch",
    }.get(report.inputs.loader.kind, "call `pad_sequences` on each batch, without `maxlen`")
    text = f"Pad each batch only to its own longest sequence: {how}. Cut longer ones as before."
    text += f" {_mind(report, seen)}"
    return then_verify(report, text) if _is_hidden(seen) else text


def _is_hidden(seen: Padding) -> bool:
    """Whether a mask hides the padding from every layer."""
    return seen.sequences.masked and not seen.sequences.ignore_masks


def _mind(report: Report, seen: Padding) -> str:
    """Say what else shorter padding needs, and whether it changes the results."""
    notes = []
    if seen.sequences.fixed_length:
        notes.append("The model's `Input` needs `None` for that length.")
    if _is_hidden(seen):
        notes.append("The model masks the padding, so what it computes should stay the same.")
    elif ignoring := seen.sequences.ignore_masks:
        notes.append(
            f"Its results will change, as no mask hides the padding from {listed(ignoring)}."
        )
    else:
        notes.append(
            "The model has no mask and learns from the padding too, so its results will change. "
            "Add `mask_zero=True` to its `Embedding`, or a `Masking` layer."
        )
    if report.environment.settings.jit_compile:
        multiple = 2 ** math.ceil(math.log2(max(seen.longest / _BUCKETS, 8)))
        notes.append(
            f"The step compiles anew for each length, so round it up to a multiple of {multiple}."
        )
    return " ".join(notes)


def _kernel_skips_it(report: Report, seen: Padding) -> bool:
    """Whether cuDNN skips the padding, since TensorFlow gives it each sequence's own length."""
    traits, settings = report.devices.model, report.environment.settings
    has_cudnn = traits is not None and traits.recurrent_layers > len(traits.off_cudnn)
    on_card = is_on_gpu(report) and settings.backend == "tensorflow"
    return has_cudnn and on_card and seen.sequences.masked


def _in_layers_s(report: Report) -> float:
    """Return the compute that grows with a sequence's length.

    Starting a step and updating the weights cost the same at any length.
    """
    rows = report.layer_times
    if not (total_ms := sum(row.total_ms for row in rows)):
        return compute_s(report) - dispatch_s(report)
    apart_ms = sum(row.total_ms for row in rows if row.kind in ("optimizer", "other"))
    return compute_s(report) * (1 - apart_ms / total_ms)
