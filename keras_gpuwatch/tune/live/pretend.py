"""Leaves behind what the code after a fit expects of it, without training.

That is a history of the planned length, and whatever the user's callbacks save or report.
"""

from collections.abc import Callable
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras.model import keras_of
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.tune.contain.hooks import repeated_code
from keras_gpuwatch.tune.live.job import Job


def pretend_fit(
    job: Job, arguments: dict[str, Any], logs: dict[str, Any], set_weights: Callable[[], None]
) -> Any:
    """Take the user's own callbacks through the first and the last epoch, and return the history.

    Args:
        logs: The figures for every epoch.
        set_weights: Called before each epoch ends, and once more, as training would move them.
    """
    model, keras = job.model, keras_of(job.model)
    epochs = range(arguments.get("initial_epoch", 0), arguments["epochs"])
    history = keras.callbacks.History()
    callbacks = [*job.callbacks.working(job.users.callbacks), history]

    def run(hook: str, *values: Any) -> None:
        for callback in callbacks:
            with ignoring(Exception), repeated_code():
                getattr(callback, hook)(*values)

    steps = job.steps(job.users, "training")
    of_training = {name: value for name, value in logs.items() if not name.startswith("val_")}
    model.stop_training, model.history = False, history
    with options.suspended():
        run("set_model", model)
        run("set_params", {"verbose": 0, "epochs": arguments["epochs"], "steps": steps})
        run("on_train_begin", {})
        for epoch in sorted({*epochs[:1], *epochs[-1:]}):
            run("on_epoch_begin", epoch, {})
            run("on_train_batch_begin", 0, {})
            set_weights()
            run("on_train_batch_end", 0, dict(of_training))
            run("on_epoch_end", epoch, dict(logs))
        set_weights()
        run("on_train_end", dict(logs))
    history.epoch = list(epochs)
    history.history = {name: values[-1:] * len(epochs) for name, values in history.history.items()}
    return history
