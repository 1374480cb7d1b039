"""Starts the one run that watches a fit, whichever callbacks or flag asked for it."""

from dataclasses import replace
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras import call as keras_fit
from keras_gpuwatch.backends.keras.hooks import ListHooks
from keras_gpuwatch.callbacks.base import WatchCallback
from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
from keras_gpuwatch.watch.plan import combine
from keras_gpuwatch.watch.run import Run, running


def watch_fit(callback: WatchCallback | None = None, callback_list: Any = None) -> None:
    """Called as training begins: by the flag with the list, then by each callback of ours."""
    if options.flag() is False:
        return
    fit = keras_fit.find_fit(callback, callback_list)
    for run in running():
        if run.has_ended() or (callback and run is callback._run and fit.callback_list is None):
            run.finish(complete=False)
        elif fit.callback_list is not None and run.owner is fit.callback_list:
            return

    members = [callback] if fit.callback_list is None else list(fit.callback_list.callbacks)
    ours = [member for member in members if isinstance(member, WatchCallback)]
    others = [member for member in members if not isinstance(member, WatchCallback)]
    active = [member for member in ours if member.enabled]
    plans = [member._plan() for member in active]
    if callback is None and not any(isinstance(member, GPUWatch) for member in ours):
        plans.append(replace(GPUWatch()._plan(), implicit=True))
    model = callback._trained if callback else keras_fit.model_of(fit.callback_list)
    if not plans or (model is None and callback is None):
        return

    plan = combine(plans)
    if plan.profile_steps == "auto" and any(map(keras_fit.plans_to_profile, others)):
        plan = replace(plan, profile_steps=())
    run = Run(plan, model, fit, others)
    if fit.callback_list is not None and model is not None:
        hooks = ListHooks(run, fit, ours)
        run.start(hooks.install, hooks.remove)
    else:
        run.start()
    for member in active:
        member._join(run, drives=fit.callback_list is None or model is None)
