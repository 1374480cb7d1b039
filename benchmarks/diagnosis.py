"""Are the findings and gains right? `python benchmarks/diagnosis.py [--planted] [CASE ...]`.

The cause is judged on one watched fit. In each round, a watched fit predicts, and unwatched fits
without and with its fix measure, each less its first compilation. The geometric means of the rounds
count. A case gets `--rounds=N` of them, 8 by default, and up to four times as many while its error
is uncertain by over 10 points, whatever that error is. A shared machine keeps a speed for minutes,
so rounds in a row would agree on a wrong figure: the cases take turns. With --planted, the usual
model's step is a fixed 15 ms that leaves the cores free, as on a GPU.
"""

import gc
import itertools
import math
import statistics
import sys
import time

from common import NAMES, STACK, interval, keras, option, scratch_folder, torch_threads
from diagnosis_cases import CASES

from keras_gpuwatch import GPUWatch

ROUNDS = option("rounds", 8)
MOST_ROUNDS = 4 * ROUNDS
PRECISION = 0.10  # two standard errors
TOLERANCE = 0.15
LEAST_GAIN = 1.05


class FitClock(keras.callbacks.Callback):
    """Times a fit, and the steps in it that compile."""

    async_safe = True

    def set_model(self, model):
        super().set_model(model)
        self.traced = {}
        for kind in ("train", "test"):
            setattr(model, f"{kind}_step", self.noting_trace(kind, getattr(model, f"{kind}_step")))

    def noting_trace(self, kind, step):
        """Keras first calls a step, to trace it, once the wait for the first batch is over."""

        def noted(*arguments):
            self.traced.setdefault(kind, time.perf_counter())
            return step(*arguments)

        return noted

    def on_train_begin(self, logs=None):
        self.began = time.perf_counter()
        self.marks = {"train": [], "test": []}

    def on_train_batch_begin(self, batch, logs=None):
        self.marks["train"].append(time.perf_counter())

    def on_test_batch_begin(self, batch, logs=None):
        self.marks["test"].append(time.perf_counter())

    def on_train_end(self, logs=None):
        self.seconds = time.perf_counter() - self.began

    def usual_s(self, kind):
        return statistics.median(b - a for a, b in itertools.pairwise(self.marks[kind][2:]))

    def first_steps_s(self, kind):
        return self.marks[kind][2] - self.traced[kind]


def compile_s(*clocks):
    """What the first two steps took beyond the usual, in fits that compile the same step.

    A wait for input can only lengthen a step, so the quickest fit stands for each figure.
    """
    excess_s = 0.0
    for kind in clocks[0].traced:
        first_s = min(clock.first_steps_s(kind) for clock in clocks)
        excess_s += max(first_s - 2 * min(clock.usual_s(kind) for clock in clocks), 0.0)
    return excess_s


def train(case, fix, callback):
    model, arguments = case.build(fix)
    arguments["callbacks"] = [*arguments.get("callbacks", []), callback]
    gc.collect()  # or this fit pays for collecting the models before it
    with torch_threads(fix and fix.get("torch_threads")):
        model.fit(**arguments, verbose=0)
    return callback


def watched(case):
    return train(case, None, GPUWatch(verbose=0)).report


def finding_in(report, case):
    return next((finding for finding in report.findings if finding.id == case.cause), None)


def seconds_without_and_with(case, finding):
    clocks = [train(case, fix, FitClock()) for fix in (None, finding.evidence)]
    if finding.speedup is None:  # such a fix may change what is compiled
        return [clock.seconds - compile_s(clock) for clock in clocks]
    return [clock.seconds - compile_s(*clocks) for clock in clocks]


def measured_speedup(case, finding):
    before_s, after_s = seconds_without_and_with(case, finding)
    return before_s / after_s


def one_round(case, finding):
    """Return a predicted and a measured speed-up. A round that misses the cause predicts none."""
    again = finding_in(watched(case), case)
    return again.speedup if again else 1.0, measured_speedup(case, again or finding)


def uncertainty(rounds):
    errors = [math.log(predicted / measured) for predicted, measured in rounds]
    return interval(errors)[1] if len(errors) > 1 else math.inf


def needs_more(rounds):
    return len(rounds) < ROUNDS or uncertainty(rounds) > PRECISION


def compare(case, rounds):
    """Print how the predictions did. Return their error, and the measured speed-up."""
    predicted, measured = map(statistics.geometric_mean, zip(*rounds, strict=True))
    error = predicted / measured - 1
    print(
        f"{case.name:<34}predicted {predicted:.2f} ({error:+.0%} ± {uncertainty(rounds):.0%}), "
        f"measured {measured:.2f} in {len(rounds)} rounds"
    )
    if abs(error) > TOLERANCE:
        print("  rounds:", ", ".join(f"{a:.2f}/{b:.2f}" for a, b in rounds))
    return error, measured


def main(names):
    print(STACK)
    right, close, gains, quiet, predicting = [], [], [], [], {}
    for case in CASES:
        if names and case.name not in names:
            continue
        report = watched(case)
        if case.cause is None:
            warnings = [finding.id for finding in report.findings if finding.severity != "info"]
            quiet.append(not warnings)
            other = report.time_s.other / report.time_s.total
            print(f"{case.name:<34}healthy, other {other:.1%}: {warnings or 'no warning'}")
            continue
        causes = [finding for finding in report.findings if finding.id != "input_bound"]
        right.append(bool(causes) and causes[0].id == case.cause)
        line = f"{case.name:<34}{case.cause:<18}"
        line += "" if right[-1] else f"WRONG {[cause.id for cause in causes]} "
        if finding := finding_in(report, case):
            measured = measured_speedup(case, finding)
            if finding.speedup is None:
                gains.append(measured > LEAST_GAIN)
                line += f"measured {measured:.2f}"
            else:
                predicting[case] = finding, [(finding.speedup, measured)]
        print(line, flush=True)
    for number in range(2, MOST_ROUNDS + 1):
        unsettled = [case for case, (_, rounds) in predicting.items() if needs_more(rounds)]
        if not unsettled:
            break
        print(f"round {number}: {len(unsettled)} of {len(predicting)} cases", flush=True)
        for case in unsettled:
            finding, rounds = predicting[case]
            rounds.append(one_round(case, finding))
    for case, (_, rounds) in predicting.items():
        error, measured = compare(case, rounds)
        close.append(abs(error) <= TOLERANCE)
        gains.append(measured > LEAST_GAIN)
    labels = ("first cause right", "predictions within 15%", "fixes that gain", "healthy and quiet")
    for label, results in zip(labels, (right, close, gains, quiet), strict=True):
        print(f"{label}: {sum(results)} of {len(results)}")
    return sum(right) >= 0.9 * len(right) and all([*close, *gains, *quiet])


if __name__ == "__main__":
    with scratch_folder():
        sys.exit(not main(NAMES))
