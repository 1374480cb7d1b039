"""`try_changes`: the trials in this process, as in a notebook."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras import state
from keras_gpuwatch.console import tell
from keras_gpuwatch.trials.preparing import fit_job, refuse_distributed
from keras_gpuwatch.trials.progress import NO_TIME, SECONDS, Progress, Results, parse_only
from keras_gpuwatch.trials.session import Session
from keras_gpuwatch.watch.history import set_aside


def try_changes(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    only: Sequence[str] | str | None = None,
    seconds: float | None = None,
    **fit_arguments: Any,
) -> Results:
    """Time the promising changes on this model and data, and leave both as they were.

    Args:
        model: A compiled Keras model.
        x: The data, as for `fit`. Not a generator, which would be used up.
        y: The targets, as for `fit`.
        only: The ids of the trials to run, in place of those that the diagnosis chooses.
        seconds: About how long all of it may take. Defaults to 120.
        **fit_arguments: Those of `fit`. Validation is left out, and so are your own callbacks.

    Raises:
        ValueError: The data can be read only once, or the training is distributed.

    Example:
        >>> try_changes(model, dataset, seconds=60)
    """
    ids, seconds = parse_only(only), SECONDS if seconds is None else seconds
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds={seconds!r} is not valid. Use a number above 0.")
    if isinstance(x, Iterator):
        raise ValueError(
            "try_changes would use up this generator. Give it a PyDataset or a tf.data.Dataset, "
            "or run `keras-gpuwatch try -- python train.py`."
        )
    refuse_distributed(model)
    shown: set[str] = set()

    def show(progress: Progress) -> None:
        if progress.running and progress.running not in shown:
            shown.add(progress.running)
            tell(f"keras-gpuwatch: {progress.describe()}")

    why_not_run = NO_TIME
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="keras-gpuwatch-"))
        for keeping in (
            state.randomness_restored(),
            state.first_read_kept(model),
            set_aside(model),
        ):
            stack.enter_context(keeping)
        call = (x, y), fit_arguments
        job = fit_job(type(model).fit, model, call, scratch, lambda: None, guarded=False)
        if not model.built:
            with options.suspended():
                model.predict(job.base.data, steps=1, verbose=0)
        stack.enter_context(state.model_restored(model))
        session = Session(job, ids, seconds, show)
        try:
            session.run()
        except KeyboardInterrupt:
            if session.progress.report is None:
                raise
            why_not_run = "Interrupted."
    results = Results(session.progress, why_not_run)
    results.save()
    return results
