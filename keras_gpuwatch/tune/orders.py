"""What the command and the script's processes tell each other. Imported as Python starts."""

from dataclasses import dataclass, field
from typing import Any, Literal

Observes = Literal["before", "again", "after"]


@dataclass(frozen=True)
class Order:
    """The answer to "hello"."""

    task: Literal["try", "verify"]
    seconds: float
    only: tuple[str, ...] | None = None
    sources: dict[str, str] = field(default_factory=dict)  # by a Python file, what stands in for it
    # For `verify`: "before" observes the original, and "after" the version to compare with it.
    observes: Observes | None = None
    policy: str | None = None  # a dtype policy, to set before the model is built
    # The command fills in the rest.
    scratch: str = ""
    launched_at: float = 0.0
    allow_network: bool = False
    is_worker: bool = False  # whether this process was started during the trials


@dataclass(frozen=True)
class Message:
    """`fit` asks whether this fit is the one. `news` is progress, or just a sign of life."""

    kind: Literal["hello", "progress", "fit", "news", "used", "done", "refused", "failed"]
    value: Any = None
