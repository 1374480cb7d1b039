"""The one way in which calls of Keras are added up."""

from dataclasses import dataclass


@dataclass(slots=True)
class CallLedger:
    """The sums of some calls.

    A `CallSite` has one for all calls through its chain of callers, with all of their time.
    `ShortCalls` has one for the short calls on one model, without the first one's time or ours.
    The calls made during another call are what their site's ledger has gained since that began.
    """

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
