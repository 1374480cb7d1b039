"""Judges two versions of a whole script: every fit, and every changed file and line."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence
from keras_gpuwatch.record.trials import Training
from keras_gpuwatch.tune.judge.callbacks import compare_arguments
from keras_gpuwatch.tune.judge.coverage import not_covered
from keras_gpuwatch.tune.judge.judge import as_sentence, covered, evidence, gravest
from keras_gpuwatch.tune.judge.loaders import are_same
from keras_gpuwatch.tune.judge.settings import differing_settings
from keras_gpuwatch.tune.observe.edit import Edit
from keras_gpuwatch.tune.observe.statements import changed_statements
from keras_gpuwatch.tune.observe.trace import SeenFit, Trace

# By the id of an unsafe fix, the topic of the one difference that it announces.
ANNOUNCED = {"mixed_precision": "precision", "batch_size": "batch", "prepare_once": "eight_bits"}

_SAME = ("identical", "equivalent")


@dataclass(frozen=True)
class Judgement:
    """The verdict on an edit.

    Attributes:
    by_fit: A word for each line that fits, in the order in which they first do.
    may_be_chance: Whether the script might differ as much from itself, so that it is worth
        running the original again.
    is_admitted: Whether it is the same, but for the differences that were announced.
    """

    training: Training
    why: str
    covered: str
    not_covered: tuple[str, ...]
    by_fit: list[Training]
    may_be_chance: bool
    is_admitted: bool


def judge_script(
    edit: Edit,
    before: Trace,
    after: Trace,
    unreached: Sequence[str] = (),
    announced: Collection[str] = (),
    again: Trace | None = None,
) -> Judgement:
    """Judge an edit by one run of each version.

    Args:
        unreached: The places of the Keras calls that a run did not get to.
        announced: The ids of the unsafe fixes that the user has accepted.
        again: A second run of the original. What differs in that shows nothing about the edit.
    """
    by_place = _by_place(before, after)
    found = [item for items in by_place.values() for item in items]
    found += _count_of_fits(before, after)
    found += _of_passes(before, after)
    gaps = [*not_covered(edit, before, after), *_not_reached(edit, unreached)]
    found += [Evidence("unknown", gap) for gap in gaps]
    topics = {ANNOUNCED[name] for name in announced if name in ANNOUNCED}
    unannounced = [item for item in found if item.topic not in topics]
    is_admitted = gravest(unannounced).training in _SAME
    verdict = gravest(found if is_admitted else unannounced)
    is_plain = any(any(_at_a_glance(*pair)) for pair in zip(before.fits, after.fits, strict=False))
    may_be_chance = verdict.training == "different" and not (is_plain or is_admitted)
    words = [gravest(items).training for items in by_place.values()]
    if again is not None and may_be_chance:
        itself = gravest(item for items in _by_place(before, again).values() for item in items)
        if itself.training == "different":
            why = "two runs of the script as it was differ too, so this shows nothing"
            verdict = Evidence("unknown", f"{why}. {as_sentence(itself.why)}")
            words = [word if word in _SAME else "unknown" for word in words]
    return Judgement(
        verdict.training,
        verdict.why if verdict.why in gaps else as_sentence(verdict.why),
        _covered(before, after),
        tuple(gaps),
        words,
        may_be_chance,
        is_admitted,
    )


def _not_reached(edit: Edit, places: Sequence[str]) -> list[str]:
    """Return a sentence for each call that no run got to, unless the edit changes nothing."""
    if all(file.is_python and not any(changed_statements(file).values()) for file in edit):
        return []
    return [
        f"The Keras call at {place} was not reached, so what the edit does to it is not known."
        for place in places
    ]


def _by_place(before: Trace, after: Trace) -> dict[str | None, list[Evidence]]:
    """Return the evidence on all fits, by the line that makes them."""
    by_place: dict[str | None, list[Evidence]] = {}
    has_several = len({fit.place for fit in after.fits}) > 1
    for old, new in zip(before.fits, after.fits, strict=False):
        found = list(_of_fit(old, new))
        if has_several:
            found = [item._replace(why=f"in the fit at {new.place}, {item.why}") for item in found]
        by_place.setdefault(new.place, []).extend(found)
    return by_place


def _of_fit(old: SeenFit, new: SeenFit) -> Iterator[Evidence]:
    yield from differing_settings(old.glance, new.glance)
    if obstacle := old.glance.obstacle or new.glance.obstacle:
        yield Evidence("unknown", obstacle)
    if old.observation and new.observation:
        yield from evidence(old.observation, new.observation)
        return
    if old.observation or new.observation:
        yield Evidence("unknown", "the two versions do not make their fits in the same order")
    yield from compare_arguments(old.glance, new.glance)


def _at_a_glance(old: SeenFit, new: SeenFit) -> Iterator[Evidence]:
    """Yield the differences that chance cannot explain."""
    yield from differing_settings(old.glance, new.glance)
    if old.observation and new.observation:
        yield from differing_settings(old.observation, new.observation)
        yield from compare_arguments(old.observation, new.observation)


def _of_passes(before: Trace, after: Trace) -> Iterator[Evidence]:
    """Yield where an `evaluate` or a `predict` that both versions make gets other data."""
    old_keys, new_keys = (
        [(seen.kind, seen.code, seen.is_shuffled) for seen in trace.passes]
        for trace in (before, after)
    )
    matcher = difflib.SequenceMatcher(None, old_keys, new_keys)
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        pairs = zip(before.passes[old_start:old_end], after.passes[start:end], strict=False)
        for old, new in pairs:
            if tag == "equal" or old.kind != new.kind:
                continue
            name = f"the `{new.kind}` at {new.place}"
            if new.kind == "predict" and new.is_shuffled != old.is_shuffled:
                yield Evidence("different", f"{name} gets its samples in another order")
            elif not (old.samples and new.samples and are_same(old.samples, new.samples)):
                why = f"the edit reaches the data of {name}, which was not seen to stay the same"
                yield Evidence("unknown", why)


def _count_of_fits(before: Trace, after: Trace) -> Iterator[Evidence]:
    old, new = len(before.fits), len(after.fits)
    if old != new:
        yield Evidence("different", f"the number of fits is {new:,}, where it was {old:,}")
    elif not any(fit.observation for fit in after.fits):
        yield Evidence("unknown", "no fit trains for even one epoch, so none was observed")


def _covered(before: Trace, after: Trace) -> str:
    pairs = zip(before.fits, after.fits, strict=False)
    seen = [(old.observation, new.observation) for old, new in pairs]
    texts = [covered(old, new) for old, new in seen if old and new]
    sentences = texts[:1]
    if len(texts) > 1:
        sentences.append(f"That was the first of {len(texts)} fits that were compared in this way.")
    if others := len(seen) - len(texts):
        sentences.append(
            f"Of {others:,} more from the same lines, only the settings were compared."
        )
    return " ".join([*sentences, "Nothing after the last Keras call was run."])
