"""`keras-gpuwatch verify`."""

import filecmp
import json
import os
from argparse import Namespace
from pathlib import Path

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.measuring import INTERRUPTED, users_command, words_of
from keras_gpuwatch.console import show, tell
from keras_gpuwatch.record.codec import encode
from keras_gpuwatch.tune.notebook.file import NotANotebook, cells_of
from keras_gpuwatch.tune.notebook.launch import notebook_in
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.observe.statements import changed_statements
from keras_gpuwatch.tune.patch import git
from keras_gpuwatch.tune.progress import SECONDS
from keras_gpuwatch.tune.verify import verify
from keras_gpuwatch.views.trials import verification_summary


def run(arguments: Namespace) -> int:
    words = words_of(arguments, "verify")
    edit = edit_of(arguments, _script(words))
    if notebook := notebook_in(words):
        _check_notebook(notebook, edit)
    try:
        with users_command(words, arguments) as command:
            result = verify(command, edit, arguments.seconds or SECONDS)
    except KeyboardInterrupt:
        tell("keras-gpuwatch: interrupted. Your files are as they were.")
        return INTERRUPTED
    show(json.dumps(encode(result), indent=2) if arguments.json else verification_summary(result))
    return 0 if result.is_same else 1


def edit_of(arguments: Namespace, script: str | None) -> list[ChangedFile]:
    """Return the files that differ from the earlier version that the options name."""
    if arguments.before is None:
        return _from_git(None if arguments.staged else arguments.against, script)
    before = Path(arguments.before).expanduser()
    if before.is_dir():
        return _from_folder(before, script)
    return _from_file(before, script)


def _check_notebook(notebook: str, edit: list[ChangedFile]) -> None:
    """Refuse an earlier version that cannot be run, and an edit of nothing but outputs and text."""
    for file in edit:
        if file.path == os.path.realpath(notebook) and file.before is not None:
            try:
                cells_of(file.before)
            except NotANotebook as why:
                raise Refusal(f"the earlier version of {file.name} {why}.") from None
            if len(edit) == 1 and not any(changed_statements(file).values()):
                raise Refusal(
                    f"the code in {file.name} is the same in both versions, so there is nothing "
                    "to verify. If you have edited it, save it first."
                )


def _from_file(before: Path, script: str | None) -> list[ChangedFile]:
    if script is None:
        raise Refusal("--before FILE needs the script named in the command, as in: train.py")
    file = git.with_content(Path(script), before.read_bytes())
    if file.before == file.after:
        raise Refusal(
            f"there is no difference between {before} and {script}, so nothing to verify."
        )
    return [file]


def _from_folder(before: Path, script: str | None) -> list[ChangedFile]:
    """Compare each file of an earlier copy of the working folder. It need not have them all."""
    if script and not (before / os.path.relpath(script)).is_file():
        raise Refusal(f"{before} is no copy of this folder: it has no {os.path.relpath(script)}.")
    edit = []
    for folder, inner_folders, names in os.walk(before):
        inner_folders[:] = [name for name in inner_folders if not name.startswith((".", "__pyc"))]
        for old in (Path(folder, name) for name in names):
            new = old.relative_to(before)
            if not old.is_file() or (new.is_file() and filecmp.cmp(old, new, shallow=False)):
                continue
            if old.stat().st_size > git.LARGEST_BYTES:
                edit.append(git.unswappable(new, git.TOO_LARGE))
            else:
                edit.append(git.with_content(new, old.read_bytes()))
    if not edit:
        raise Refusal(
            f"there is no difference between {before} and this folder, so nothing to verify."
        )
    return edit


def _from_git(revision: str | None, script: str | None) -> list[ChangedFile]:
    try:
        edit = git.changed_files(revision)
    except git.NoRevision as error:
        raise Refusal(str(error)) from None
    name = f"git's {revision or 'index'}"
    if script and not git.is_in(revision, script):
        is_edit_elsewhere = any(file.before is not None for file in edit)
        if not is_edit_elsewhere:
            raise Refusal(
                f"{script} is not in {name}. Give its earlier version with --before FILE."
            )
    if not any(file.is_tracked for file in edit):
        raise Refusal(
            f"there is no difference between your files and {name}, so nothing to verify. "
            "If the edit is committed, add --against HEAD~1."
        )
    return edit


def _script(words: list[str]) -> str | None:
    if notebook := notebook_in(words):
        return os.path.relpath(notebook)
    names = [word for word in words if word.endswith(".py")]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1].replace(".", os.sep)
        names += [f"{module}.py", os.path.join(module, "__main__.py")]
    return next(filter(os.path.isfile, names), None)
