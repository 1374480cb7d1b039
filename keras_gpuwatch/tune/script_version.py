"""A version of the user's script, which is measured by running their command."""

from dataclasses import replace

from keras_gpuwatch.console import tell
from keras_gpuwatch.tune.command import Command
from keras_gpuwatch.tune.measurement import Measurement
from keras_gpuwatch.tune.orders import Order, Precedent


class ScriptVersion:
    """The script with one side of an edit, or with another setting, as its order says.

    Args:
        name: What to call it in messages, such as "the edited script".
        following: The version whose first run this one's runs must follow.
    """

    def __init__(
        self, command: Command, name: str, order: Order, following: "ScriptVersion | None" = None
    ) -> None:
        self._command, self._name, self._order = command, name, order
        self._leader = following or self
        self._runs = 0
        self.first: Measurement | None = None

    def measure(self, observes: bool = False) -> Measurement:
        """Run it once, or raise `CommandFailed`.

        A script may fail late only because its fits were cut short. So an error counts only if it
        comes before the first fit is over, or sooner than in the first run.
        """
        self._runs += 1
        again = f", run {self._runs}" if self._runs > 1 else ""
        tell(f"keras-gpuwatch: running {self._name}{again}")
        first = self._leader.first
        precedent = precedent_of(first) if first else None
        order = replace(self._order, observes=observes, precedent=precedent)
        ending = self._command.run(order)
        has_fewer_calls = first is not None and len(ending.calls) < len(first.calls)
        if not ending.calls or (ending.has_error and has_fewer_calls):
            raise self._command.failure(ending, self._name)
        measurement = self._command.measurement(ending)
        self.first = self.first or measurement
        return measurement


def precedent_of(first: Measurement) -> Precedent:
    """Return what later runs need in order to take the same way through the script."""
    logs = {call.number: call.logs for call in first.fits}
    was_stopped_in_loop = bool(first.calls) and first.calls[-1].place in first.not_reached
    samples = {call.number: call.samples for call in first.fits}
    return Precedent(logs, samples, len(first.calls) if was_stopped_in_loop else None)
