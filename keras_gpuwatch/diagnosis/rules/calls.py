"""Time lost by how Keras is called: a model compiled for each call, and calls inside a callback.

The script's account uses the same words, so each cause is made from a line's totals alone.
"""

from collections.abc import Iterator
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.facts import is_worth, of_whole
from keras_gpuwatch.record.account import CallTotals
from keras_gpuwatch.record.report import Report

_LEAST_AGAIN = 2
_IN_ONE_BATCH = {
    "predict": "predict_on_batch",
    "evaluate": "test_on_batch",
    "fit": "train_on_batch",
}


def rebuilt_model(report: Report) -> Iterator[Cause]:
    """Find a call that compiled again what an earlier call from its line had compiled."""
    compile_s = report.time_s.compile or 0.0
    if report.call_site and compile_s >= thresholds.MENTION_SHARE * report.time_s.total:
        for cause in compiling_again(report.call_site, of_whole(report, compile_s)):
            yield replace(cause, seconds=compile_s, lies_in="compile")


def keras_in_callback(report: Report) -> Iterator[Cause]:
    """Find costly Keras calls that a callback makes."""
    hooks_s = {callback.name: callback.total_s for callback in report.time_detail.callbacks}
    for calls in report.inner_calls:
        # A hook on one of Keras's own threads holds training up for less time than it runs.
        callback_s = hooks_s.get(calls.callback or "", 0.0)
        lost_s = min(calls.total_s, callback_s)
        if is_worth(report, lost_s):
            # Where the calls are most of a slow callback, the two are one loss.
            seconds = callback_s if 2 * lost_s >= callback_s else lost_s
            for cause in calling_in_callback(calls, of_whole(report, lost_s)):
                yield replace(cause, seconds=seconds, lies_in="callbacks")


def compiling_again(calls: CallTotals, share: str) -> Iterator[Cause]:
    """Yield the cause if a line's calls keep compiling.

    `share` is what it costs, such as "20% of the fit".
    """
    if calls.compiled_again < _LEAST_AGAIN:
        return
    what = "a model on which `compile` had been called again"
    fix = "Call `compile` once, outside the loop. To change the learning rate, assign to "
    fix += "`model.optimizer.learning_rate`. The optimizer then keeps its state between the calls."
    if 2 * calls.new_models >= calls.compiled_again:
        what = "a new model with the same shapes as an earlier one"
        fix = (
            "If the models differ only in their weights, build and compile one model once, outside "
            "the loop. Where each fit must start afresh, as in cross-validation, first give it new "
            "weights with `model.set_weights` and set the optimizer's variables back to their "
            "first values."
        )
    yield Cause(
        "rebuilt_model",
        f"{calls.compiled_again:,} of {calls.count:,} calls of `{calls.kind}` at {calls.place} had "
        f"{what}, so Keras compiled the step again. That takes {share}.",
        Advice(fix),
        calls.compiled_again_s,
        Cost.ESTIMATE,
        evidence={"place": calls.place, "calls": calls.count, "compiled": calls.compiled_again},
    )


def calling_in_callback(calls: CallTotals, share: str) -> Iterator[Cause]:
    """Yield the cause if a callback made these calls. `share` is what they cost."""
    if calls.callback is None:
        return
    times = f"{calls.count:,} times" if calls.count > 1 else "once"
    summary = f"The callback `{calls.callback}` calls `{calls.kind}` {times}, in `{calls.hook}` "
    summary += f"({calls.place}). That takes {share}."
    fix = (
        f"Give `{calls.kind}` a larger `batch_size`, or fewer samples, or call it less often. If "
        "the callback scores the validation data, a metric in `compile` does so in the same pass."
    )
    if calls.steps == calls.count > 1:
        summary += " Each call sets Keras up again for a single batch."
        fix = (
            f"Stack the inputs and call `{calls.kind}` once on all of them. Where one result "
            f"depends on the last, call `model.{_IN_ONE_BATCH[calls.kind]}`, which has no set-up."
        )
    yield Cause(
        "keras_in_callback",
        summary,
        Advice(fix),
        calls.total_s,
        evidence={"callback": calls.callback, "place": calls.place, "calls": calls.count},
    )
