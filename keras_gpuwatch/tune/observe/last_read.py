"""Spares a second read of the data where a script fits on it again, as in fine-tuning."""

from typing import Any

from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.live.remembered import Remembered
from keras_gpuwatch.tune.observe.reach import Reach
from keras_gpuwatch.tune.observe.streams import Extents, Seen


class LastRead:
    """What was read for the last fit that was observed."""

    def __init__(self) -> None:
        self.seen: dict[Data, Seen] = {}
        self.extents: Extents = {}
        self._loaders: list[Any] = []  # kept alive, so that no other gets the id of one
        self._key: object = None
        self._has_read_to_build = False

    def note(self, job: Job, seen: dict[Data, Seen], extents: Extents) -> None:
        loaders = _loaders_of(job)
        if not _is_worth_sparing(loaders):
            self._key = None
            return
        self.seen, self.extents = seen, extents
        self._loaders = loaders
        self._key = _key_of(job)
        self._has_read_to_build = job.reads_to_build

    def stands_for(self, job: Job) -> bool:
        """Whether the fit has the same loaders, in the same state, and reads them the same way."""
        if self._key is None or (job.reads_to_build and not self._has_read_to_build):
            return False
        return self._key == _key_of(job)


def _loaders_of(job: Job) -> list[Any]:
    return [job.users.data(which) for which in job.users.parts]


def _is_worth_sparing(loaders: list[Any]) -> bool:
    """Whether they can serve another fit, and take longer to read than to compare."""
    if any(isinstance(loader, Remembered) for loader in loaders):
        return False
    return not fit_setup.is_arrays(loaders[0])


def _key_of(job: Job) -> object:
    job.objects.restore()
    setup = job.users
    return (
        [id(loader) for loader in _loaders_of(job)],
        [setup.workers(which) for which in setup.parts],
        Reach([setup.arguments], [job.model]).code.digest,
        job.adapter.spe,
    )
