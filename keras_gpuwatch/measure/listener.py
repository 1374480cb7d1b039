"""What a driver tells of a running fit. Keras's hooks and a hand-written loop are drivers."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Listener(Protocol):
    """For the training thread. No method raises, except for an interruption of the user's."""

    clock: Callable[[], float]
    follows_launch: bool  # whether the open step needs `step_launched`

    def epoch_began(self, epoch: int | None = None) -> None:
        """`epoch` is its number from 0, where Keras tells."""

    def step_began(self, fetched_already: bool) -> float:
        """Return the step's start, which is where the one before it ended.

        `fetched_already` says that the time since then went on this one's batch. The driver
        tells the adapter what it sees of the fetch.
        """

    def fetch(self, batches: Iterator[Any]) -> Any:
        """Return `next(batches)`, marked as a fetch in any capture."""

    def step_launched(self, logs: Any) -> None:
        """The step has been handed to the device, which may still be working on it."""

    def step_ended(self, returned: float, end: float, batches: int = 1, logs: Any = None) -> None:
        """The step has been trained, as far as the host is concerned.

        Args:
            returned: When the train function did. After that come its logs and its callbacks.
            batches: As the driver counts them, in case the adapter has seen none.
        """

    def input_ran_out(self) -> None:
        """The epoch's input has wound down. A last, partial execution may still follow."""

    def input_restarted(self, since: float) -> None:
        """The input was stopped and started again between two epochs."""

    def steps_ended(self) -> None:
        """An epoch or a validation has no more steps. One that is still open ran out of data."""

    def validation_began(self) -> None: ...

    def validation_ended(self) -> None: ...

    def validation_went_on(self, seconds: float, only_freeing: bool) -> None:
        """Time after its last hook, which may hold `only_freeing` a spent iterator."""

    def epoch_figures(self) -> dict[str, float]:
        """Return what to add to the logs of the epoch that is ending."""

    def epoch_ended(self, epoch: int, loss: Any, val_loss: Any) -> None:
        """Keras has waited for these by now, so reading them waits for no device."""

    def callback_began(self, name: str, hook: str, began: float) -> None: ...

    def callback_ran(self, name: str, hook: str, seconds: float) -> None: ...

    def loader_hook_ran(self, seconds: float) -> None: ...

    def failed(self, error: BaseException) -> None:
        """An exception is on its way out. If training goes on, it is forgotten."""

    def finished(self) -> None: ...
