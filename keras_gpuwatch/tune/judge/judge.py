"""Judges two versions of one fit, and says on what evidence and how much was compared."""

from collections.abc import Iterable, Iterator

from keras_gpuwatch.diagnosis.sameness import losses
from keras_gpuwatch.diagnosis.sameness.evidence import Evidence, in_same_order
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.observation import Observation, Stream
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.judge import callbacks, settings
from keras_gpuwatch.tune.judge.loaders import compare_loaders
from keras_gpuwatch.tune.judge.samples import compare_samples, has_same_order, topic_of_values

_GRAVEST_FIRST = ("different", "unknown", "equivalent", "identical")
_SAME = Evidence("identical", "it has the same samples in the same order, and the same losses")


def judge(before: Observation, after: Observation) -> Sameness:
    training, why, _ = gravest(evidence(before, after))
    return Sameness(training, as_sentence(why), covered(before, after))


def gravest(found: Iterable[Evidence]) -> Evidence:
    """Return the first of the evidence that speaks most against sameness."""
    return min(found, key=lambda item: _GRAVEST_FIRST.index(item.training), default=_SAME)


def as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:].removesuffix('.')}."


def evidence(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield all that speaks against `identical`, the plainest first."""
    yield from settings.differing_settings(before, after)
    yield from callbacks.compare_callbacks(before, after)
    if obstacle := before.obstacle or after.obstacle:
        yield Evidence("unknown", obstacle)
        return
    yield from settings.compare_weights(before, after)
    of_validation = list(_of_data(before, after, "validation"))
    yield from _of_data(before, after, "training")
    yield from (found._replace(why=f"in validation, {found.why}") for found in of_validation)
    if after.training and bool(before.validation) != bool(after.validation):
        why = "the fit has validation" if after.validation else "the fit has no validation"
        yield Evidence("different", why)
    yield from settings.compare_metrics(before, after)
    yield from settings.compare_schedules(before, after)
    yield from _of_model(before, after, is_same_validation=not of_validation)


def _of_data(before: Observation, after: Observation, which: Data) -> Iterator[Evidence]:
    old, new = before.stream(which), after.stream(which)
    if old is None or new is None:
        return
    same_form = _has_same_form(before, after)
    yield from compare_samples(old, new, which == "training", same_form)
    if same_form:
        topic = topic_of_values(old, new)
        yield from (found._replace(topic=topic) for found in compare_loaders(old, new))
    elif not has_same_order(old.passes[0], new.passes[0]):
        yield Evidence("unknown", "the samples have another form and another order")
    if not old.is_made_like(new):
        yield from callbacks.steering_of_data(after, which)


def _of_model(
    before: Observation, after: Observation, is_same_validation: bool
) -> Iterator[Evidence]:
    old, new = before.computation, after.computation
    if old is None or new is None:
        return
    is_same_code = before.step_code.digest == after.step_code.digest
    may_draw_otherwise = before.compiled_as != after.compiled_as
    found = list(losses.compare_losses(old, new, is_same_code, may_draw_otherwise))
    if found:
        yield from settings.differing_at_once(before, after)
    yield from found
    if is_same_validation:
        yield from losses.compare_validation(old, new)
    if before.training and after.training and _is_padded_otherwise(before.training, after.training):
        if in_same_order(before.training.passes[0].inputs, after.training.passes[0].inputs):
            yield from losses.compare_padding(old, new)
        else:
            yield Evidence("unknown", "the batches have other shapes and another order")
    if settings.changed_number(before.step_code, after.step_code):
        why = (
            "a number that the model or its loss uses was replaced, and the first steps show no "
            "effect. It may act later, so compare two full runs"
        )
        yield Evidence("unknown", why)


def _is_padded_otherwise(before: Stream, after: Stream) -> bool:
    is_edited = before.code.digest != after.code.digest and before.form == after.form
    return is_edited and any(
        old != new for old, new in zip(before.widths, after.widths, strict=False)
    )


def _has_same_form(before: Observation, after: Observation) -> bool:
    """Whether the inputs can be matched: not if work has moved between the data and the model."""
    if not (before.training and after.training):
        return True
    old, new = before.computation, after.computation
    is_other_model = before.step_code.digest != after.step_code.digest
    if is_other_model and old and new and new.own_run:
        has_moved_work = losses.runs_agree(old.runs[0], new.own_run, old.on_gpu)
        if has_moved_work:
            return False
    return before.training.form == after.training.form


def covered(before: Observation, after: Observation) -> str:
    """Say how much of the two fits was compared."""
    if before.obstacle or after.obstacle or not (after.training or after.computation):
        return "Only the fit's settings were compared."
    parts = ["the fit's settings"]
    if before.weights:
        parts.append("its starting weights")
    if any(callback.conduct for callback in (*before.callbacks, *after.callbacks)):
        parts.append("what its callbacks do over the epochs")
    if before.training and after.training:
        parts.append(_extent("training", before.training))
    if before.validation and after.validation:
        parts.append(_extent("validation", before.validation))
    if before.computation and after.computation:
        parts.append(f"the losses of {before.computation.steps} steps from the same weights")
    sentences = [f"Compared {', '.join(parts[:-1])} and {parts[-1]}."]
    if not after.computation:
        sentences.append("The change does not touch the model.")
    if not after.training:
        sentences.append("The change does not touch the data.")
    return " ".join(sentences)


def _extent(name: str, stream: Stream) -> str:
    """Say how many samples were read, as in "all 640 training samples of two epochs"."""
    first = stream.passes[0]
    count = len(first.labels)
    epochs = "two epochs" if len(stream.passes) > 1 else "one epoch"
    if not (stream.is_shortened or stream.is_cut):
        return f"all {count:,} {name} samples of {epochs}"
    total = (stream.steps or 0) * max(first.batch_sizes)
    if total <= 1.1 * count:
        return f"the first {count:,} {name} samples over {epochs}"
    rounded = float(f"{total:.2g}")
    return f"the first {count:,} of about {rounded:,.0f} {name} samples over {epochs}"
