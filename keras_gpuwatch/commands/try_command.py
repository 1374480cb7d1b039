"""`keras-gpuwatch try`."""

import json
import sys
import time
from argparse import Namespace

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.measuring import INTERRUPTED, users_command, words_of
from keras_gpuwatch.console import show, tell
from keras_gpuwatch.tune.offer import Offer
from keras_gpuwatch.tune.parent import Parent
from keras_gpuwatch.tune.patch.patch import has_more_fits, reader
from keras_gpuwatch.tune.progress import SECONDS, parse_only
from keras_gpuwatch.tune.results import results_of


def run(arguments: Namespace) -> int:
    words, read = words_of(arguments, "try"), reader(time.time_ns())
    seconds, wants_patch = arguments.seconds or SECONDS, arguments.diff or arguments.fix
    try:
        only = parse_only(arguments.only)
    except ValueError as error:
        raise Refusal(str(error)) from None
    if arguments.unsafe_fixes and not wants_patch:
        raise Refusal("--unsafe-fixes goes with --diff or --fix.")
    tell(
        "keras-gpuwatch: your script runs only up to its fit, and what it does to files is undone."
    )
    offer, status = Offer(), 0
    with users_command(words, arguments) as command:
        parent = Parent(command, only, seconds)
        try:
            parent.run()
            if wants_patch:
                offer.make(command, parent.progress, read, arguments.unsafe_fixes, seconds)
        except KeyboardInterrupt:
            parent.why_not_run, status = "Interrupted.", INTERRUPTED
    progress = parent.progress
    if progress.report is None:
        raise Refusal("interrupted before the fit was measured. Your files are as they were.")
    if arguments.fix:
        offer.write()
    notes = [*offer.notes, *progress.notes, *command.guard.notes()]
    if has_more_fits(progress.sites, reader(0)):
        this, following = arguments.fit, f"`--fit {arguments.fit + 1}`"
        notes.append(
            f"This was fit {this} of a script that has more. For the next, add {following}."
        )
    results = results_of(progress, only, parent.why_not_run).with_trials(
        notes=tuple(dict.fromkeys(notes)),
        patch=offer.patch and offer.patch.text,
        verified=offer.verified,
        by_hand=offer.by_hand,
        written=offer.written,
    )
    results = results.saved(progress.log_dir)
    if arguments.json:
        show(json.dumps(results.to_dict(), indent=2))
    elif arguments.diff:  # standard output is the patch alone, byte for byte
        tell(repr(results.with_trials(patch=None)))
        sys.stdout.buffer.write(offer.patch.diff if offer.patch else b"")
        sys.stdout.flush()
    else:
        show(repr(results))
    return status
