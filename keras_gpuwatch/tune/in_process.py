"""`try_changes`: the trials in this process, as in a notebook."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_gpuwatch.backends import sites
from keras_gpuwatch.console import tell
from keras_gpuwatch.tune.contain.this_process import contained_here
from keras_gpuwatch.tune.live.callbacks import is_stock
from keras_gpuwatch.tune.live.fit_setup import is_arrays
from keras_gpuwatch.tune.live.job import Job, Surroundings, fit_runner
from keras_gpuwatch.tune.live.object_state import ObjectState
from keras_gpuwatch.tune.live.variants import CannotApply
from keras_gpuwatch.tune.offer import patch_of
from keras_gpuwatch.tune.patch.patch import read_cell
from keras_gpuwatch.tune.progress import SECONDS, SearchProgress, parse_only
from keras_gpuwatch.tune.results import Results, results_of
from keras_gpuwatch.tune.search import Search
from keras_gpuwatch.watch.history import set_aside


class NotPossibleHere(ValueError):
    """The trials would change something for good. The message says what to run instead."""


class Request(NamedTuple):
    """What the user has asked for.

    Attributes:
        show: Takes each step of the trials.
        name: What the user called, and `command` what has a process of its own.
    """

    only: tuple[str, ...] | None
    seconds: float
    allow_network: bool
    show: Callable[[SearchProgress], None] = lambda progress: None
    name: str = "try_changes"
    command: str = "`keras-gpuwatch try -- python train.py`"

    @staticmethod
    def checked(only: Any, seconds: float | None, allow_network: bool) -> "Request":
        """Return a request from the user's options, or raise `ValueError`."""
        ids, seconds = parse_only(only), SECONDS if seconds is None else seconds
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds={seconds!r} is not valid. Use a number above 0.")
        return Request(ids, seconds, allow_network)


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
    arguments, frame, shown = {**fit_arguments, "x": x, "y": y}, sys._getframe(), set()

    def show(progress: SearchProgress) -> None:
        if progress.running and progress.running not in shown:
            shown.add(progress.running)
            tell(f"keras-gpuwatch: {progress.describe()}")

    request = Request.checked(only, seconds, allow_network)._replace(show=show)
    origin = Surroundings(sites.source_of(frame), sites.sites_of(frame, model, data_of(arguments)))
    progress, results = try_here(model, type(model).fit, arguments, origin, request)
    patch = patch_of([progress], progress.plan, (), read_cell)
    return results.with_trials(patch=patch.text).saved(progress.log_dir)


def data_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the training data and the validation data among the arguments of `fit`."""
    return {"training": arguments.get("x"), "validation": arguments.get("validation_data")}


def try_here(
    model: Any, fit: Any, arguments: dict[str, Any], origin: Surroundings, request: Request
) -> tuple[SearchProgress, Results]:
    """Run the trials on a call of `fit`, and put the user's objects and files back."""
    arguments, callbacks = {**arguments, "verbose": 0}, arguments.get("callbacks")
    stock = filter(is_stock, callbacks) if isinstance(callbacks, (list, tuple)) else ()
    loaders = (data for data in data_of(arguments).values() if not is_arrays(data))
    state = ObjectState([model, *stock, *loaders])
    if state.obstacles:
        raise NotPossibleHere(
            f"{request.name} would use up or change {state.obstacles[0]}. Run {request.command}, "
            "which has a process of its own to throw away."
        )
    why_not_run = f"It needs the script run again, so use {request.command}."
    with contextlib.ExitStack() as stack:
        keeper = stack.enter_context(contained_here(request.allow_network, state.snapshots))
        stack.callback(state.restore)
        stack.enter_context(state.large_arrays_locked())
        stack.enter_context(set_aside(model))
        search = None
        try:
            runner = fit_runner(model, fit, lambda: None)
            job = Job(model, arguments, origin, keeper.scratch, runner, is_stock, must_copy=True)
            search = Search(job, request.only, request.show, SearchProgress())
            search.run(request.seconds)
        except KeyboardInterrupt:
            if search is None or search.progress.report is None:
                raise
            why_not_run = "Interrupted."
        except Exception as error:
            if keeper.stopped or isinstance(error, CannotApply) or "read-only" in str(error):
                why = " ".join(keeper.stopped[:1]) or f"{str(error).rstrip('.')}."
                raise NotPossibleHere(
                    f"{request.name} cannot leave this job as it was. {why} Run {request.command}."
                ) from error
            raise
        notes = (*search.progress.notes, *keeper.notes())
    results = results_of([search.progress], request.only, why_not_run)
    return search.progress, results.with_trials(notes=notes)
