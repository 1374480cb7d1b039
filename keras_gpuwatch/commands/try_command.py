"""`keras-gpuwatch try`."""

import json
import sys
import time
from argparse import Namespace

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.measuring import INTERRUPTED, users_command, words_of
from keras_gpuwatch.console import show, tell
from keras_gpuwatch.tune.offer import Offer
from keras_gpuwatch.tune.orders import Order
from keras_gpuwatch.tune.patch.patch import reader
from keras_gpuwatch.tune.progress import SECONDS, parse_only
from keras_gpuwatch.tune.results import results_of
from keras_gpuwatch.tune.trying import Trying
from keras_gpuwatch.tune.verify import not_reached_note


def run(arguments: Namespace) -> int:
    words, read = words_of(arguments, "try"), reader(time.time_ns())
    seconds, wants_patch = arguments.seconds or SECONDS, arguments.diff or arguments.fix
    try:
        only = parse_only(arguments.only)
    except ValueError as error:
        raise Refusal(str(error)) from None
    if arguments.unsafe_fixes and not wants_patch:
        raise Refusal("--unsafe-fixes goes with --diff or --fix.")
    tell("keras-gpuwatch: your script's fits are cut short, and what it does to files is undone.")
    offer, status = Offer(), 0
    with users_command(words, arguments) as command:
        trying = Trying(command, Order("search", seconds, only, wants_patch=wants_patch))
        try:
            trying.run()
            if wants_patch:
                calls = [call.sites for call in trying.survey.calls]
                offer.make(command, trying.searched, calls, read, arguments.unsafe_fixes, seconds)
        except KeyboardInterrupt:
            status = INTERRUPTED
    if not trying.searched:
        raise Refusal("interrupted before the fit was measured. Your files are as they were.")
    if arguments.fix:
        offer.write()
    results = results_of(trying.searched, only, why_not_run="Interrupted.")
    notes = [*offer.notes, *results.trials.notes, *command.guard.notes()]
    if note := not_reached_note(trying.survey):
        notes.append(note)
    results = results.with_trials(
        notes=tuple(dict.fromkeys(notes)),
        patch=offer.patch and offer.patch.text,
        verified=offer.verified,
        by_hand=offer.by_hand,
        written=offer.written,
    )
    results = results.saved(trying.searched[0].log_dir)
    if arguments.json:
        show(json.dumps(results.to_dict(), indent=2))
    elif arguments.diff:  # standard output is the patch alone, byte for byte
        tell(repr(results.with_trials(patch=offer.patch and "")))
        sys.stdout.buffer.write(offer.patch.diff if offer.patch else b"")
        sys.stdout.flush()
    else:
        show(repr(results))
    return status
