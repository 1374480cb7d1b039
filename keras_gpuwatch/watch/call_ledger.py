"""The one way in which calls of Keras are added up."""

from dataclasses import dataclass


@dataclass(slots=True)
class CallLedger:
    """Some calls: those from one site, those of one loop, or those made during another call."""

    count: int = 0
    steps: int = 0
    total_s: float = 0.0

    def add(self, count: int = 0, steps: int = 0, total_s: float = 0.0) -> None:
        self.count += count
        self.steps += steps
        self.total_s += total_s

    def since(self, earlier: "CallLedger") -> "CallLedger":
        """Return what has been added since `earlier` was a copy of this."""
        return CallLedger(
            self.count - earlier.count, self.steps - earlier.steps, self.total_s - earlier.total_s
        )
