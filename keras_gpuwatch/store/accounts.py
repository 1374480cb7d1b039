"""Writes, finds and opens the accounts of whole scripts. Needs no framework."""

import contextlib
import functools
import json
import os
import re
import time

from keras_gpuwatch.record.account import Account
from keras_gpuwatch.record.codec import ReportError, decode, dumps
from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import reading

_FOLDER = "gpuwatch-scripts"
_NAME = re.compile(r"account-[\d-]+\.json")


def write_account(log_dir: str, account: Account) -> None:
    """Save a script's account in the log folder, under a name with the time and the process."""
    folder = files.join(log_dir, _FOLDER)
    files.make_folder(folder)
    name = f"account-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    files.replace(files.join(folder, name), dumps(account).encode())


def find_accounts(log_dir: str) -> list[str]:
    """List the account files under `log_dir`, newest first, without opening any."""
    found = [
        (name, files.join(folder, name))
        for folder, names in files.walk(log_dir)
        for name in filter(_NAME.fullmatch, names)
    ]
    return [path for _, path in sorted(found, reverse=True)]


def read_account(path: str) -> Account:
    """Open one account file, or raise `ReportError`."""
    with reading(path) as data:
        account = decode(Account, json.loads(data))
        if account.format_version > Account.format_version:
            raise ReportError("it needs a newer keras-gpuwatch")
    return account


def accounts_beside(run_dir: str) -> list[str]:
    """List the account files of the log folder that holds this run, newest first."""
    log_dir = files.split(files.split(run_dir)[0])[0]
    with contextlib.suppress(OSError):
        return find_accounts(files.join(log_dir, _FOLDER))
    return []


def account_of(fit_id: str, paths: list[str]) -> Account | None:
    """Return the account, among `paths`, of the script that ran this fit."""
    for path in paths:
        with contextlib.suppress(ReportError):
            if fit_id in (account := _read_once(files.resolve(path))).fit_ids:
                return account
    return None


_read_once = functools.lru_cache(maxsize=2000)(read_account)  # its file never changes
