"""`try_changes`: the trials in this process, as in a notebook."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any

from keras_gpuwatch.backends import sites
from keras_gpuwatch.console import tell
from keras_gpuwatch.tune.contain.this_process import contained_here
from keras_gpuwatch.tune.live.callbacks import is_stock
from keras_gpuwatch.tune.live.fit_setup import is_arrays
from keras_gpuwatch.tune.live.job import Job, Origin, fit_runner
from keras_gpuwatch.tune.live.object_state import ObjectState
from keras_gpuwatch.tune.live.variants import CannotApply
from keras_gpuwatch.tune.offer import patch_of
from keras_gpuwatch.tune.patch.patch import read_cell
from keras_gpuwatch.tune.progress import SECONDS, Progress, parse_only
from keras_gpuwatch.tune.results import Results, results_of
from keras_gpuwatch.tune.search import Search
from keras_gpuwatch.watch.history import set_aside

_COMMAND = "`keras-gpuwatch try -- python train.py`"


def try_changes(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    only: Sequence[str] | str | None = None,
    seconds: float | None = None,
    allow_network: bool = False,
    **fit_arguments: Any,
) -> Results:
    """Time the promising changes on this model and data, and leave both as they were.

    Args:
        model: A compiled Keras model.
        x: The data, as for `fit`. Not a generator, which would be used up.
        y: The targets, as for `fit`.
        only: The ids of the trials to run, in place of those that the diagnosis chooses.
        seconds: About how long all of it may take. Defaults to 120.
        allow_network: Whether the loader may make connections, as to read from a server.
        **fit_arguments: Those of `fit`. Callbacks that you wrote yourself are not run.

    Raises:
        ValueError: Something could not be put back as it was, or the training is distributed.

    Example:
        >>> try_changes(model, dataset, epochs=10, seconds=60)
    """
    ids, seconds = parse_only(only), SECONDS if seconds is None else seconds
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds={seconds!r} is not valid. Use a number above 0.")
    arguments = {**fit_arguments, "x": x, "y": y, "verbose": 0}
    data = {"training": x, "validation": arguments.get("validation_data")}
    callbacks = arguments.get("callbacks")
    stock = filter(is_stock, callbacks) if isinstance(callbacks, list) else ()
    state = ObjectState(
        [model, *stock, *(source for source in data.values() if not is_arrays(source))]
    )
    if state.obstacles:
        raise ValueError(
            f"try_changes would use up or change {state.obstacles[0]}. Run {_COMMAND}, which has a "
            "process of its own to throw away."
        )
    frame, shown = sys._getframe(), set()
    origin = Origin(sites.source_of(frame), sites.sites_of(frame, model, data))

    def show(progress: Progress) -> None:
        if progress.running and progress.running not in shown:
            shown.add(progress.running)
            tell(f"keras-gpuwatch: {progress.describe()}")

    why_not_run = f"It needs the script run again, so use {_COMMAND}."
    with contextlib.ExitStack() as stack:
        keeper = stack.enter_context(contained_here(allow_network, state.snapshots))
        stack.callback(state.restore)
        stack.enter_context(state.large_arrays_locked())
        stack.enter_context(set_aside(model))
        search = None
        try:
            runner = fit_runner(model, type(model).fit, lambda: None)
            job = Job(model, arguments, origin, keeper.scratch, runner, is_stock, must_copy=True)
            search = Search(job, ids, show, Progress())
            search.run(seconds)
        except KeyboardInterrupt:
            if search is None or search.progress.report is None:
                raise
            why_not_run = "Interrupted."
        except Exception as error:
            if keeper.stopped or isinstance(error, CannotApply) or "read-only" in str(error):
                why = " ".join(keeper.stopped[:1]) or f"{str(error).rstrip('.')}."
                raise ValueError(
                    f"try_changes cannot leave this job as it was. {why} Run {_COMMAND}."
                ) from error
            raise
        notes = (*search.progress.notes, *keeper.notes())
    progress = search.progress
    patch = patch_of([progress], progress.plan, (), read_cell)
    results = results_of([progress], ids, why_not_run).with_trials(notes=notes, patch=patch.text)
    return results.saved(progress.log_dir)
