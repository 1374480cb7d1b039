"""Where in the user's program the time goes: its lines, and the ops of its step."""

from dataclasses import dataclass
from typing import Literal

Activity = Literal["input", "validation_input", "callback", "step"]


@dataclass(frozen=True)
class SlowLine:
    """A line of a loader or a callback. Time in a library goes to the line that called it."""

    file: str
    line: int
    text: str
    share: float  # of the time that loaders and callbacks cost
    place: str | None = None  # as it is shown, such as "train.py:12"
    function: str | None = None
    during: Activity | None = None
    callback: str | None = None  # its class
    seconds: float | None = None  # for which it held up the call
    whole_function: bool = False  # plain Python anywhere in the function that begins at this line


@dataclass(frozen=True)
class Standstill:
    """Where a call stands that has not finished a step for a while."""

    seconds: float
    during: Activity | None = None  # None where that could not be seen
    callback: str | None = None  # its class
    hook: str | None = None
    place: str | None = None
    function: str | None = None
    text: str | None = None  # of the line


@dataclass(frozen=True)
class CostlyOp:
    """The ops of one type and shape in one part of the model, from a capture."""

    name: str
    shape: str | None  # of its inputs
    share: float  # of a step's compute
    owner: str | None = None  # the name of its row in `layer_times`; None where nothing says
    scope: str | None = None  # its whole name in the capture
    place: str | None = None  # the user's line that made it
