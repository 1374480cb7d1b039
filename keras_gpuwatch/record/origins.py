"""Where an op comes from, by the Python stack on which it was traced."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_OF_A_METRIC = ("update_state", "compute_metrics")
_CALLS = ("fit", "evaluate", "predict")


class Origin(NamedTuple):
    """What the capture or the traced program says of an op."""

    name: str = ""  # such as "MatMul" or "dot"; empty for work that is no single op
    shape: str | None = None
    lines: tuple[tuple[str, int], ...] = ()  # outside installed packages, the innermost first
    place: str | None = None  # the first of those that is the user's
    in_metric: bool = False


def traced_at(origin: Origin, stack: Iterable[tuple[str, int, str]]) -> Origin:
    """Return `origin` with what its stack tells.

    Args:
        stack: Each frame's file, line and function, the innermost first.
    """
    lines = []
    in_metric = False
    for file, line, function in stack:
        is_installed = "-packages" in file
        if is_installed and function.rpartition(".")[2] in _CALLS:
            break  # further out is only the line that called it
        if not is_installed:
            lines.append((file, line))
        in_metric |= function.endswith(_OF_A_METRIC)
    return origin._replace(lines=tuple(lines), in_metric=in_metric)


def shapes_text(shapes: Iterable[Sequence[int | None]]) -> str | None:
    """Return the first three shapes, such as "(256, 32) and (32, 20000)". Scalars are left out."""
    return " and ".join([str(tuple(shape)) for shape in shapes if shape][:3]) or None
