"""Watches the calls that name no callback of ours."""

import sys
import threading
from typing import Any

from keras_gpuwatch.backends.keras import call as keras_call
from keras_gpuwatch.backends.keras.hooks import hooks_of, timed_for_first_hook
from keras_gpuwatch.backends.keras.short_calls import StepsOnly
from keras_gpuwatch.backends.places import users_frame
from keras_gpuwatch.console import Console
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.watch.attach import Member, attach
from keras_gpuwatch.watch.call_sites import CallSite, site_of
from keras_gpuwatch.watch.run import Run, running
from keras_gpuwatch.watch.script import script
from keras_gpuwatch.watch.short_calls import ShortCalls, short_calls_of

_console = Console()
_thread = threading.local()


class _Call:
    """A call of Keras's that is in progress on this thread."""

    kind: CallKind
    site: CallSite
    began: float
    short: ShortCalls | None = None  # None inside another call, where this one is only timed
    begun = False
    run: Run | None = None
    # In place of a run, for one of many short calls:
    planned: int | None = None
    steps: StepsOnly | None = None


def around_call(kind: CallKind, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """Run Keras's own `fit`, `evaluate` or `predict`, and add its time to its site's."""
    outer = getattr(_thread, "call", None)
    call = None
    try:
        if not keras_call.is_for_validation(kwargs):
            call = _thread.call = _begin(kind, model, outer)
    except Exception as error:  # noqa: BLE001
        _console.failed("Watching", error)
    if call is None:
        return method(model, *args, **kwargs)
    try:
        result = method(model, *args, **kwargs)
    except BaseException as error:
        if call.run is not None:
            call.run.listener.failed(error)
            call.run.finish(complete=False)
        raise
    finally:
        _thread.call = outer
        total_s = script.end_call(call.site, call.began)
        if call.steps is not None:
            call.steps.remove()
    if call.planned is not None and call.short is not None:
        steps, steps_s = call.planned, None
        if call.steps is not None:
            steps, steps_s = call.steps.steps, call.steps.seconds
        call.site.ledger.add(steps=steps)
        call.short.add(steps, total_s, steps_s)
    return result


def is_in_a_call() -> bool:
    """Whether this thread is in a call that the flag is about to watch."""
    call: _Call | None = getattr(_thread, "call", None)
    return call is not None and not call.begun


def on_begin(kind: CallKind, callback_list: Any) -> Any:
    """Start watching, and return the list on which to run the call's first hook."""
    was_watched = hooks_of(callback_list) is not None  # as when validation begins
    _watch(kind, callback_list)
    return callback_list if was_watched else timed_for_first_hook(callback_list, kind)


def _watch(kind: CallKind, callback_list: Any) -> None:
    """Start a run for the call, or only count it if it is an inner or a folded one."""
    call: _Call | None = getattr(_thread, "call", None)
    try:
        if call is None or call.begun or call.kind != kind:
            if kind == "fit":  # a `fit` of the user's own, or a loop with a `CallbackList`
                attach(kind, None, callback_list)
            return
        call.begun = True
        short = call.short
        planned = keras_call.planned_steps(callback_list)
        if short is None:
            call.site.ledger.add(steps=planned or 0)
        elif short.site and short.is_like(planned) and not _has_ours(callback_list):
            call.planned = planned
            if short.times_next():
                call.steps = StepsOnly(callback_list, kind, short.fence(callback_list))
        else:
            call.run = attach(kind, None, callback_list, (call.site, call.began))
    except Exception as error:  # noqa: BLE001
        Console().failed("Watching", error)


def _begin(kind: CallKind, model: Any, outer: _Call | None) -> _Call:
    """Find the site of the call that `around_call` is about to make, and start its clock."""
    frame = users_frame(sys._getframe(2))
    inside = outer.site if outer else None
    for run in running():
        if run.thread == threading.get_ident() and not run.has_ended():
            inside = inside or run.origin.site
    call = _Call()
    if inside is None or kind == "fit":
        call.short = short_calls_of(model, kind, frame)
    call.kind = kind
    folded_site = call.short.site if call.short else None
    call.site = folded_site or site_of(kind, frame, inside)
    call.began = script.begin_call(call.site)
    return call


def _has_ours(callback_list: Any) -> bool:
    return any(isinstance(callback, Member) for callback in keras_call.members_of(callback_list))
