"""Turns the plan into a patch, and offers that only once it is verified over the whole script."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from keras_gpuwatch.console import tell
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record.source import Sites
from keras_gpuwatch.record.trials import Verification
from keras_gpuwatch.tune.command import Command, CommandFailed
from keras_gpuwatch.tune.notebook.file import is_notebook
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.patch import git
from keras_gpuwatch.tune.patch.patch import FitEdits, Patch, Read, make_patch, shown, write
from keras_gpuwatch.tune.patch.source_file import ByHand
from keras_gpuwatch.tune.progress import Kept, SearchProgress
from keras_gpuwatch.tune.verify import Verifier

_LEAST_SECONDS = 40.0  # for verifying


@dataclass
class Offer:
    """A patch, once there is one. Where there is none, the notes say why."""

    patch: Patch | None = None
    verified: Verification | None = None
    by_hand: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    def make(
        self,
        command: Command,
        searched: Sequence[SearchProgress],
        calls: Sequence[Sites],
        read: Read,
        unsafe: bool,
        seconds: float,
    ) -> None:
        """Make one patch for the plans of all fits, and verify it.

        Args:
            searched: The fits that got trials, costliest first.
            calls: All that the script was seen to make.
            unsafe: Whether to add the fixes that are known to alter training.
        """
        altering = [kept for progress in searched for kept in progress.unsafe]
        fixes = [kept for progress in searched for kept in progress.plan]
        if unsafe:
            fixes += altering
        elif altering:
            names = listed(list(dict.fromkeys(kept.trial.id for kept in altering)))
            self.notes.append(f"`--unsafe-fixes` would add what alters training: {names}.")
        whole = patch_of(searched, fixes, calls, read)
        self.by_hand = whole.by_hand
        if not whole.files:
            self.notes.append("There is nothing to write.")
            return
        self._verify(command, whole, altering, seconds)
        if self.patch or (self.verified and self.verified.is_hidden_by_noise):
            return
        # One edit may spoil the patch for all, so the fix that gained most is tried alone too.
        made = [kept for kept in fixes if kept.advice.text in whole.made]
        best = max(made, key=lambda kept: kept.gain.value, default=None)
        its_edits = [kept for kept in made if best and kept.trial.id == best.trial.id]
        alone = patch_of(searched, its_edits, calls, read)
        if alone.files and alone.files != whole.files:
            self._verify(command, alone, altering, seconds)

    def write(self) -> None:
        """Write the patch, if there is one, into the user's files."""
        if self.patch is None:
            return
        try:
            backups = write(self.patch.as_saved_now(), git.has_copy)
        except (ByHand, OSError) as why:
            self.notes.append(f"Nothing was written, since {why}. Make the edit yourself.")
            return
        self.written = tuple(map(shown, self.patch.files))
        where = f"kept as {', '.join(map(shown, backups))}" if backups else "in git"
        self.notes.append(f"The version from before is {where}.")
        if any(map(is_notebook, self.written)):
            self.notes.append(
                "If the notebook is open, reload it from disk, or its next save undoes the edit."
            )

    def _verify(
        self, command: Command, patch: Patch, altering: Sequence[Kept], seconds: float
    ) -> None:
        """Take the patch as the offer if it trains the same and surely ends the job sooner."""
        tell("keras-gpuwatch: verifying the patch over the whole job")
        made = {kept.trial.id: kept.trial for kept in altering if kept.advice.text in patch.made}
        edit = [ChangedFile(path, old, new) for path, (old, new) in patch.files.items()]
        verifier = Verifier(
            command, edit, max(seconds, _LEAST_SECONDS), announced=made, is_warm=True
        )
        which = "A patch" if self.verified is None else "A smaller patch"
        try:
            is_admitted = verifier.judge().is_admitted
            if is_admitted:
                verifier.time(least_pairs=2)
        except CommandFailed as why:
            self._note_failure(which, patch, why)
            return
        result = self.verified = verifier.verification()
        if why_not := _why_not_offered(result, is_admitted):
            self.notes.append(f"{which} is not offered, since {why_not}")
            return
        self.patch = patch
        self.notes += [f"`{name}` alters training. {trial.why}" for name, trial in made.items()]

    def _note_failure(self, which: str, patch: Patch, failure: CommandFailed) -> None:
        """Leave the edits to the user, since the script failed with them."""
        error = "".join(failure.output.strip().splitlines()[-1:])
        if error in str(failure):
            error = ""
        self.notes.append(f"{which} is not offered, since {failure} {error}".rstrip())
        reason = "As a patch it made the script fail, so check all that uses this code."
        left = (f"{text} {reason}" for text in patch.made)
        self.by_hand = tuple(dict.fromkeys((*self.by_hand, *left)))


def _why_not_offered(result: Verification, is_admitted: bool) -> str | None:
    if not is_admitted:
        return f"it was not shown to train the same. {result.why}"
    if (result.low or 0.0) > 1:
        return None
    interval = f"{result.low:.2f} to {result.high:.2f}"
    figure = f"over the whole job it gave {result.speedup:.2f}x ({interval})"
    if result.is_hidden_by_noise:
        return f"{figure}. Its timings varied too much to be sure of a gain, so allow more seconds."
    return f"{figure}, which shows no gain."


def patch_of(
    searched: Sequence[SearchProgress], fixes: Sequence[Kept], calls: Sequence[Sites], read: Read
) -> Patch:
    """Write each of these fixes for the fit on which it was found."""
    fits = []
    for progress in searched:
        assert progress.report is not None
        own = [kept for kept in fixes if kept in (*progress.plan, *progress.unsafe)]
        edits = [(kept.advice.text, kept.advice.changes) for kept in own]
        fits.append(FitEdits(progress.sites, progress.report, edits))
    others = [sites for sites in calls if all(sites != fit.sites for fit in fits)]
    return make_patch(fits, others, read)
