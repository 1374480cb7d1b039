"""What the checks of sameness find, and the arithmetic that they share."""

from typing import Any, NamedTuple

import numpy as np

from keras_gpuwatch.record.trials import Training

_ROUNDING = 1e-5  # of a sample's norm
_Z = 4.3  # deviations of a normal distribution
_TRIED = 200  # rows that are near enough to be compared in full


class Evidence(NamedTuple):
    training: Training
    why: str  # a clause
    topic: str | None = None  # set where an unsafe fix may have announced this very difference


def are_close(first: Any, second: Any) -> Any:
    """Return, for each row, whether it stands for the same values to rounding."""
    return (np.abs(first - second) <= _ROUNDING * np.abs(first[..., :1]) + 1e-12).all(axis=-1)


def in_same_order(first: Any, second: Any) -> bool:
    length = min(len(first), len(second))
    return bool(are_close(first[:length], second[:length]).all())


def identities(*tables: Any) -> list[Any]:
    """Number the rows of all tables, so that those equal to rounding get the same number."""
    rows, inverse = np.unique(np.concatenate(tables), axis=0, return_inverse=True)
    order = np.argsort(rows[:, -1], kind="stable")
    ordered, numbers = rows[order], np.arange(len(rows))
    starts = np.searchsorted(ordered[:, -1], ordered[:, -1] - _ROUNDING * ordered[:, 0] - 1e-12)
    for position in np.flatnonzero(starts < numbers):
        start = max(starts[position], position - _TRIED)
        if len(near := np.flatnonzero(are_close(ordered[position], ordered[start:position]))):
            numbers[order[position]] = numbers[order[start + near[0]]]
    ends = np.cumsum([len(table) for table in tables])
    return list(np.split(numbers[inverse.reshape(-1)], ends[:-1]))


def is_beyond_chance(difference: float, error: float, freedom: float) -> bool:
    """Whether chance gives so large a difference less than about once in 50,000 times."""
    return abs(difference) > error * student_limit(freedom)


def student_limit(freedom: float) -> float:
    """Return the quantile of Student's t that matches `_Z`, by its Cornish-Fisher expansion.

    The terms are those of Abramowitz and Stegun, 26.7.5.
    """
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def means_differ(first: Any, second: Any) -> bool:
    """Whether the means of two sets of numbers differ beyond chance and rounding."""
    if min(len(first), len(second)) < 4:
        return False
    error = np.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    rounding = 100 * _ROUNDING * np.abs(first).mean()
    freedom = min(len(first), len(second)) - 1
    return is_beyond_chance(first.mean() - second.mean(), max(error, rounding), freedom)
