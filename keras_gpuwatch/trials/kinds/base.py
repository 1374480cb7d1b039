"""What a trial is."""

from keras_gpuwatch.trials.job import Candidate, Known


class Kind:
    id: str
    line: str  # shown where it is skipped
    is_advice = True  # False where it only answers a question, and has no line to write
    group: str | None = None  # of those in one group, only the fastest goes into `best`

    def candidates(self, known: Known) -> list[Candidate]:
        """Return the ways to make the change, or raise `Skip`. The most promising is measured."""
        raise NotImplementedError

    def afterwards(self, known: Known, speedup: float) -> str | None:
        """Return what to add to the note, once it has been measured."""
        return None
