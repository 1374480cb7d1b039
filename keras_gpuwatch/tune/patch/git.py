"""Reads earlier versions of files from git. It writes nothing, not even the index."""

import os
import subprocess
from pathlib import Path


class NoRevision(Exception):
    """The message says why, and what to do."""


def changed_python_files(revision: str) -> tuple[dict[str, bytes], list[str]]:
    """Return those that differ from `revision` as they were there, and the other changed files."""
    top = _git("rev-parse", "--show-toplevel")
    if top is None:
        raise NoRevision(
            "this folder is in no git repository, so there is no earlier version to compare with. "
            "Give one with --before FILE."
        )
    commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if commit is None:
        raise NoRevision(
            f"git knows no commit {revision!r} here. Give one with --against, or use --before FILE."
        )
    root, name = os.fsdecode(top.strip()), commit.decode().strip()
    listed = (
        _git("diff-index", "--name-only", "--diff-filter=a", "-z", name, "--", folder=root) or b""
    )
    earlier, others = {}, []
    for relative in map(os.fsdecode, filter(None, listed.split(b"\0"))):
        path = Path(root, relative)
        if path.suffix != ".py":
            is_edited = _git("rev-parse", f"{name}:{relative}", folder=root) != _git(
                "hash-object", "--", relative, folder=root
            )
            others += [relative] if is_edited else []
        elif not path.is_symlink():
            data = _git("cat-file", "--filters", f"{name}:{relative}", folder=root)
            if data is not None and not (path.exists() and path.read_bytes() == data):
                earlier[os.path.realpath(path)] = data
    return earlier, others


def is_in(revision: str, path: str) -> bool:
    return _blob(revision, path) is not None


def has_copy(path: str) -> bool:
    """Whether git could bring the file back as it is now."""
    now = _git("hash-object", "--", os.path.basename(path), folder=os.path.dirname(path))
    return now is not None and now in (_blob("HEAD", path), _blob("", path))


def _blob(revision: str, path: str) -> bytes | None:
    folder, name = os.path.split(os.path.realpath(path))
    return _git("rev-parse", "--verify", "--quiet", f"{revision}:./{name}", folder=folder)


def _git(*words: str, folder: str = ".") -> bytes | None:
    try:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None
