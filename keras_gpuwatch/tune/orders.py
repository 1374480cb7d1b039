"""What the command and the script's processes tell each other. Imported as Python starts."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from keras_gpuwatch.tune.observe.edit import ChangedFile


@dataclass(frozen=True)
class Precedent:
    """What the first run did, so that every later one takes the same way through the script.

    Attributes:
        logs: By a call's number, the figures that its callbacks and its history were given.
        samples: By a call's number, those in an epoch of each data whose length was known.
        calls: How many calls were made, if that run was stopped in a loop.
    """

    logs: dict[int, dict[str, Any]] = field(default_factory=dict)
    samples: dict[int, dict[Any, int]] = field(default_factory=dict)
    calls: int | None = None


@dataclass(frozen=True)
class Order:
    """What one run of the script is for. It is the answer to "hello".

    Attributes:
        task: "search" watches the fits and tries fixes on them. "measure" times them as they are.
        shares: For a search, the seconds of trials for each line that gets any. With None, the
            lines are not known yet: a script's only fit gets its trials, and several are watched.
        wants_patch: Whether one is to be made, so that trials which lead to none matter less.
        edit: The files that differ between two versions, and `side` the version to run.
        observes: Whether to look at all that the judge needs.
        policy: A dtype policy, to set before the model is built.
        most_s: After which the run is given up.
        only_fit: The one fit to measure, counted from 1. With None, all are.
        is_worker: Whether this process was started after the script had reached Keras.
    """

    task: Literal["search", "measure"]
    seconds: float
    only: tuple[str, ...] | None = None
    shares: dict[int, float] | None = None
    wants_patch: bool = False
    edit: tuple[ChangedFile, ...] = ()
    side: Literal["before", "after"] = "before"
    observes: bool = False
    precedent: Precedent | None = None
    policy: str | None = None
    hides_gpu: bool = False
    most_s: float = math.inf
    # The command fills in the rest.
    only_fit: int | None = None
    scratch: str = ""
    launched_at: float = 0.0
    allow_network: bool = False
    is_worker: bool = False

    @property
    def wants_all_calls(self) -> bool:
        """Whether to go on after the last trial, as a patch's first run must."""
        return self.wants_patch and self.shares is None


@dataclass(frozen=True)
class Message:
    """From the script to the command.

    | Kind | Its value | Meaning |
    |---|---|---|
    | hello | | A process has started, and asks for the order |
    | fit | A process id | It has reached a fit, and asks whether measuring begins here |
    | alive | | A call or a step has begun |
    | progress | A line's number | Asks how far that line's trials had got |
    | trials | The line, and its `SearchProgress` | They have got further |
    | call | A `Made` | A call is over, and the script goes on |
    | exit | The witness's trace, and any error | The script has come to its own end |
    | done | Why it stops early, or None | No more is needed |
    | refused, failed | A clause, or a traceback | The present call cannot be measured |
    """

    kind: Literal[
        "hello", "fit", "alive", "progress", "trials", "call", "exit", "done", "refused", "failed"
    ]
    value: Any = None
