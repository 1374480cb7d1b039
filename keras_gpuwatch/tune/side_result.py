"""What one side of `verify` measured."""

import math
import statistics
from dataclasses import dataclass

from keras_gpuwatch.record.observation import Observation
from keras_gpuwatch.tune.pairs import student


@dataclass(frozen=True)
class JobTime:
    once_s: float  # starting, compiling, and the epochs that fill a cache
    epochs_s: tuple[float, ...]  # what each later epoch that was measured took, or would have
    later_epochs: float  # as planned
    is_known: bool  # False where an epoch's length is not, so that only paces can be compared
    ran_all: bool

    @property
    def epoch_s(self) -> float:
        return statistics.fmean(self.epochs_s) if self.epochs_s else self.once_s

    @property
    def total_s(self) -> float:
        return self.once_s + self.later_epochs * self.epoch_s

    def half_width(self, of_whole: bool) -> float:
        """Of the 95% interval that the epochs' spread gives, as a share of the job or an epoch."""
        count = len(self.epochs_s)
        if count < 2:
            return 0.0
        epoch_s = student(count) * statistics.stdev(self.epochs_s) / math.sqrt(count)
        return epoch_s * self.later_epochs / self.total_s if of_whole else epoch_s / self.epoch_s


@dataclass(frozen=True)
class SideResult:
    time: JobTime
    observation: Observation | None
    place: str | None
    notes: tuple[str, ...]
