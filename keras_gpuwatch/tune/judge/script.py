"""Judges two versions of a whole script, fit by fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_gpuwatch.record.trials import Sameness, Training
from keras_gpuwatch.tune.judge.judge import differing_settings, judge
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.observe.witness import Trace

_WORST_FIRST = ("different", "unknown", "equivalent", "identical")


@dataclass(frozen=True)
class Judgement:
    training: Training
    why: str
    covered: str
    not_covered: tuple[str, ...]
    by_fit: list[Training]
    may_be_chance: bool
    is_admitted: bool  # whether a patch may be written: it is the same, but for what was announced


def judge_script(
    edit: Sequence[ChangedFile],
    before: Trace,
    after: Trace,
    unreached: Sequence[str] = (),
    announced: Sequence[str] = (),
    again: Trace | None = None,
) -> Judgement:
    pairs = list(zip(before.observations, after.observations, strict=False))
    each = [(place, judge(old, new)) for (_, old), (place, new) in pairs]
    results = [result for _, result in each]
    if len(before.observations) != len(after.observations) or not pairs:
        results.append(Sameness("different", "The two versions do not make the same fits."))
    worst = min(results, key=lambda result: _WORST_FIRST.index(result.training))
    by_place: dict[str, list[Training]] = {}
    for place, result in each:
        by_place.setdefault(place, []).append(result.training)
    has_settings = any(any(differing_settings(old, new)) for (_, old), (_, new) in pairs)
    may_be_chance = worst.training == "different" and not has_settings
    if again and (itself := judge_script(edit, before, again)).training == "different":
        why = f"Two runs of the script as it was differ too, so this shows nothing. {itself.why}"
        worst = replace(worst, training="unknown", why=why)
    not_covered = tuple(f"The call at {place} was not reached." for place in unreached)
    if not_covered and worst.is_same:
        worst = replace(worst, training="unknown", why=not_covered[0])
    return Judgement(
        worst.training,
        worst.why,
        worst.covered,
        not_covered,
        [min(words, key=_WORST_FIRST.index) for words in by_place.values()],
        may_be_chance,
        worst.is_same or bool(announced),
    )
