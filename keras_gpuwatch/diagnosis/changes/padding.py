"""Less padding, where a mask hides it from the model. No real token is cut."""

import math

from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused, the_call
from keras_gpuwatch.record.changes import Data, SequenceLength, TrimPadding
from keras_gpuwatch.record.look import Tokens
from keras_gpuwatch.record.report import Report

_LEAST_SPARED = 0.2  # of the padded length
_SMALLEST_MULTIPLE = 8  # tensor cores want one
_MOST_LENGTHS = 4  # that a compiled step is to meet


def shorter_padding(report: Report) -> Advice:
    """Propose cutting each batch after its longest sequence, or a shorter `sequence_length`."""
    if report.inputs.loader.kind != "tf.data":
        raise Refused(
            "only batches from tf.data can be cut for you. Pad each batch to its own longest "
            "sequence in your loader, and check that edit with `verify`"
        )
    if report.look is None or (tokens := report.look.training.tokens) is None:
        raise Refused(
            "it needs batches of tokens that end in padding, and a model that masks it and takes "
            "any length"
        )
    found: dict[Data, Tokens] = {"training": tokens}
    if held_out := report.look.validation.tokens:
        found["validation"] = held_out
    if tokens.by_preprocessor:
        return _for_preprocessor(report, found)
    multiple = 1
    if report.environment.settings.jit_compile:
        multiple = _rounded_up(tokens.padded_length / _MOST_LENGTHS)
    needed = math.ceil(tokens.batch_longest / multiple) * multiple
    _require_gain(needed, tokens.padded_length)
    text = (
        f"Cut each batch after its longest sequence, with a last `map` before "
        f"{the_call(report)}. That leaves about {needed:,} of {tokens.padded_length:,} "
        "steps, and drops only padding that the model masks."
    )
    changes = tuple(TrimPadding(data, multiple) for data in found)
    return Advice(text, "shorter_padding", changes=changes)


def _for_preprocessor(report: Report, found: dict[Data, Tokens]) -> Advice:
    lengths = [tokens.longest for tokens in found.values() if tokens.longest is not None]
    if len(lengths) < 1 + (report.inputs.validation_loader is not None):
        raise Refused("not all of the data could be read, so its longest text is not known")
    length, was = _rounded_up(max(lengths)), found["training"].padded_length
    _require_gain(length, was)
    text = (
        f"Give the preprocessor `sequence_length={length}` in place of {was}. The longest text of "
        f"this fit has {max(lengths)} tokens. Raise it again before the model gets longer texts, "
        "which it would cut."
    )
    changes = tuple(SequenceLength(data, length, was) for data in found)
    return Advice(text, "shorter_padding", {"sequence_length": length}, changes)


def _rounded_up(length: float) -> int:
    return math.ceil(length / _SMALLEST_MULTIPLE) * _SMALLEST_MULTIPLE


def _require_gain(needed: int, padded: int) -> None:
    if needed > (1 - _LEAST_SPARED) * padded:
        raise Refused(f"the sequences need {min(needed, padded):,} of their {padded:,} steps")
