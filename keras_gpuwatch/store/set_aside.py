"""Tells whether `try` or `verify` has the user's files set aside, with the standard library."""

import os

FOLDER = ".keras-gpuwatch"  # in the folder in which the command runs
JOURNAL = "journal"  # in that. It is empty whenever all files are the user's own


def warning() -> str | None:
    """Return what a real run in this folder must hear before it trains, if anything."""
    try:
        is_empty = os.path.getsize(os.path.join(FOLDER, JOURNAL)) == 0
    except OSError:
        return None
    if is_empty or os.environ.get("KERAS_GPUWATCH_TRY"):
        return None
    return (
        "Some files here may be a trial's and not yours: `keras-gpuwatch try` or `verify` is "
        f"running in this folder, or was cut off. Yours are safe in {FOLDER}. Stop this run. If "
        "that command is no longer running, `keras-gpuwatch try` puts them back."
    )
