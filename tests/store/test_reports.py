"""Stored reports: the format, finding them, and the `report` command."""

import dataclasses
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_gpuwatch import Report, ReportError, load_report
from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.report import Capture, Finding
from keras_gpuwatch.record.timing import FitSeconds, StepMs, StepSpan
from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import MAX_REPORT_BYTES

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "report-format-1.json"
STORED = [FORMAT_1, *sorted(FORMAT_1.parent.glob("*/*.json"))]
number = st.floats(0, 1e12)
step_ms = st.builds(StepMs, *[st.none() | number] * 4).filter(StepMs.is_possible)
count = st.integers(0, 10**12)
reports = st.builds(
    Report,
    fit_id=st.text(),
    started_at=st.text(),
    model_name=st.text(),
    complete=st.booleans(),
    verdict=...,
    steps=count,
    step_ms=step_ms,
    time_s=st.builds(FitSeconds, number, st.none() | number),
    timeline=st.lists(
        st.builds(StepSpan, count, count, count, number, step_ms, step_ms, count), max_size=3
    ).map(tuple),
    findings=st.lists(
        st.builds(Finding, evidence=st.dictionaries(st.text(), number | st.text())), max_size=3
    ).map(tuple),
    captures=st.lists(st.builds(Capture), max_size=3).map(tuple),
)


def store(folder, name="report-0001.json", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(json.loads(FORMAT_1.read_text()) | changes))
    return folder / name


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(reports)
def test_round_trip(report):
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def leaves(value, path=()):
    if isinstance(value, (dict, list)) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_every_stored_value_survives_loading(path):
    loaded = dict(leaves(load_report(path).to_dict()))
    stored = dict(leaves(json.loads(path.read_text())))
    assert len(stored) > 200
    assert {key: loaded.get(key, "lost") for key in stored} == stored


def test_the_latest_fit_wins_whatever_its_folder_is_called(tmp_path):
    store(tmp_path / "a", fit_id="first", started_at="2026-01-01T00:00:00+00:00")
    store(tmp_path / "a", "report-0002.json", fit_id="last", started_at="2026-01-03T00:00:00+00:00")
    store(tmp_path / "b", fit_id="middle", started_at="2026-01-02T00:00:00+00:00")
    assert load_report(tmp_path).fit_id == "last"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format_version": 2}', "upgrade keras-gpuwatch"),
        (b'{"format_version": 1, "fit_', "truncated"),
        (b"[" * 100_000, "truncated"),
        (b'{"accuracy": 1}', "not a keras-gpuwatch report"),
        (b'{"format_version": 1}', "lacks a required key"),
        (b'{"format_version": 1, "steps": "many"}', "report.steps"),
        (b" " * (MAX_REPORT_BYTES + 1), "16 MiB"),
    ],
    ids=["newer", "cut", "deep", "foreign", "empty", "wrong type", "huge"],
)
def test_unreadable_reports_are_refused_clearly(tmp_path, content, message):
    (tmp_path / "report-0001.json").write_bytes(content)
    with pytest.raises(ReportError, match=message):
        load_report(tmp_path)


WRONG = [None, True, -1, 0, 1e308, 10**400, float("nan"), "", "text", [], [[]], {}, {"a": 1}]


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_report_is_shown_or_refused_and_never_a_traceback(seed, capsys):
    draw, text = random.Random(seed), STORED[seed % len(STORED)].read_text()
    paths = [
        path for path, _ in leaves(json.loads(text)) if path[:1] != ("timeline",) or not path[1]
    ]
    commands = ["report .", "report . --html a.html", "report . --all", "compare . . --html b.html"]
    for _ in range(25):
        owner = values = json.loads(text)
        path = draw.choice(paths)
        *parents, key = path[: draw.randint(max(len(path) - 1, 1), len(path))]
        for parent in parents:
            owner = owner[parent]
        owner[key] = draw.choice(WRONG)
        Path("report-0001.json").write_text(json.dumps(values))
        status = main(draw.choice(commands).split())
        assert (status, bool(capsys.readouterr().err)) in ((0, False), (2, True))


def test_showing_the_latest_fit_reads_only_that_one_whole(tmp_path, monkeypatch):
    for day in range(1, 10):
        store(tmp_path / str(day), started_at=f"2026-01-0{day}T00:00:00+00:00")
    limits, read = [], files.read
    monkeypatch.setattr(files, "read", lambda path, n: limits.append(n) or read(path, n))
    assert load_report(tmp_path).started_at.startswith("2026-01-09")
    assert sum(limit > 1000 for limit in limits) == 1


def test_every_fit_has_a_row_and_a_damaged_one_costs_only_its_own(tmp_path, capsys):
    store(tmp_path / "a", started_at="2026-01-02T00:00:00+00:00")
    store(tmp_path / "b", started_at="2026-01-01T00:00:00+00:00", kind="predict")
    store(tmp_path / "c").write_text("{")
    assert main(["report", ".", "--all"]) == 0
    _, _, *lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("a | 1 | fit") and "input_bound" in lines[1]
    assert lines[-3].startswith("c | 1") and "unreadable" in lines[-2]
    assert any(line.startswith("b | 1 | predict") for line in lines)


def test_an_export_says_which_fit_it_is(tmp_path, capsys):
    store(tmp_path / "run")
    assert (
        main(["report", str(store(tmp_path / "run", "report-0002.json")), "--html", "a.html"]) == 0
    )
    assert capsys.readouterr().out == "Wrote a.html: run, fit 2\n"
    assert "<title>GPUWatch: run, fit 2, 20" in Path("a.html").read_text()


def test_report_command(tmp_path, capsys):
    store(tmp_path / "run")
    assert main(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == load_report(tmp_path).to_dict()
    assert main(["report", "run", "--html", "page.html"]) == 0
    assert "starved for input" in Path("page.html").read_text(encoding="utf-8")
    assert main(["report", "run"]) == 0
    assert "tensorboard --logdir run" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["missing", "."])
def test_report_command_names_a_folder_without_reports(folder, capsys):
    assert main(["report", folder]) == 2
    assert repr(folder) in capsys.readouterr().err


def test_summary_is_short_and_names_stay_text():
    report = dataclasses.replace(load_report(FORMAT_1), model_name="a\x1b[2J\nb")
    lines = str(report).splitlines()
    assert len(lines) <= 17
    assert "a?[2J?b" in lines[0]


def test_a_console_without_unicode_gets_an_ascii_bar(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    main(["report", str(FORMAT_1)])
    text = console.buffer.getvalue().decode("ascii")
    assert "....####" in text
    assert "?" not in text


def test_reading_needs_no_framework():
    code = (
        f"import sys, keras_gpuwatch; str(keras_gpuwatch.load_report({str(FORMAT_1)!r}));"
        "print({'keras', 'tensorflow', 'jax', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
