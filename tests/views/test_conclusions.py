"""The terminal, the page and the table of all fits come to the same conclusions."""

import errno
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.account import Account, CallTotals
from keras_gpuwatch.record.places import CostlyOp, SlowLine, Standstill
from keras_gpuwatch.record.report import Environment
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.record.timing import FitSeconds, Forecast, StepMs
from keras_gpuwatch.record.trials import Baseline, Trial, Trials, Verification
from keras_gpuwatch.store import files
from keras_gpuwatch.store.accounts import write_account
from keras_gpuwatch.views.conclusions import conclude
from keras_gpuwatch.views.state import state_of
from keras_gpuwatch.views.trials import trials_summary, verification_summary
from tests.support.records import fit, found, on_a_gpu, with_batches
from tests.support.viewing import Parsed, ago, made_report, made_running, made_trials, store


@pytest.fixture
def views(capsys):
    """The text of the summary, of the page and of the table, for the fit under `logs`."""

    def printed(*options):
        assert main(["report", "logs", *options]) == 0
        return " ".join(capsys.readouterr().out.split())

    def all_three():
        printed("--html", "page.html")
        page = Path("page.html").read_text().partition("</style>")[2]
        return printed(), Parsed(page).text, printed("--all")

    return all_three


@pytest.mark.parametrize(
    ("report", "first", "headline"),
    [
        (fit(eager=True, loop="custom", weight_tensors=1), "eager_step", "which run eagerly"),
        (fit(compute=30.0, eager=True, loop="custom"), "eager_step", "which run eagerly"),
        (with_batches(on_a_gpu(fit(detail={"copy_ms": 4.0}), 50), 20), "large_batches", "is lost"),
    ],
)
def test_the_headline_does_not_call_a_loss_in_the_steps_the_models_own_work(
    views, report, first, headline
):
    assert (report.verdict, report.findings[0].id) == ("compute_bound", first)
    store("logs", report)
    for text in views()[:2]:
        assert headline in text
        assert "own work" not in text


def test_the_list_says_why_a_report_cannot_be_opened_in_place_of_its_path(monkeypatch, capsys):
    def refuse(path, limit):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    store("logs", made_report())
    monkeypatch.setattr(files, "read", refuse)
    assert main(["report", "logs", "--all", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["problem"] == "Permission denied"


def test_the_largest_loss_is_fixed_first_and_its_cause_comes_before_its_symptom(views):
    store("logs", fit(wait=30.0))
    summary, page, table = views()
    for text in (summary, page):
        assert text.index("one at a time") < text.index("The model waits for input")
    assert page.index("Start here") < page.index("one at a time")
    assert page.count("x faster") == summary.count("x faster") == 1
    assert "serial_loader" in table


@pytest.mark.parametrize("version", ["0.1.11", None])
def test_a_fix_that_was_tried_and_lost_is_advised_nowhere(version, views):
    report = fit(wait=30.0)
    lost = Trial("loader_workers", "Pass `workers=4`.", "slower", 0.8, 0.7, 0.9)
    environment = replace(
        report.environment, versions={"keras_gpuwatch": version} if version else {}
    )
    report = replace(report, trials=Trials(Baseline(), (lost,)), environment=environment)
    store("logs", report)
    summary, page, _ = views()
    for text in (summary, page, " ".join(trials_summary(report).split())):
        assert "was slower when it was tried, so it is not advised" in text
        assert "x faster" not in text.partition("The findings as")[0]
    assert "Start here" not in page


def test_a_gain_that_an_earlier_release_measured_is_kept():
    report = fit(wait=30.0)
    measured = replace(found(report, "serial_loader"), speedup=2.2, speedup_basis="measured")
    old = replace(
        report, findings=(measured,), environment=Environment({"keras_gpuwatch": "0.1.9"})
    )
    assert conclude(old).start.speedup == 2.2


def test_a_later_releases_judgement_is_left_alone():
    report = made_report(environment=Environment({"keras_gpuwatch": "10.0.0"}))
    assert conclude(report).start.summary == "One at a time."
    assert "those that keras-gpuwatch 10.0.0 stored" in conclude(report).judged_by


def test_a_wait_that_passes_with_the_first_epoch_is_explained(views):
    store("logs", fit(wait=2.0, detail={"first_epoch_wait_s": 2.0, "first_epoch_steps": 100}))
    assert "After the first epoch, the model's own work sets the pace" in views()[0]


@pytest.mark.parametrize(
    ("changes", "silent_s", "phase", "headline"),
    [
        ({}, 0, "Running", "starved for input"),
        ({}, 120, "Killed", "stopped reporting after 100 steps"),
        ({"ended_early": True, "ended_by": "KeyError"}, 0, "Ended early", "with KeyError"),
        ({"last_step_at": 100}, 0, "Stalled", "No step has finished for 1 min 40 s"),
    ],
)
def test_a_fit_has_the_same_state_in_every_view(changes, silent_s, phase, headline, views):
    report = made_running(**{**changes, "last_step_at": ago(changes.get("last_step_at", 1))})
    os.utime(store("logs", report), (time.time() - silent_s,) * 2)
    shown = views()
    for text in shown:
        assert phase in text
        assert f"last step at {report.last_step_at[:19].replace('T', ' ')}" in text
    assert all(headline in text for text in shown[:2])


def test_a_fit_that_is_held_up_before_its_first_step_is_stalled(views):
    blocked = {"steps": 0, "last_step_at": None, "verdict": "too_short", "findings": ()}
    store("logs", made_running(**blocked, time_s=FitSeconds(30.0, callbacks=30.0)))
    assert all("Stalled" in text for text in views())
    assert state_of(made_running(**blocked, time_s=FitSeconds(1200.0))).phase == "Stalled"
    assert state_of(made_running(**blocked, time_s=FitSeconds(100.0))).phase == "Running"


def test_folds_are_told_apart_and_a_long_name_pushes_no_column_off_the_edge(capsys):
    for fold in range(5):
        report = made_report(started_at=ago(100 - fold), source=Source("train.py:20"))
        store(f"logs/gpuwatch/2025-sequential-{fold}", report)
    store(f"logs/{'n' * 100}", made_running(last_step_at=ago(100)))
    assert main(["report", "logs", "--all"]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 100
    for fold in range(5):
        assert f"sequential-{fold} | 1 | fit at train.py:20, {fold + 1} of 5" in text
    assert text.count("5.00 s") == 6


def test_the_slow_lines_and_the_costly_ops_are_in_every_view(views):
    line = SlowLine("train.py", 12, "image = decode(path)", 0.9, "train.py:12", seconds=2.7)
    store("logs", made_report(slow_lines=(line,), costly_ops=(CostlyOp("TopK", "[8,90]", 0.66),)))
    for text in views()[:2]:
        assert (
            "90% of the time in loaders and callbacks: image = decode(path) (train.py:12)"
            in text.replace("`", "")
        )
        assert "on [8,90]: 66%" in text


def test_the_terminal_keeps_a_patchs_characters_and_none_that_it_would_act_on():
    lines = " x = 1\u3000# \u00a0\u200c\n-\ty\n+\ty  # \x1b[2J caf\udce9\n"
    text = trials_summary(made_report(trials=made_trials(patch=lines)))
    assert " x = 1\u3000# \u00a0\u200c\n-\ty\n+\ty  # ?[2J café\n" in text
    assert "try --diff` prints its bytes" in " ".join(text.split())


def test_a_stalled_fits_verdict_names_the_line_at_which_it_stands(views):
    standstill = Standstill(100.0, "callback", place="train.py:7")
    store("logs", made_running(last_step_at=ago(100), standstill=standstill))
    assert all("still running. It stands at train.py:7." in text for text in views()[:2])


def test_a_running_fit_says_when_it_will_end_and_a_finding_what_it_costs(views):
    forecast = Forecast(7205.0, 5400.0, 100, {"input_wait": 5400.0})
    finding = replace(made_report().findings[1], cost_s=5400.0, cost_is="about")
    store("logs", made_running(forecast=forecast, findings=(finding,)))
    for text in views()[:2]:
        assert "About 2 hours left. This fit will take about 2 hours for 100 epochs" in text
        assert text.index("It costs about 90 minutes") < text.index("workers=4")


@pytest.mark.parametrize(
    ("training", "low", "high", "advice"),
    [
        ("identical", 1.2, 1.5, "Keep the edit"),
        ("identical", 0.9, 1.2, "No change in speed was shown"),
        ("equivalent", 0.7, 0.9, "The edit makes the job slower"),
        ("different", 1.2, 1.5, "Undo the edit"),
        ("unknown", 1.2, 1.5, "Do not rely on the edit"),
    ],
)
def test_verify_ends_with_what_to_do(training, low, high, advice):
    result = Verification(training, "Why.", "Covered.", 2.0, 1.0, (low + high) / 2, low, high)
    assert f"Next      {advice}" in verification_summary(result)


def test_a_long_step_or_a_first_compilation_is_no_stall():
    assert state_of(made_running(last_step_at=ago(100), step_ms=StepMs(60_000))).phase == "Running"
    assert state_of(made_running(last_step_at=None)).phase == "Running"


def test_a_patch_that_failed_its_check_is_not_where_to_start(views):
    refused = Verification("different", "The order is frozen.", "Compared 60 samples.")
    store("logs", made_report(trials=made_trials(patch=None, verified=refused)))
    page = views()[1]
    assert "Not offered as a patch" in page
    assert "It does not train the same (different). The order is frozen." in page
    assert "Start here" not in page


def test_the_batchs_shape_and_why_the_step_was_not_looked_into_are_said(views):
    report = replace(fit(), not_looked_inside="The fit was too short.")
    store("logs", replace(report, inputs=replace(report.inputs, batch_shapes=((32, 400), (32,)))))
    for text in views()[:2]:
        assert "Batches (32, 400) and (32,)" in text
        assert "The fit was too short. For time by layer" in text


def test_the_terminal_lists_winners_first():
    lines = trials_summary(made_report(trials=made_trials())).splitlines()
    ids = ["cache", "batch_size", "jit_compile", "prefetch"]
    assert [line.split()[0] for line in lines if line.startswith(tuple(ids))] == ids


def test_a_fit_comes_with_its_own_scripts_account(views):
    report = made_report()
    store("logs/gpuwatch/run", report)
    assert not any("The whole script" in text for text in views())
    calls = (CallTotals("fit", "train.py:9", 1, 100, 5.0),)
    write_account(
        "logs", Account("train.py", ago(0), 20.0, 14.0, 0.0, 1.0, calls, (report.fit_id,))
    )
    for text in views()[:2]:
        assert "The whole script: train.py, 20.0 s" in text
        assert "70%" in text.partition("Before the first Keras call")[2][:12]
