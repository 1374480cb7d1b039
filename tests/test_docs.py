"""The manual's code runs, its links lead somewhere, and it describes all that is public."""

import argparse
import dataclasses
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import keras_gpuwatch
from keras_gpuwatch.commands import cli
from keras_gpuwatch.commands.doctor.verdict import Answer
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS
from keras_gpuwatch.record.account import Account
from tests.support.stack import script_env

ROOT = Path(__file__).parents[1]
PACKAGE = Path(keras_gpuwatch.__file__).parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(read(page)) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def words_in_code(page):
    """The names between backticks, and those in blocks of code."""
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", read(page)))
    return set(re.findall(r"[\w-]+", " ".join([*spans, *blocks(page, "python")])))


def in_source(pattern, folder=""):
    sources = (path.read_text(encoding="utf-8") for path in (PACKAGE / folder).rglob("*.py"))
    return {found for source in sources for found in re.findall(pattern, source)}


def commands():
    actions = cli._parser()._actions
    return next(one for one in actions if isinstance(one, argparse._SubParsersAction)).choices


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    readme = read("README.md")
    assert [page for page in ROOT.glob("docs/*.md") if f"/{page.name})" not in readme] == []


def test_every_command_that_is_shown_is_accepted():
    code = "".join(block for page in PAGES for block in blocks(page, "sh"))
    shown = re.findall(r"^ *keras-gpuwatch ([^#>\n]*)", code, re.MULTILINE)
    parsed = [cli._parser().parse_args(shlex.split(line)) for line in shown]
    assert len({one.module for one in parsed}) == len(commands())


@pytest.mark.parametrize("name", commands())
def test_a_commands_page_has_all_its_options(name):
    options = {one for action in commands()[name]._actions for one in action.option_strings}
    assert options - {"-h", "--help"} - words_in_code(f"docs/{name}.md") == set()


def test_every_finding_has_a_section_and_every_section_a_finding():
    first_arguments = in_source(r"\b(?:Cause|Finding)\(\s*(\"[^,]*),", "diagnosis")
    ids = {one for text in first_arguments for one in re.findall(r'"(\w+)"', text)}
    pages = read("docs/findings.md") + read("docs/gpu-findings.md")
    assert set(re.findall(r"^### (\w+)$", pages, re.MULTILINE)) == ids


def test_every_trial_is_described():
    assert TRIALS.keys() - words_in_code("docs/fixes.md") == set()


def test_the_reference_has_every_public_name_argument_and_variable():
    names = {*keras_gpuwatch.__all__, *in_source(r"KERAS_GPUWATCH\w*")} - {"KERAS_GPUWATCH_TRY"}
    for name in set(keras_gpuwatch.__all__) - {"Report", "ReportError"}:
        public = getattr(keras_gpuwatch, name)
        names |= inspect.signature(public).parameters.keys()
    assert names - words_in_code("docs/reference.md") == set()


def test_every_key_of_the_records_is_described():
    def keys(kind):
        if not dataclasses.is_dataclass(kind):
            return {key for part in typing.get_args(kind) for key in keys(part)}
        fields = typing.get_type_hints(kind)
        return set(fields).union(*map(keys, fields.values()))

    every = keys(keras_gpuwatch.Report) | keys(Account) | keys(Answer)
    assert "loader_cores" in every  # so the nested records were reached
    assert every - words_in_code("docs/json.md") == set()


def test_the_files_that_contributing_names_exist():
    for name in re.findall(r"`([\w./]+(?:\.py|/))`", read("CONTRIBUTING.md")):
        assert (ROOT / name).exists() or any(PACKAGE.rglob(name.rstrip("/"))), name


def test_the_readmes_program_runs():
    (program,) = blocks("README.md", "python")
    names = {}
    exec(program, names)
    assert names["watch"].report.steps == 400


def shell(line, status=0):
    """Run one line of the tutorial with this Python, and return its standard output."""
    words, variables = shlex.split(line), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    meant = {"python": [sys.executable], "keras-gpuwatch": [sys.executable, "-m", "keras_gpuwatch"]}
    command = [part for word in words for part in meant.get(word, [word])]
    done = subprocess.run(
        command, env=script_env(**variables), capture_output=True, encoding="utf-8"
    )
    assert done.returncode == status, done.stderr + done.stdout
    return done.stdout


def edit(script, diff):
    """Make the edit that a diff of one hunk shows."""
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in marks)
        for marks in (" -", " +")
    )
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


def test_the_tutorial_ends_as_it_says():
    """To save time, the real runs have 3 epochs. `try` cuts its own short, so it gets many."""
    pytest.importorskip("tensorflow")
    page, script = "docs/tutorial.md", Path("train.py")
    shutil.copytree(ROOT / "examples" / "tutorial", ".", dirs_exist_ok=True)
    assert blocks(page, "python")[0] in script.read_text()
    script.write_text(script.read_text().replace("epochs=25", "epochs=3"))
    _, *steps = blocks(page, "sh")  # the first installs
    make, watch, fix, train, compare, verify = "".join(steps).splitlines()

    shell(make)
    shell(watch)
    before = keras_gpuwatch.load_report("logs/before")
    assert before.verdict == "input_bound"
    assert "Add `.cache()` after `map(load)`" in " ".join(one.fix for one in before.findings)

    script.write_text(script.read_text().replace("epochs=3", "epochs=500"))
    result = json.loads(shell(fix.replace("--fix", "--fix --json --only cache")))
    assert (result["written"], result["verified"]["training"]) == (["train.py"], "identical")
    assert "+    .cache()\n" in result["patch"]
    for file in (script, Path("train.py.orig")):
        file.write_text(file.read_text().replace("epochs=500", "epochs=3"))

    shell(train)
    assert keras_gpuwatch.load_report("logs/after").losses[-1].loss == pytest.approx(
        before.losses[-1].loss, rel=1e-3
    )
    assert json.loads(shell(f"{compare} --json"))["speedup"] > 1

    edit(script, *blocks(page, "diff"))
    assert "(different)" in shell(verify.replace("--seconds 40", "--seconds 10"), status=1)
