"""Turns the plan into a patch, and offers that only once it is verified over the whole job."""

from dataclasses import dataclass, field

from keras_gpuwatch.console import tell
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record.trials import Verification
from keras_gpuwatch.tune.best import best_ids, plan_of
from keras_gpuwatch.tune.command import Command, CommandFailed
from keras_gpuwatch.tune.pairs import WORTHWHILE
from keras_gpuwatch.tune.patch import git
from keras_gpuwatch.tune.patch.patch import FitEdits, Patch, Read, make_patch, shown, write
from keras_gpuwatch.tune.patch.source_file import ByHand
from keras_gpuwatch.tune.progress import Progress
from keras_gpuwatch.tune.results import edits_of
from keras_gpuwatch.tune.verify import verify

_LEAST_SECONDS = 40.0
# Each edit has been shown to speed up an epoch, so such a gain counts though its interval is wide.
_OFFERED_GAIN = 1.15


@dataclass
class Offer:
    """Where there is no patch, the notes say why."""

    patch: Patch | None = None
    verified: Verification | None = None
    by_hand: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    def make(
        self, command: Command, progress: Progress, read: Read, unsafe: bool, seconds: float
    ) -> None:
        assert progress.report is not None
        every = plan_of(progress, unsafe=True).ids
        altering = [one for one in progress.trials if one.id in every and one.changes_training]
        ids = every if unsafe else best_ids(progress)
        whole, first = (
            make_patch(
                [FitEdits(progress.sites, progress.report, edits_of(progress, chosen))], (), read
            )
            for chosen in (ids, ids[:1])
        )
        self.by_hand = whole.by_hand
        # One edit may spoil the patch for all, so the one that saves most is tried alone too.
        for patch in (whole, first) if first.files != whole.files else (whole,):
            made = [one for one in altering if one.change in patch.made]
            if patch.files and self._verify(command, patch, bool(made), seconds):
                self.notes += [
                    f"`{one.id}` alters training. {one.changes_training}" for one in made
                ]
                break
        if not whole.files:
            self.notes.append("There is nothing to write.")
        if altering and not unsafe:
            names = listed([one.id for one in altering])
            self.notes.append(f"`--unsafe-fixes` would add what alters training: {names}.")

    def write(self) -> None:
        if self.patch is None:
            return
        try:
            backups = write(self.patch, git.has_copy)
        except (ByHand, OSError) as why:
            self.notes.append(f"Nothing was written, since {why}. Make the edit yourself.")
            return
        self.written = tuple(map(shown, self.patch.files))
        where = f"kept as {', '.join(map(shown, backups))}" if backups else "in git"
        self.notes.append(f"The version from before is {where}.")

    def _verify(self, command: Command, patch: Patch, may_alter: bool, seconds: float) -> bool:
        tell("keras-gpuwatch: verifying the patch over the whole job")
        after = {path: new for path, (_, new) in patch.files.items()}
        try:
            result = self.verified = verify(command, {}, after, max(seconds, _LEAST_SECONDS))
        except CommandFailed as why:
            error = "".join(why.output.strip().splitlines()[-1:])
            self.notes.append(f"A patch is not offered, since {why} {error}")
            return False
        speedup, low = result.speedup or 0.0, result.low or 0.0
        if not result.is_same and not may_alter:
            why_not = f"it was not shown to train the same. {result.why}"
        elif speedup < WORTHWHILE or (low <= 1 and speedup < _OFFERED_GAIN):
            why_not = f"over the whole job it gave {speedup:.2f}x, which shows no gain."
        else:
            self.patch = patch
            return True
        self.notes.append(f"A patch is not offered, since {why_not}")
        return False
