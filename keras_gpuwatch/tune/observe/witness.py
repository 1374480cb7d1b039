"""In the script's process: runs one side of an edit, and gathers what the judge needs."""

import os
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from keras_gpuwatch.backends import randomness
from keras_gpuwatch.tune.observe import stand_ins
from keras_gpuwatch.tune.observe.edit import ChangedFile


@dataclass
class Trace:
    observations: list[tuple[str, Any]] = field(default_factory=list)  # each with its place
    used: set[str] = field(default_factory=set)


class Witness:
    def __init__(
        self,
        edit: tuple[ChangedFile, ...],
        side: str,
        scratch: str,
        observes: bool,
        is_worker: bool,
        audit_handlers: dict[str, Any],
    ) -> None:
        self._side, self._scratch, self._trace = side, scratch, Trace()
        sources = {}
        for number, file in enumerate(edit):
            path = sources[file.path] = _stand_in(scratch, side, number, file)
            if not is_worker:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                Path(path).write_bytes(getattr(file, side) or b"")
        stand_ins.install(sources, audit_handlers, self._trace.used.add)
        self._restore_entropy = randomness.seed_from_the_start() if edit and not is_worker else int

    def glance(self, model: Any, arguments: dict[str, Any], place: str) -> None:
        self._restore_entropy()

    def observe(self, job: Any, place: str, step_s: float, deadline: float) -> None:
        from keras_gpuwatch.tune.live.clock import OutOfTime
        from keras_gpuwatch.tune.live.job import clause_of
        from keras_gpuwatch.tune.observe.observer import Observer
        from keras_gpuwatch.tune.observe.streams import with_remade_batch

        file = Path(self._scratch, f"reference-{len(self._trace.observations)}")
        is_first = self._side == "before" or not file.exists()
        if is_first:
            reference = Observer.reference_for(step_s, job.is_on_gpu())
        else:
            reference = pickle.loads(file.read_bytes())
        observer = Observer(job, reference, 1.0)
        try:
            found = observer.original(deadline) if is_first else observer.changed((), deadline)
            found = replace(
                found, training=found.training and with_remade_batch(job, found.training, deadline)
            )
        except OutOfTime:
            found = replace(observer.settings(), obstacle="the time ran out. Allow more seconds")
        except Exception as error:  # noqa: BLE001
            why = f"the batches could not be compared: {clause_of(error)}"
            found = replace(observer.settings(), obstacle=why)
        file.write_bytes(pickle.dumps(reference))
        self._trace.observations.append((place, found))

    def hand_over(self, job: Any) -> None:
        job.weights.restore()
        job.objects.restore()

    def trace(self) -> Trace:
        return self._trace


def real_names(text: str, edit: tuple[ChangedFile, ...], scratch: str) -> str:
    for number, file in enumerate(edit):
        for side in ("before", "after"):
            text = text.replace(_stand_in(scratch, side, number, file), file.path)
    return text


def _stand_in(scratch: str, side: str, number: int, file: ChangedFile) -> str:
    return os.path.join(scratch, f"{side}-{number}", os.path.basename(file.path))
