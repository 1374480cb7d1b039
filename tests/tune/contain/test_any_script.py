"""Whatever a script does to files, and however `try` ends, all is as it was."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from keras_gpuwatch.store import set_aside
from keras_gpuwatch.tune.contain import vault
from keras_gpuwatch.tune.contain.journal import Journal
from keras_gpuwatch.tune.contain.restore import restore
from tests.support.commands import MODES
from tests.support.waiting import within
from tests.tune.contain.made_up import TOP, exact_state, made_up, make_project
from tests.tune.contain.running import (
    AS_ORDINARY_USER,
    IS_ROOT,
    WAIT,
    keeper_of,
    on_posix,
    recover,
    trying,
    wait_for,
)

pytestmark = on_posix

LAST_LINES = {"returns": "pass", "crashes": "os.abort()"}
ENDINGS = [*LAST_LINES, "Ctrl-C", "command killed", "keeper killed", "all killed"]
STEPS = 60
SEEDS = int(os.environ.get("CONTAIN_SEEDS", 2 * len(ENDINGS)))


def end(ending, command, draw):
    """End it at a moment that is drawn: as the script works, or as the files go back."""
    keeper = keeper_of(command)
    if draw.random() < 0.6:
        wait_for(command, f"step {draw.randrange(STEPS)}")
    else:
        wait_for(command)
        command.stdin.write("\n")
        command.stdin.flush()
        time.sleep(draw.random() * 0.08)
    if ending == "Ctrl-C":
        command.send_signal(signal.SIGINT)
    if ending in ("command killed", "all killed"):
        command.kill()
    if ending in ("keeper killed", "all killed"):
        with contextlib.suppress(psutil.NoSuchProcess):
            keeper.kill()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_made_up_script_leaves_all_as_it_was(seed, mode, far):
    """On two mounts, as root and as a user, while a second process adds to a log on each."""
    draw, ending = random.Random(f"{seed} {mode}"), ENDINGS[seed % len(ENDINGS)]
    user = AS_ORDINARY_USER if seed // len(ENDINGS) % 2 else []
    make_project(far)
    steps = [f"{step}; print('step {n}')" for n, step in enumerate(made_up(draw, mode, STEPS))]
    first = "pathlib.Path('it ran').touch(); print('it ran')"
    Path("train.py").write_text("\n".join([TOP, first, *steps, LAST_LINES.get(ending, WAIT)]))
    if IS_ROOT and not user:
        subprocess.run(["chown", "-hR", "1000:1000", ".", "far/"], check=True)
    before = exact_state(".", far)
    with open("history.log", "a") as near_log, open("far/history.log", "a") as far_log:
        command = trying(None, mode=mode, user=user)
        wait_for(command, "it ran")
        if ending not in LAST_LINES:
            end(ending, command, draw)
        for log in (near_log, far_log):
            log.write(" and more")
            log.flush()
        told = command.communicate(timeout=60)[1]  # the keeper and the script hold that pipe too
    if ending in LAST_LINES:
        assert f"step {STEPS - 1}" in told
    if ending == "all killed":
        is_unfinished = os.path.exists("it ran")
        assert set_aside.warning() or not is_unfinished
        told += recover(mode=mode, user=user)
    after = exact_state(".", far)
    for name in [name for name in before if name.endswith("history.log")]:
        (*was, _, inode, links, text), (*now, _) = before.pop(name), after[name][:4]
        assert [*now, *after.pop(name)[4:]] == [*was, inode, links, text + b" and more"], told
    assert after == before, told
    assert set_aside.warning() is None


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_links", [True, False])
def test_putting_back_can_be_cut_off_at_every_step(has_links, far, monkeypatch, tmp_path):
    """Some disks, such as a cloud drive's, have no hard links."""
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    make_project(far)
    os.mkdir(hidden := str(tmp_path / "hidden"))
    if not has_links:
        monkeypatch.setattr(vault, "_link", lambda *_: False)
    before = exact_state(".", far)

    def change_much(journal):
        real = os.path.realpath
        for name in ("a.txt", "far/model"):
            journal.before_writing(real(name), truncates=True)
            Path(name).write_text("a trial's")
        journal.before_renaming(real("out"), real("moved"))
        os.rename("out", "moved")
        link = str(project / "link")
        journal.before_replacing(link)  # a link becomes a folder, with a file of its own
        os.remove(link)
        os.mkdir(link)
        journal.before_replacing(f"{link}/new")
        Path(link, "new").touch()
        journal.before_replacing(str(project / "out"))  # and a folder becomes a link
        os.symlink("far/sub", "out")

    def dying(call, steps_left):
        def step(*arguments, **options):
            if not next(steps_left):
                raise Killed
            return call(*arguments, **options)

        return step

    for steps in itertools.count():
        with contextlib.closing(Journal(hidden, lambda path: None)) as journal:
            change_much(journal)
            with monkeypatch.context() as patch, contextlib.suppress(Killed):
                steps_left = itertools.count(steps, -1)
                for name in ("replace", "unlink", "rmdir", "mkdir", "utime", "chmod"):
                    patch.setattr(os, name, dying(getattr(os, name), steps_left))
                restore(journal, "kept")
                break
        with contextlib.closing(Journal(hidden, lambda path: None)) as next_journal:
            assert restore(next_journal, "kept").failed == []
        assert exact_state(".", far) == before, steps
    assert steps > 15
    assert exact_state(".", far) == before


@pytest.mark.parametrize("mode", MODES)
def test_the_script_and_its_programs_end_with_a_command_that_is_killed(mode):
    script = """
import subprocess, sys
open("model", "w").write("a trial's")
worker = subprocess.Popen([sys.executable, "-c", "input()"], start_new_session=True)
print("worker", worker.pid)
"""
    Path("model").write_text("the user's")
    command = trying(script + WAIT, mode=mode)
    pids = [int(wait_for(command, words).split()[1]) for words in ("worker", "waiting")]
    command.kill()
    assert within(10, lambda: sorted(os.listdir()) == ["model", "train.py"])
    assert not any(map(psutil.pid_exists, pids[1:]))
    assert within(10, lambda: not os.path.exists(f"/proc/{pids[0]}/cwd"))
    assert Path("model").read_text() == "the user's"
    command.communicate()
