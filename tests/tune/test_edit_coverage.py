"""Which files and lines an edit changes, and which of them a run covers. No framework is needed."""

import os
import pickle
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.commands.verify import edit_of
from keras_gpuwatch.tune.judge.coverage import not_covered
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.observe.marks import Mark, Marks
from keras_gpuwatch.tune.observe.statements import changed_statements
from keras_gpuwatch.tune.observe.trace import Trace
from tests.support.commands import git

SCRIPT = """\
def scale(values, factor):
    return [value * factor for value in values]
def unused():
    return 1
total = 0
for epoch in range(3):
    if epoch < 10:
        total += sum(scale([1, 2], 2))
history = model.fit()
best = max(history)
model.fit()
stop()
save(total)
"""


def changed(*pairs):
    text = SCRIPT
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return ChangedFile(os.path.realpath("train.py"), SCRIPT.encode(), text.encode())


def gaps_of(file):
    def trace(side):
        marks, at_fits = Marks((file,), side, f"{side}.marks"), []
        model = Namespace(fit=lambda: at_fits.append(marks.noted()) or [1])
        with pytest.raises(SystemExit):
            exec(marks.compiled(file), {"model": model, "stop": sys.exit})
        read = {Mark(file.path, "read")}
        return Trace((), marks.noted() | read, at_fits[-1] - at_fits[0])

    return not_covered((file,), trace("before"), trace("after"))


@pytest.mark.parametrize(
    "pairs",
    [
        ("total = 0", '# A note.\ntotal = (\n    0\n)\n"""Text."""'),
        ("total", "running_sum", "scale", "times", "factor", "by"),
    ],
    ids=["layout", "renaming"],
)
def test_what_changes_no_statement(pairs):
    assert changed_statements(changed(*pairs)) == {"before": [], "after": []}


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (("value * factor", "factor * value"), None),
        (("save(total)", "print(f'{total:.2f}', len(history))\nsave(total)"), None),
        (("epoch < 10", "epoch < 2"), "train.py:7 as it was (`if epoch < 10:`) went only one way"),
        (("return 1", "return 2"), "train.py:4 (`return 2`) did not run"),
        (("save(total)\n", ""), "train.py:13 as it was (`save(total)`) did not run"),
        (("save(total)", "print(save(total))"), "train.py:13 (`print(save(total))`) did not run"),
        (("max(history)", "min(history)"), "uses what a fit has learnt"),
        (("total", "amount", "save(amount)", "save(best)"), "(`save(best)`) did not run"),
    ],
)
def test_each_changed_line_is_accounted_for(pairs, words):
    gaps = gaps_of(changed(*pairs))
    assert [words in gap for gap in gaps] == ([True] if words else []), gaps


SWAPPING = """\
import json, pathlib, pickle, sys
from keras_gpuwatch.tune.observe.witness import Witness
from keras_gpuwatch.tune.orders import Order
edit = pickle.loads(pathlib.Path(sys.argv[2], "edit").read_bytes())
side, scratch = sys.argv[1:]
witness = Witness(Order("measure", 1, edit=edit, side=side, scratch=scratch, launched_at=side))
sys.path.insert(0, "")
import helper, new
print(json.load(open("settings.json")), pathlib.Path("sub/size.txt").read_text(), helper.N)
open("results.csv", "w").close()
pathlib.Path(sys.argv[2], sys.argv[1]).write_bytes(pickle.dumps(witness.trace()))
"""


def options(**given):
    return Namespace(**{"before": None, "staged": False, "against": "HEAD", **given})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def commit(folder="."):
    git("-C", folder, "init", "-q")
    git("-C", folder, "add", ".")
    git("-C", folder, "commit", "-qm", "Files")


def test_every_file_that_is_read_is_swapped_and_any_other_is_named(tmp_path_factory):
    write({"sub/size.txt": "1"})
    commit("sub")
    others = ["unread.yaml", "README.md", "results.csv", "touched.txt"]
    write({"helper.py": "N = 1", "settings.json": "1", **dict.fromkeys(others, "1")})
    commit()
    write(
        {
            "helper.py": "N = 2",
            "settings.json": "2",
            "sub/size.txt": "2",
            "new.py": "",
            "x.json": "",
        }
    )
    write(dict.fromkeys(others, "2") | {"touched.txt": "1"})
    for name in ("new.py", "x.json", "touched.txt"):
        os.utime(name, (time.time() + 9,) * 2)
    edit, scratch = tuple(edit_of(options(), None)), tmp_path_factory.mktemp("scratch")
    (scratch / "edit").write_bytes(pickle.dumps(edit))
    traces = []
    for side, printed in (("before", "1 1 1\n"), ("after", "2 2 2\n")):
        command = [sys.executable, "-B", "-c", SWAPPING, side, str(scratch)]
        assert subprocess.check_output(command, text=True) == printed
        traces.append(pickle.loads((scratch / side).read_bytes()))
    unread, unknown = not_covered(edit, *traces)
    assert unread.startswith("unread.yaml has changed, but the script's Python did not read it")
    assert unknown.startswith("new.py is read by both versions, but its earlier version is not")


def test_uncommitted_work_can_be_the_earlier_version():
    write({"train.py": "a = 1", "settings.json": "1"})
    commit()
    write({"train.py": "a = 2", "copy/train.py": "a = 2", "copy/settings.json": "1"})
    git("add", "train.py")
    with pytest.raises(Refusal, match="no difference between your files and git's index"):
        edit_of(options(staged=True), "train.py")
    write({"train.py": "a = 3", "settings.json": "2"})
    for earlier in (options(staged=True), options(before="copy")):
        edit = [file for file in edit_of(earlier, "train.py") if file.is_tracked]
        assert sorted((file.name, file.before, file.after) for file in edit) == [
            ("settings.json", b"1", b"2"),
            ("train.py", b"a = 2", b"a = 3"),
        ]


def test_a_repository_of_another_owner_is_named_as_that(monkeypatch):
    write({"train.py": "a = 1"})
    commit()
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(Refusal, match="another user owns it"):
        edit_of(options(), "train.py")
