"""Small questions about paths."""

import os
from collections.abc import Iterator, Sequence

_MOST_LISTED = 5


def is_in(path: str, folder: str) -> bool:
    """Return whether `path` is that folder or lies below it."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def resolved(path: str, follows_link: bool = False) -> str:
    """Return the path with no link among its folders, and if asked with none at its end."""
    folder, name = os.path.split(path.rstrip(os.sep))
    needs_true_case = os.name == "nt" and not os.path.islink(path)
    if follows_link or name in ("", ".", "..") or needs_true_case:
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def tree(path: str) -> Iterator[str]:
    """Yield the path and all below it, and follow no link."""
    yield path
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def shown(path: str) -> str:
    """Return the path as the user would type it."""
    return path.removeprefix(os.getcwd() + os.sep)


def listed(paths: Sequence[str]) -> str:
    """Return the first few paths for a sentence, and how many more there are."""
    first = ", ".join(map(shown, paths[:_MOST_LISTED]))
    if len(paths) > _MOST_LISTED:
        return f"{first} and {len(paths) - _MOST_LISTED:,} more"
    return first


def topmost(paths: Sequence[str]) -> list[str]:
    """Return those whose folder is not among them."""
    every = set(paths)
    return sorted(path for path in every if os.path.dirname(path) not in every)
