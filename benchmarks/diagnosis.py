"""Are the findings and gains right? `python benchmarks/diagnosis.py [--planted] [CASE ...]`.

The cause is judged on one watched fit. In each round, a watched fit predicts, and unwatched fits
without and with its fix measure, each less its first compilation. The machine's speed drifts, so
the round whose error is the median counts. With --planted, the usual model's step is a fixed 15 ms
that leaves the cores free, as on a GPU, and one round is run.
"""

import itertools
import statistics
import sys
import time

from common import STACK, keras, scratch_folder
from diagnosis_cases import CASES, PLANTED

from keras_gpuwatch import GPUWatch

ROUNDS = 1 if PLANTED else 3
TOLERANCE = 0.15


class FitClock(keras.callbacks.Callback):
    """Times a fit less its first training step and its first validation step, which compile."""

    async_safe = True

    def on_train_begin(self, logs=None):
        self.began = time.perf_counter()
        self.marks = {"train": [], "test": []}

    def on_train_batch_begin(self, batch, logs=None):
        self.marks["train"].append(time.perf_counter())

    def on_test_batch_begin(self, batch, logs=None):
        self.marks["test"].append(time.perf_counter())

    def seconds(self):
        compile_s = 0.0
        for marks in filter(None, self.marks.values()):
            # The second step may compile too.
            usual_s = statistics.median(b - a for a, b in itertools.pairwise(marks[2:12]))
            compile_s += max(marks[2] - marks[0] - 2 * usual_s, 0.0)
        return time.perf_counter() - self.began - compile_s


def train(case, fix, callback):
    model, arguments = case.build(fix)
    arguments["callbacks"] = [*arguments.get("callbacks", []), callback]
    model.fit(**arguments, verbose=0)
    return callback


def watched(case):
    return train(case, None, GPUWatch(verbose=0)).report


def finding_in(report, case):
    return next((finding for finding in report.findings if finding.id == case.cause), None)


def measured_speedup(case, finding):
    before_s, after_s = (train(case, fix, FitClock()).seconds() for fix in (None, finding.evidence))
    return before_s / after_s


def speedups(case, finding):
    """Return the predicted speed-up, or None, and the measured one."""
    rounds = [(finding.speedup, measured_speedup(case, finding))]
    if finding.speedup is None:
        return rounds[0]
    for _ in range(ROUNDS - 1):
        again = finding_in(watched(case), case)
        # A round that misses the cause predicts no gain.
        rounds.append((again.speedup if again else 1.0, measured_speedup(case, again or finding)))
    return sorted(rounds, key=lambda pair: pair[0] / pair[1])[ROUNDS // 2]


def main(names):
    print(STACK)
    right, close, gains, quiet = [], [], [], []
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
            predicted, measured = speedups(case, finding)
            gains.append(measured > 1.05)
            line += f"measured {measured:.2f}"
            if predicted is not None:
                close.append(abs(predicted / measured - 1) <= TOLERANCE)
                line += f", predicted {predicted:.2f} ({predicted / measured - 1:+.0%})"
        print(line, flush=True)
    labels = ("first cause right", "predictions within 15%", "fixes that gain", "healthy and quiet")
    for label, results in zip(labels, (right, close, gains, quiet), strict=True):
        print(f"{label}: {sum(results)} of {len(results)}")
    return sum(right) >= 0.9 * len(right) and all([*close, *gains, *quiet])


if __name__ == "__main__":
    with scratch_folder():
        sys.exit(not main([name for name in sys.argv[1:] if name != "--planted"]))
