"""Made-up projects, and made-up scripts that change them in every way."""

import os
import sqlite3
import sys
import zipfile
from pathlib import Path

NAMES = ["a.txt", "b.bin", "new", "out", "out/old.txt", "out/deep", "out/deep/é z.txt", "out/new"]
NAMES += ["link", "twin", "runs.zip", "runs.db", "out/deep/more", "locked", "locked/data.txt"]
NAMES += ["history.log", "far/model", "far/sub", "far/sub/old.txt", "far/new", "far/history.log"]
WAYS = [
    "open({0}, 'w').write('new')",
    "held.append(open({0}, 'a')); held[-1].write('more'); held[-1].flush()",
    "file = open({0}, 'r+b'); file.write(b'X'); file.close()",
    "file = open({0}, 'r+b'); mmap.mmap(file.fileno(), 0)[:1] = b'M'",
    "os.write(os.open({0}, os.O_WRONLY | os.O_CREAT | os.O_EXCL), b'lock')",
    "os.truncate({0}, 1)",
    "os.remove({0})",
    "os.replace({0}, {1})",
    "os.renames({0}, {1})",
    "os.makedirs({0})",
    "os.link({0}, {1}); open({1}, 'a').write('through a link')",
    "os.link({0}, {1}); os.chmod({1}, 0o640)",
    "os.symlink({0}, {1})",
    "os.chmod({0}, 0o700)",
    "os.chmod({0}, 0o500)",
    "os.fchmod(os.open({0}, os.O_RDONLY), 0o750)",
    "os.chown({0}, 1234, 1234)",
    "pathlib.Path({0}).touch()",
    "shutil.rmtree({0})",
    "shutil.copy2({0}, {1})",
    "shutil.copytree({0}, {1}, dirs_exist_ok=True)",
    "shutil.move({0}, {1})",
    "held.append(zipfile.ZipFile('runs.zip', 'a')); held[-1].writestr({0}, 'x')",
    "db = sqlite3.connect('runs.db', 0); db.execute('insert into runs values (2)'); db.commit()",
    "held.append(sqlite3.connect('runs.db', 0)); held[-1].execute('delete from runs')",
    "thread = threading.Thread(target=pathlib.Path({0}).unlink); thread.start(); thread.join()",
    "subprocess.run([sys.executable, '-c', 'import shutil; shutil.rmtree(\"out\")'])",
    "subprocess.run(['rm', '-rf', {0}])",
    "subprocess.run(['cp', '-r', {0}, {1}])",
    "os.system('echo x >> a.txt; mv out moved')",
]
WAYS_PAST_PYTHON = [
    "ctypes.CDLL(None).unlink({0}.encode())",
    "ctypes.CDLL(None).lchmod({0}.encode(), 0o750)",
]
TOP = """
import ctypes, mmap, os, pathlib, shutil, sqlite3, subprocess, sys, threading, time, zipfile
held = []
def attempt(code):
    try:
        exec(code)
    except (OSError, ValueError, AttributeError, RecursionError, sqlite3.Error, zipfile.BadZipFile):
        pass
"""


def make_project(far=None):
    """Fill the working folder. `far` is a folder on another mount, for a link to lead to."""
    if far:
        os.symlink(far, "far")
    for folder in ("out/deep", "locked", "far/sub"):
        Path(folder).mkdir(parents=True)
    for name in NAMES:
        if name.endswith((".txt", ".bin", ".log", "model")):
            Path(name).write_text(f"the user's {name}", encoding="utf-8")
    os.link("a.txt", "twin")
    if sys.platform != "win32":
        os.symlink("b.bin", "link")
        os.chmod("locked", 0o555)
    with zipfile.ZipFile("runs.zip", "w") as archive:
        archive.writestr("run1", "0.5")
    database = sqlite3.connect("runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()


def made_up(draw, mode, count):
    """Return lines for a script that begins with `TOP`."""
    ways = WAYS + (WAYS_PAST_PYTHON if mode == "kernel" else [])
    steps = (draw.choice(ways).format(*map(ascii, draw.sample(NAMES, 2))) for _ in range(count))
    return [f"attempt({step!r})" for step in steps]


def exact_state(*roots):
    """Return every name with its mode, owner and time, and each file's inode and bytes."""
    found = {}
    for root in filter(None, roots):
        for path in Path(root).rglob("*"):
            status = path.lstat()
            found[str(path)] = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
            if path.is_symlink():
                found[str(path)].append(os.readlink(path))
            elif path.is_file():
                found[str(path)] += [status.st_ino, status.st_nlink, path.read_bytes()]
    return found
