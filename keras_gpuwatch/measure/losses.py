"""The losses of a fit's epochs, in bounded memory."""

from typing import Any

from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.report import EpochLoss

_FIRST_EPOCHS = 50
_LARGEST = 1e30  # that a report may hold


class Losses:
    def __init__(self) -> None:
        self.kept: tuple[EpochLoss, ...] = ()

    def add(self, epoch: int, loss: Any, val_loss: Any) -> None:
        """Keep an epoch's losses, with those of the first few.

        `epoch` counts from 0. A loss may be missing, or anything that a `train_step` returns.
        """
        given = (_number(loss), _number(val_loss))
        if given == (None, None):
            return
        finite = (_if_finite(given[0]), _if_finite(given[1]))
        with ignoring(TypeError, ValueError):  # a loop of the user's may count epochs in any way
            latest = EpochLoss(int(epoch) + 1, *finite, finite != given)
            self.kept = (*self.kept[:_FIRST_EPOCHS], latest)


def _number(value: Any) -> float | None:
    if value is not None:
        with ignoring(Exception):
            return float(value.item() if hasattr(value, "item") else value)
    return None


def _if_finite(loss: float | None) -> float | None:
    if loss is not None and abs(loss) < _LARGEST:
        return loss
    return None
