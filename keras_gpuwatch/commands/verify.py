"""`keras-gpuwatch verify`."""

import json
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.measuring import INTERRUPTED, users_command, words_of
from keras_gpuwatch.console import show, tell
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.patch import git
from keras_gpuwatch.tune.progress import SECONDS
from keras_gpuwatch.tune.verify import verify
from keras_gpuwatch.views.trials import verification_summary


def run(arguments: Namespace) -> int:
    words = words_of(arguments, "verify")
    earlier, others = (
        _from_file(arguments.before, words)
        if arguments.before
        else _from_git(arguments.against, words)
    )
    try:
        with users_command(words, arguments) as command:
            edit = [
                ChangedFile(path, old, Path(path).read_bytes() if os.path.exists(path) else None)
                for path, old in earlier.items()
            ]
            result = verify(command, edit, arguments.seconds or SECONDS)
    except KeyboardInterrupt:
        tell("keras-gpuwatch: interrupted. Your files are as they were.")
        return INTERRUPTED
    if others:
        note = f"Only Python files were swapped. Both sides read {listed(others)} as they are now."
        result = replace(result, notes=(*result.notes, note))
    show(json.dumps(encode(result), indent=2) if arguments.json else verification_summary(result))
    return 0 if result.is_same else 1


def _from_file(before: str, words: list[str]) -> tuple[dict[str, bytes], list[str]]:
    if (script := _script(words)) is None:
        raise Refusal("--before needs the script named in the command, as in: -- python train.py")
    data = Path(before).expanduser().read_bytes()
    if data == Path(script).read_bytes():
        raise Refusal(
            f"there is no difference between {before} and {script}, so nothing to verify."
        )
    return {os.path.realpath(script): data}, []


def _from_git(revision: str, words: list[str]) -> tuple[dict[str, bytes], list[str]]:
    try:
        earlier, others = git.changed_python_files(revision)
    except git.NoRevision as error:
        raise Refusal(str(error)) from None
    if (script := _script(words)) and not git.is_in(revision, script) and not earlier:
        raise Refusal(
            f"{script} is not in git's {revision}. Give its earlier version with --before FILE."
        )
    if not earlier:
        raise Refusal(
            f"there is no difference between your Python files and git's {revision}, so nothing to "
            "verify. If the edit is committed, add --against HEAD~1."
        )
    return earlier, others


def _script(words: list[str]) -> str | None:
    module = words[words.index("-m") + 1].replace(".", os.sep) if "-m" in words[:-1] else ""
    names = (
        *(one for one in words if one.endswith(".py")),
        f"{module}.py",
        os.path.join(module, "__main__.py"),
    )
    return next(filter(os.path.isfile, names), None)
