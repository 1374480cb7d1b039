"""A call that has stopped making steps, and where it stands."""

from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost
from keras_gpuwatch.diagnosis.forecast_words import roughly
from keras_gpuwatch.diagnosis.where import code_at
from keras_gpuwatch.record.report import Report


def standstill(report: Report) -> Iterator[Cause]:
    """Find a call that has finished no step for a while.

    A first step may be compiling for that long, so it is no finding.
    """
    still = report.standstill
    if still is None or still.seconds < thresholds.STANDSTILL_S:
        return
    if still.during in ("step", None) and not report.steps:
        return
    doing = {
        "callback": f"It is in the callback `{still.callback}`, in `{still.hook}`",
        "input": "It is waiting for a batch",
        "validation_input": "It is waiting for a batch of validation data",
        "step": "It is inside a step, which may be compiling or waiting for tf.data",
        None: "It is between two epochs",
    }[still.during]
    fix = "If that is not meant to take so long, interrupt the program and read its traceback."
    if still.place:
        doing += f", at {code_at(still.text, still.function, still.place)}"
        fix = "If that line is not meant to take so long, look at what it waits for."
    yield Cause(
        "standstill",
        f"No step has finished for {roughly(still.seconds)}. {doing}.",
        Advice(fix),
        still.seconds,
        Cost.BLOCKER,
        evidence={"during": still.during, "place": still.place},
        once_s=still.seconds,
    )
