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
from keras_gpuwatch.watch.origin import CallOrigin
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
        self.listener = run.listener
        self._batches = run.adapter.spe
        self._thread = run.thread
        self._supervisor = run.supervisor
        self.has_ended = FrameEnd(call.frame)

    def install(self) -> None:
        pass

    def remove(self) -> None:
        self.has_ended = FrameEnd(None)

    def batch_ended(self) -> None:
        """Count a step.

        Keras may call that hook on a pool of threads, which then take turns.
        """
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
    """Start watching a call, unless it is watched already or nothing asks for that.

    It is called as a call begins: by the flag with the list, then by each callback of ours.

    Args:
        called: Where and when the call was made, where the flag saw that.
    """
    if options.flag() is False:
        return None
    _require_private_names(by_flag=member is None)
    call = keras_call.find_call(kind, member, callback_list)
    _finish_stale_runs(call, member)
    is_inside_fit = call.is_validation or (member is not None and member.outcome.run is not None)
    if hooks_of(call.callback_list) or (kind != "fit" and is_inside_fit):
        return None

    is_listed = call.callback_list is not None
    callbacks = list(keras_call.members_of(call.callback_list)) if is_listed else [member]
    ours = [callback for callback in callbacks if isinstance(callback, Member)]
    others = [callback for callback in callbacks if not isinstance(callback, Member)]
    plan = _plan_for(ours, others, by_flag=member is None)
    model = member.trained if member else keras_call.model_of(call.callback_list)
    if plan is None or (model is None and member is None):
        return None

    origin = CallOrigin(
        kind, call.frame or sys._getframe(), model if call.is_stock else None, called
    )
    run = Run(plan, model, origin, call, others, stands_for_model=member)
    if warning := set_aside.warning():
        _warn_once(warning)
    if called is not None:
        run.stopwatch.start_earlier(called[1])
    if "x" in call.arguments:
        run.describe_input(call.arguments["x"], call.arguments)
    if is_listed and model is not None:
        bare_hooks = None
        feed = Feed(call, run.listener, run.adapter, run.recorder.loader.in_memory)
        run.stopwatch.times_callbacks = True
        run.start(ListHooks(call, others, run.listener, run.adapter, feed, run.console))
    else:
        bare_hooks = BareHooks(run, call)
        run.start(bare_hooks)
    _share_run(ours, run, bare_hooks)
    if kind != "fit":  # these have no hook for their one epoch
        run.listener.epoch_began()
    return run


def _require_private_names(by_flag: bool) -> None:
    """Raise if this Keras has lost a name that watching needs."""
    check_private_names()
    require(Feature.WATCHING)
    if by_flag:
        require(Feature.FLAG)


def _finish_stale_runs(call: KerasCall, member: Member | None) -> None:
    """Finish the runs whose calls are over, and the member's own if its fit begins again."""
    own_run = member.outcome.run if member else None
    for run in running():
        restarts = run is own_run and call.kind == "fit" and call.callback_list is None
        if restarts or run.has_ended():
            run.finish(complete=False)


def _plan_for(ours: list[Member], others: list[Any], by_flag: bool) -> Plan | None:
    """Return what our callbacks and the flag ask for together, or None if that is nothing."""
    plans = [callback.plan() for callback in ours if callback.enabled]
    if by_flag and not any(callback.replaces_flag for callback in ours):
        plans.append(replace(full_plan(options.Options()), implicit=True))
    if not plans:
        return None
    plan = combine(plans)
    if plan.profile_steps == "auto" and any(map(keras_call.plans_to_profile, others)):
        return replace(plan, profile_steps=())
    return plan


def _share_run(ours: list[Member], run: Run, bare_hooks: BareHooks | None) -> None:
    """Give each enabled callback the run's outcome, and the hooks that it has to call, if any."""
    for callback in ours:
        if callback.enabled:
            callback.outcome = run.outcome
            callback.bare_hooks = bare_hooks
