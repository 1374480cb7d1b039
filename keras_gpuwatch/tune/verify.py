"""`verify`: is an edited script the same training, and how much sooner does it end?"""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from keras_gpuwatch.console import tell
from keras_gpuwatch.record.observation import Observation
from keras_gpuwatch.record.trials import Sameness, Verification
from keras_gpuwatch.tune.command import Command, CommandFailed
from keras_gpuwatch.tune.judge.judge import differing_settings, judge
from keras_gpuwatch.tune.orders import Observes, Order
from keras_gpuwatch.tune.pairs import Speedup
from keras_gpuwatch.tune.side_result import JobTime, SideResult

Sources = Mapping[str, bytes]  # by the path of a Python file, what stands in for it

_BEFORE, _AFTER = "the script as it was", "the edited script"


def verify(command: Command, before: Sources, after: Sources, seconds: float) -> Verification:
    """Each side runs twice if there is time, in the order before, after, after, before."""
    began, used = time.monotonic(), set[str]()
    stored = {_BEFORE: _store(command, before), _AFTER: _store(command, after)}

    def run(name: str, observes: Observes | None = None) -> SideResult:
        tell(f"keras-gpuwatch: running {name}{'' if observes in ('before', 'after') else ' again'}")
        order = Order("verify", seconds, sources=stored[name], observes=observes)
        return _side(command, order, name, used=used)

    olds = [run(_BEFORE, "before")]
    if before and not used:
        raise CommandFailed("the command uses none of the Python files that differ, up to its fit.")
    news = [run(_AFTER, "after")]
    old, new = (side[0].observation or Observation() for side in (olds, news))
    sameness, has_time = judge(old, new), time.monotonic() - began < 0.7 * seconds
    # The script may make other data or another model each time, in ways that no seed governs.
    may_be_chance = sameness.training == "different" and not any(differing_settings(old, new))
    if has_time:
        news.append(run(_AFTER))
    if has_time or may_be_chance:
        olds.append(run(_BEFORE, "again" if may_be_chance else None))
    if may_be_chance and (itself := judge(old, olds[1].observation or old)).training == "different":
        why = f"Two runs of {_BEFORE} differ too, so this shows nothing. {itself.why}"
        sameness = replace(sameness, training="unknown", why=why)
    return _verification(sameness, olds, news, command)


def time_side(
    command: Command, order: Order, name: str, environment: Mapping[str, str] | None = None
) -> JobTime:
    return _side(command, order, name, environment).time


def speedup_of_epochs(before: JobTime, after: JobTime) -> Speedup:
    half_width = math.hypot(before.half_width(False), after.half_width(False))
    return Speedup.around(before.epoch_s / after.epoch_s, half_width)


def _store(command: Command, sources: Sources) -> dict[str, str]:
    """Put each in the scratch folder under its own name, and return the paths."""
    paths = {}
    for path, data in sources.items():
        folder = tempfile.mkdtemp(dir=command.guard.scratch)
        paths[path] = os.path.join(folder, os.path.basename(path))
        Path(paths[path]).write_bytes(data)
    return paths


def _side(
    command: Command,
    order: Order,
    name: str,
    environment: Mapping[str, str] | None = None,
    used: set[str] | None = None,
) -> SideResult:
    ending = command.run(order, environment=environment)
    if ending.how != "done":
        failure = command.failure(ending, name)
        for real, other in order.sources.items():
            failure.output = failure.output.replace(other, real)
        raise failure
    if used is not None:
        used |= ending.used
    result: SideResult = ending.value
    return result


def _verification(
    sameness: Sameness, olds: list[SideResult], news: list[SideResult], command: Command
) -> Verification:
    is_known = all(side.time.is_known for side in (*olds, *news))
    totals = [
        [one.time.total_s if is_known else one.time.epoch_s for one in side]
        for side in (olds, news)
    ]
    before_s, after_s = map(statistics.fmean, totals)
    # Epochs differ within a run, and a machine's speed drifts from one run to the next.
    half_widths = [
        max(
            statistics.fmean(one.time.half_width(is_known) for one in side) / math.sqrt(len(side)),
            abs(math.log(seconds[0] / seconds[-1])),
        )
        for side, seconds in zip((olds, news), totals, strict=True)
    ]
    result = Speedup.around(before_s / after_s, math.hypot(*half_widths))
    assumed = ["The fit runs all of its planned epochs, with no early stopping."]
    if not all(side.time.ran_all for side in (*olds, *news)):
        assumed.append("The steps and epochs that were not run take as long as those that were.")
    if not is_known:
        assumed = ["An epoch's length is not known, so the speed-up is that of the steps alone."]
    if len(news) == 1:
        assumed.append("The machine's speed is steady: there was time to run each version once.")
    notes = [*olds[0].notes, *news[0].notes, *command.guard.notes()]
    return Verification(
        sameness.training,
        sameness.why,
        f"{sameness.covered} Nothing after the fit was run.",
        before_s if is_known else None,
        after_s if is_known else None,
        *result,
        tuple(assumed),
        tuple(dict.fromkeys(notes)),
        news[0].place,
    )
