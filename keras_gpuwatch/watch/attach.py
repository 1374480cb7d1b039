"""Starts the one run that watches a Keras call, whichever callbacks or flag asked for it."""

import functools
import sys
import threading
from dataclasses import replace
from typing import Any

from keras_gpuwatch import options
from keras_gpuwatch.backends.keras import call as keras_call
from keras_gpuwatch.backends.keras.call import FrameEnd, KerasCall
from keras_gpuwatch.backends.keras.feed import Feed
from keras_gpuwatch.backends.keras.hooks import ListHooks, hooks_of
from keras_gpuwatch.backends.private import require
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.backends.registry import check_private_names
from keras_gpuwatch.console import warn
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.store import set_aside
from keras_gpuwatch.watch.call_sites import CallSite
from keras_gpuwatch.watch.origin import Origin
from keras_gpuwatch.watch.plan import Plan, combine, full_plan
from keras_gpuwatch.watch.run import Outcome, Run, running

_warn_once = functools.cache(warn)


class Member:
    """A callback of ours, as a run knows it."""

    enabled = True
    replaces_flag = False  # whether the flag leaves a call that has this callback alone
    trained: Any = None  # the model
    outcome: Outcome
    bare_hooks: "BareHooks | None" = None

    def plan(self) -> Plan:
        raise NotImplementedError


class BareHooks:
    """The driver where no list of Keras's calls our callback. It knows only when steps end."""

    def __init__(self, run: Run, call: KerasCall) -> None:
        self.listener, self._batches = run.listener, run.adapter.spe
        self._thread, self._supervisor = run.thread, run.supervisor
        self.has_ended = FrameEnd(call.frame)

    def install(self) -> None:
        pass

    def remove(self) -> None:
        self.has_ended = FrameEnd(None)

    def batch_ended(self) -> None:
        """Keras may call that hook on a pool of threads, which then take turns."""
        if threading.get_ident() == self._thread:
            self._count_step()
        else:
            self._supervisor.ask(self._count_step)

    def _count_step(self) -> None:
        self.listener.step_began(fetched_already=True)
        now = self.listener.clock()
        self.listener.step_ended(now, now, self._batches)


def attach(
    kind: CallKind,
    member: Member | None,
    callback_list: Any = None,
    called: tuple[CallSite, float] | None = None,
) -> Run | None:
    """Called as a call begins: by the flag with the list, then by each callback of ours.

    Args:
        called: Where and when the call was made, where the flag saw that.
    """
    if options.flag() is False:
        return None
    check_private_names()
    require(Feature.WATCHING)
    if member is None:
        require(Feature.FLAG)
    call = keras_call.find_call(kind, member, callback_list)
    own_run = member.outcome.run if member else None
    for run in running():
        restarts = run is own_run and kind == "fit" and call.callback_list is None
        if restarts or run.has_ended():
            run.finish(complete=False)
    is_inside_fit = call.is_validation or (member is not None and member.outcome.run is not None)
    if hooks_of(call.callback_list) or (kind != "fit" and is_inside_fit):
        return None

    listed = call.callback_list is not None
    callbacks = list(keras_call.members_of(call.callback_list)) if listed else [member]
    ours = [one for one in callbacks if isinstance(one, Member)]
    others = [one for one in callbacks if not isinstance(one, Member)]
    plans = [one.plan() for one in ours if one.enabled]
    if member is None and not any(one.replaces_flag for one in ours):
        plans.append(replace(full_plan(options.Options()), implicit=True))
    model = member.trained if member else keras_call.model_of(call.callback_list)
    if not plans or (model is None and member is None):
        return None

    plan = combine(plans)
    if plan.profile_steps == "auto" and any(map(keras_call.plans_to_profile, others)):
        plan = replace(plan, profile_steps=())
    origin = Origin(kind, call.frame or sys._getframe(), model if call.is_stock else None, called)
    run = Run(plan, model, origin, call, others, stands_for_model=member)
    if warning := set_aside.warning():
        _warn_once(warning)
    if called is not None:
        run.stopwatch.start_earlier(called[1])
    if "x" in call.arguments:
        run.describe_input(call.arguments["x"], call.arguments)
    bare_hooks = None
    if listed and model is not None:
        feed = Feed(call, run.listener, run.adapter, run.recorder.loader.in_memory)
        run.stopwatch.times_callbacks = True
        run.start(ListHooks(call, others, run.listener, run.adapter, feed, run.console))
    else:
        run.start(bare_hooks := BareHooks(run, call))
    for one in (one for one in ours if one.enabled):
        one.outcome, one.bare_hooks = run.outcome, bare_hooks
    if kind != "fit":  # these have no hook for their one epoch
        run.listener.epoch_began()
    return run
