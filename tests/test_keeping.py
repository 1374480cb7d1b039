"""`keep_decoded` on a function, as a patched script calls it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_gpuwatch import keep_decoded
from keras_gpuwatch.keeping import store
from tests.support.commands import script_env

SCALE = 1
OBJECT = object()


class Settings:
    offset = 0


def number_in(path):
    print("read")
    return int(Path(path).read_text()) * SCALE + Settings.offset


def read(path, times=1):
    return np.array([number_in(path) * times])


@pytest.mark.parametrize("folder", [None, "kept"])
def test_it_reads_once_and_notices_each_kind_of_change(folder, capsys, monkeypatch):
    kept, path = keep_decoded(folder=folder)(read), Path("a")
    path.write_text("1")
    kept(path)[0] = 99  # only a copy
    assert (kept(path), capsys.readouterr().out) == (1, "read\n")
    path.write_text("20")
    assert (kept(path), kept(path, times=2)) == (20, 40)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert kept(path) == 60
    monkeypatch.setattr(Settings, "offset", 1)
    assert kept(path) == 61
    monkeypatch.setitem(globals(), "number_in", lambda path: -1)
    assert kept(path) == -1


def test_what_it_could_not_notice_is_not_kept_and_is_named():
    Path("a").write_text("1")
    with pytest.warns(UserWarning, match="`OBJECT` is a `object`"):
        assert keep_decoded(lambda path: OBJECT)("a") is OBJECT
    with pytest.warns(UserWarning, match="none of its arguments is the path"):
        assert keep_decoded(lambda name: name)("no such file") == "no such file"
    with pytest.raises(TypeError, match="not a `list`"):
        keep_decoded([])


def test_a_half_written_file_is_made_again():
    Path("a").write_text("7")
    kept = keep_decoded(read, folder="kept")
    kept("a")
    (file,) = Path("kept").glob("*/*")
    file.write_bytes(file.read_bytes()[:20])
    assert kept("a") == 7


def test_it_stops_growing_before_the_memory_is_full(monkeypatch):
    kept, names = store.Store(None), list(map(str, range(10)))

    def held():
        return sum(kept.get(name, "") is not None for name in names)

    monkeypatch.setattr(store, "free_memory_mib", lambda: 8.0 - held())
    for name in names:
        kept.put(name, "", bytes(2**20))
    assert held() == 6


WORKERS = """
import multiprocessing, os, sys
from keras_gpuwatch import keep_decoded

@keep_decoded(folder=sys.argv[1] or None)
def read(path):
    return os.getpid()

if __name__ == "__main__":
    seen = set()
    for method in multiprocessing.get_all_start_methods()[:2]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            seen.add(pool.apply(read, [__file__]))
    print(len(seen))
"""


@pytest.mark.parametrize("folder", ["", "room"])
def test_worker_processes_share_it_and_nothing_is_left(folder):
    left_by_killed_run = Path(store.run_folder("room").replace(f"-{os.getpid()}-", "-99999999-"))
    left_by_killed_run.mkdir(parents=True)
    Path("train.py").write_text(WORKERS)
    command, env = [sys.executable, "train.py", folder], script_env(TMPDIR=os.path.abspath("room"))
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr, os.listdir("room")) == ("1\n", "", [])
