"""`keras-gpuwatch try`."""

import json
import signal
from argparse import Namespace

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.console import show, tell
from keras_gpuwatch.trials.parent import CommandFailed, Parent
from keras_gpuwatch.trials.progress import SECONDS, parse_only

_INTERRUPTED = 130


def run(arguments: Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise Refusal("give the command that trains, as in: keras-gpuwatch try -- python train.py")
    try:
        only = parse_only(arguments.only)
    except ValueError as error:
        raise Refusal(str(error)) from None
    tell("keras-gpuwatch: your script runs as usual up to its fit. Nothing after that runs.")
    parent = Parent(command, arguments.fit, only, arguments.seconds or SECONDS)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = parent.run()
    except CommandFailed as error:
        raise Refusal(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    results.save()
    show(json.dumps(results.to_dict(), indent=2) if arguments.json else repr(results))
    return _INTERRUPTED if parent.interrupted else 0
