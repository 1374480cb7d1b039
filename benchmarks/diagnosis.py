"""Are the findings right? `python benchmarks/diagnosis.py [--planted] [CASE ...]`.

The cause is judged on one watched fit. Then unwatched fits run without its fix, with it twice, and
without it again, each less its first compilation. With --planted, the usual model's step is a
fixed 15 ms that leaves the cores free, as on a GPU.
"""

import gc
import itertools
import statistics
import time

from common import NAMES, STACK, keras, scratch_folder, torch_threads
from diagnosis_cases import CASES

from keras_gpuwatch import GPUWatch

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


def measured_speedup(case, finding):
    fixes = (None, finding.evidence, finding.evidence, None)
    clocks = [train(case, fix, FitClock()) for fix in fixes]
    before, after = clocks[::3], clocks[1:3]
    before_s, after_s = (sum(c.seconds - compile_s(*two) for c in two) for two in (before, after))
    return before_s / after_s


def main(names):
    print(STACK)
    right, quiet, gains, bounded = [], [], [], []
    for case in (case for case in CASES if not names or case.name in names):
        report = train(case, None, GPUWatch(verbose=0)).report
        if case.cause is None:
            warnings = [finding.id for finding in report.findings if finding.severity != "info"]
            quiet.append(not warnings)
            print(f"{case.name:<34}healthy: {warnings or 'no warning'}", flush=True)
            continue
        causes = [finding for finding in report.findings if finding.id != "input_bound"]
        right.append(bool(causes) and causes[0].id == case.cause)
        line = f"{case.name:<34}{case.cause:<18}"
        line += "" if right[-1] else f"WRONG {[cause.id for cause in causes]} "
        if finding := next((cause for cause in causes if cause.id == case.cause), None):
            measured = measured_speedup(case, finding)
            gains.append(measured > LEAST_GAIN)
            line += f"measured {measured:.2f}"
            if finding.speedup is not None:
                bounded.append(measured <= finding.speedup)
                line += f", bound {finding.speedup:.2f}{'' if bounded[-1] else ' EXCEEDED'}"
        print(line, flush=True)
    labels = (
        "first cause right",
        "healthy and quiet",
        "fixes that gain",
        "gains under their bound",
    )
    for label, results in zip(labels, (right, quiet, gains, bounded), strict=True):
        print(f"{label}: {sum(results)} of {len(results)}")


if __name__ == "__main__":
    with scratch_folder():
        main(NAMES)
