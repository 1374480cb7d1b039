"""Reads earlier versions of files from git. It writes nothing, not even the index."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from keras_gpuwatch.tune.observe.edit import ChangedFile

LARGEST_BYTES = 2**26  # of a file that is swapped
TOO_LARGE = f"it is over {LARGEST_BYTES // 2**20} MiB, which is too large to swap"

_SUBMODULE, _LINK, _ABSENT = "160000", "120000", "000000"
_CODE_AND_SETTINGS = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".env")
_MOST_UNTRACKED = 200


class NoRevision(Exception):
    """The message says why, and what to do."""


def changed_files(revision: str | None) -> list[ChangedFile]:
    """Return the files that differ from `revision`, or from the index if that is None."""
    root = _root()
    if revision is None:
        index = os.fsdecode(_git("rev-parse", "--git-path", "index") or b"").strip()
        if not os.path.exists(index):
            raise NoRevision("nothing is staged here. Run `git add` before you make the edit.")
        return [*_differing(root, None), *_untracked(root, os.path.getmtime(index))]
    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if found is None:
        raise NoRevision(
            f"git knows no commit {revision!r} here. Give one with --against, or use --before FILE."
        )
    commit = found.decode().strip()
    committed_at = int(_git("log", "-1", "--no-show-signature", "--format=%ct", commit, "--") or 0)
    return [*_differing(root, commit), *_untracked(root, committed_at + 1)]


def is_in(revision: str | None, path: str) -> bool:
    return _blob(revision or "", path) is not None


def has_copy(path: str) -> bool:
    """Whether git could bring the file back as it is now."""
    now = _git("hash-object", "--", os.path.basename(path), folder=os.path.dirname(path))
    return now is not None and now in (_blob("HEAD", path), _blob("", path))


def _root() -> str:
    if (top := _git("rev-parse", "--show-toplevel")) is not None:
        return os.fsdecode(top.rstrip(b"\r\n"))
    done = _run("rev-parse", "--show-toplevel")
    if done is None:
        why = "git is not installed"
    elif b"safe.directory" in done.stderr:
        raise NoRevision(
            "git will not read this repository, because another user owns it. If you trust it, "
            "add it to git's `safe.directory`, as `git status` explains. Or use --before FILE."
        )
    else:
        why = "this folder is in no git repository"
    raise NoRevision(
        f"{why}, so there is no earlier version to compare with. Give one with --before FILE."
    )


def _differing(root: str, commit: str | None) -> Iterator[ChangedFile]:
    """Git lists each file whose time has changed, so the contents are compared here."""
    command = ("diff-files",) if commit is None else ("diff-index", commit)
    fields = (_git(*command, "--raw", "-z", "--", folder=root) or b"").split(b"\0")
    for record, name in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old_id, *_ = record.decode().lstrip(":").split()
        path = Path(root, os.fsdecode(name))
        if old_mode == new_mode == _SUBMODULE and _git("cat-file", "-t", old_id, folder=str(path)):
            yield from _differing(str(path), old_id)
        elif {old_mode, new_mode} & {_SUBMODULE, _LINK}:
            target = os.fsencode(os.readlink(path)) if path.is_symlink() else None
            if target is None or target != _git("cat-file", "blob", old_id, folder=root):
                yield unswappable(path, "it is a link, or a submodule that git has no copy of")
        elif old_mode == _ABSENT:
            yield with_content(path, None)
        elif not (path.is_file() and _has_id(path, old_id)):
            yield from _edited(root, os.fsdecode(name), old_id)


def _edited(root: str, name: str, old_id: str) -> Iterator[ChangedFile]:
    path = Path(root, name)
    if int(_git("cat-file", "-s", old_id, folder=root) or 0) > LARGEST_BYTES:
        yield unswappable(path, TOO_LARGE)
        return
    driver = (_git("check-attr", "-z", "filter", "--", name, folder=root) or b"").split(b"\0")[2:3]
    if driver == [b"lfs"]:  # its filter could download, so only its pointer is read
        pointer = _git("cat-file", "blob", old_id, folder=root) or b""
        if not (path.is_file() and _digest(path, "sha256").encode() in pointer):
            yield unswappable(path, "its earlier version is in Git LFS")
        return
    before = _git("cat-file", "--filters", f"--path={name}", old_id, folder=root)
    if (file := with_content(path, before)).after != before or file.obstacle:
        yield file


def _untracked(root: str, since: float) -> list[ChangedFile]:
    """Return the code and settings that git does not know, and that may be part of the edit."""
    names = (_git("ls-files", "--others", "--exclude-standard", "-z", folder=root) or b"").split(
        b"\0"
    )
    paths = [Path(root, os.fsdecode(name)) for name in names]
    recent = [
        path
        for path in paths
        if path.name.endswith(_CODE_AND_SETTINGS)
        and "site-packages" not in path.parts
        and path.is_file()
        and path.stat().st_mtime > since
    ]
    recent.sort(key=lambda path: (path.suffix != ".py", -path.stat().st_mtime))
    return [
        ChangedFile(
            os.path.realpath(path),
            None,
            path.read_bytes() if path.suffix == ".py" else None,
            is_tracked=False,
        )
        for path in recent[:_MOST_UNTRACKED]
    ]


def with_content(path: Path, before: bytes | None) -> ChangedFile:
    if not path.is_file():
        return ChangedFile(os.path.realpath(path), before, None)
    if path.stat().st_size > LARGEST_BYTES:
        return unswappable(path, TOO_LARGE)
    return ChangedFile(os.path.realpath(path), before, path.read_bytes())


def unswappable(path: Path, why: str) -> ChangedFile:
    return ChangedFile(
        os.path.join(os.path.realpath(path.parent), path.name), None, None, True, why
    )


def _has_id(path: Path, blob_id: str) -> bool:
    algorithm = "sha1" if len(blob_id) == 40 else "sha256"
    return _digest(path, algorithm, b"blob %d\0" % path.stat().st_size) == blob_id


def _digest(path: Path, algorithm: str, header: bytes = b"") -> str:
    digest = hashlib.new(algorithm, header, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _blob(revision: str, path: str) -> bytes | None:
    folder, name = os.path.split(os.path.realpath(path))
    return _git("rev-parse", "--verify", "--quiet", f"{revision}:./{name}", folder=folder)


def _git(*words: str, folder: str = ".") -> bytes | None:
    done = _run(*words, folder=folder)
    if done is None or done.returncode != 0:
        return None
    return done.stdout


def _run(*words: str, folder: str = ".") -> subprocess.CompletedProcess[bytes] | None:
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0"}
    try:
        return subprocess.run(
            ["git", *words], cwd=folder, env=environment, capture_output=True, check=False
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
