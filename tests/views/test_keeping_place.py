"""The tab in a real TensorBoard and browser, over constructed reports that change under it."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from keras_gpuwatch import load_report
from keras_gpuwatch.record.account import Account, CallTotals
from keras_gpuwatch.record.report import Environment, Finding, Settings
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.record.timing import FitSeconds
from keras_gpuwatch.record.trials import Baseline, Trial, Trials
from keras_gpuwatch.store.accounts import write_account
from keras_gpuwatch.views.page import page_html
from keras_gpuwatch.views.trials import trials_summary
from tests.support import viewing
from tests.support.records import H100, fit
from tests.support.viewing import PATCH, ago, made_report, made_running, made_trials, store

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
if viewing.chromium_path() is None:
    pytest.skip("no Chromium on PATH or in CHROMIUM", allow_module_level=True)

expect.set_options(timeout=20_000)
FRAME = 'iframe[src*="name=gpuwatch"]'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Forty finished fits. Fit N has the model `netN`, and began N minutes after noon."""
    logs = tmp_path_factory.mktemp("logs")
    for n in range(10, 50):
        started = f"2025-01-01T12:{n}:00+00:00"
        report = made_report(
            model_name=f"net{n}", started_at=started, samples_per_s=n % 7 + n / 100
        )
        store(logs / f"{'even' if n % 2 == 0 else 'odd'}-{n}", report)
    with viewing.tensorboard(logs) as address, viewing.chromium() as browser:
        yield logs, address, browser


@pytest.fixture
def runs(served):
    """A folder for a test's own runs."""
    yield served[0] / "own" / "gpuwatch"
    shutil.rmtree(served[0] / "own")


@pytest.fixture
def page(served):
    _, address, browser = served
    options = {"permissions": ["clipboard-read", "clipboard-write"], "base_url": address}
    with viewing.fenced_page(browser, address, **options) as (page, problems):
        yield page
        assert problems == []


def all_fits(page):
    page.goto("?gpuwatch=all#gpuwatch")
    return page.frame_locator(FRAME)


def open_run(page, name):
    tab = all_fits(page)
    tab.get_by_role("link", name=name).click()
    tab.locator("header").wait_for()
    return tab


def scrolled(tab):
    return tab.locator("body").evaluate("() => scrollY")


def test_back_reload_and_forward_keep_a_fit_under_its_own_address(page):
    tab = open_run(page, "even-48")
    link = page.url
    tab.locator("#all").click()
    expect(tab.locator("#count")).to_be_visible()
    page.go_back()
    expect(tab.locator("header")).to_contain_text("net48")
    assert page.url == link
    page.reload()
    expect(tab.locator("header")).to_contain_text("net48")
    page.go_forward()
    expect(tab.locator("#count")).to_be_visible()
    page.reload()
    expect(tab.locator("#count")).to_be_visible()


def test_the_overviews_order_filter_and_place_are_kept(page):
    tab = all_fits(page)
    names = tab.locator('tr:visible td[data-label="Run"]')
    tab.get_by_role("button", name="Samples/s").click()
    tab.get_by_role("button", name="Samples/s").click()
    tab.get_by_role("searchbox").fill("even")
    page.reload()
    expect(tab.get_by_role("searchbox")).to_have_value("even")
    expect(names).to_have_count(20)
    assert names.all_inner_texts()[:3] == ["even-48", "even-34", "even-20"]

    page.set_viewport_size({"width": 1200, "height": 400})
    names.last.scroll_into_view_if_needed()
    place = scrolled(tab)
    names.last.get_by_role("link").click()
    expect(tab.locator("header")).to_contain_text("net14")
    assert scrolled(tab) == 0 < place
    page.go_back()
    expect(names).to_have_count(20)
    assert scrolled(tab) == place


def test_ticks_are_counted_and_can_be_cleared(page):
    tab = all_fits(page)
    for word in ("even", "odd"):
        tab.get_by_role("searchbox").fill(word)
        for position in (0, 1):
            tab.locator("tr:visible input").nth(position).check()
    expect(tab.locator("#count")).to_contain_text("4 ticked, 2 of them hidden by the filter.")
    expect(tab.locator("#compare")).to_be_disabled()
    tab.get_by_role("button", name="Clear ticks").click()
    expect(tab.locator("#count")).to_contain_text("Tick two")
    expect(tab.locator("input:checked")).to_have_count(0)


def test_an_update_keeps_the_selection_the_focus_and_the_place(page, runs):
    report = made_running()
    store(runs / "live", report)
    tab = open_run(page, "live")
    fix, fold = (
        tab.locator("[data-key=Fix]", has_text="workers="),
        tab.get_by_text("· serial_loader"),
    )
    fold.focus()
    fix.evaluate("node => getSelection().selectAllChildren(node)")
    top = fix.bounding_box()["y"]

    symptom, cause = report.findings
    new = Finding("slow_callback", "critical", "A callback is slow.", "Run it less often.")
    findings = (new, symptom, replace(cause, fix="Pass `workers=5`."))
    store(runs / "live", replace(report, steps=200, findings=findings))
    expect(tab.locator("header")).to_contain_text("200 steps")
    expect(tab.locator(".first")).to_contain_text("A callback is slow.")
    assert fix.evaluate("() => getSelection().toString()").split() == ["Fix", "Pass", "workers=4."]
    expect(fold).to_be_focused()
    assert fix.bounding_box()["y"] == pytest.approx(top, abs=2)
    fix.evaluate("() => getSelection().removeAllRanges()")
    expect(fix).to_contain_text("workers=5")


def test_a_newer_fit_is_offered_and_does_not_replace_the_page(page, runs):
    store(runs / "first", made_report(model_name="being read", started_at=ago(60)))
    expect(all_fits(page).get_by_role("link", name="first")).to_be_visible()
    tab = viewing.open_tab(page, "/")
    expect(tab.locator("header")).to_contain_text("being read")
    expect(tab.locator("#newer")).to_be_hidden()
    store(runs / "second", made_running(model_name="just begun", started_at=ago(1)))
    expect(tab.locator("#newer")).to_contain_text("second, fit 1")
    expect(tab.locator("header")).to_contain_text("being read")
    tab.locator("#newer").click()
    expect(tab.locator("header")).to_contain_text("just begun")
    page.go_back()
    expect(tab.locator("header")).to_contain_text("being read")


def test_killed_raised_and_hanging_fits_have_three_states(page, runs):
    os.utime(store(runs / "run-a", made_running()), (time.time() - 120,) * 2)
    store(runs / "run-b", made_running(ended_early=True, ended_by="KeyError"))
    store(runs / "run-c", made_running(last_step_at=ago(100)))
    tab = all_fits(page)
    for name, phase in (("run-a", "Killed"), ("run-b", "Ended early"), ("run-c", "Stalled")):
        expect(tab.locator("tr", has_text=name)).to_contain_text(f"{phase} last step at 20")
        tab.get_by_role("link", name=name).click()
        expect(tab.locator(".status")).to_have_text(phase)
        expect(tab.locator("header")).to_contain_text("last step at 20")
        page.go_back()


def assert_patch_can_be_taken(page, view, patch=PATCH):
    view.locator(".patch").click()
    if view.get_by_text("press Ctrl+A").count():
        page.keyboard.press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == patch
    assert saved_patch(page, view) == patch.encode()


def saved_patch(page, view):
    with page.expect_download() as download:
        view.get_by_role("link", name="save it").click()
    return Path(download.value.path()).read_bytes()


def test_the_tab_has_the_patch_its_verdict_the_trials_and_the_account(page, runs):
    answered = [replace(finding, trial="cache") for finding in made_report().findings]
    leak = Finding("validation_leak", "warning", "Validation overlaps training.", "Split first.")
    report = made_report(fit_id="tried", trials=made_trials(), findings=(*answered, leak))
    store(runs / "tried", report)
    calls = (CallTotals("fit", "train.py:9", 1, 100, 5.0),)
    write_account(str(runs.parent), Account("train.py", ago(0), 20, 14, 0, 1, calls, ("tried",)))
    page.set_viewport_size({"width": 420, "height": 900})
    tab = open_run(page, "tried")
    expect(tab.locator(".start")).to_have_count(1)
    expect(tab.locator(".gain")).to_be_hidden()  # the plan's is the one gain
    expect(tab.get_by_text(leak.summary)).to_be_visible()
    for part in ("whole job is 2.50x as fast", "It trains the same", "By hand Add workers=4"):
        expect(tab.locator("[data-key=plan]")).to_contain_text(part)
    in_order = ["cache", "batch_size", "jit_compile", "prefetch"]
    expect(tab.locator("td[data-label=Trial]")).to_have_text(in_order)
    for part in ("image = decode(path)", "The whole script: train.py", "fit at train.py:9"):
        expect(tab.locator("main")).to_contain_text(part)
    expect(tab.locator("main")).not_to_contain_text("A last prefetch")
    assert tab.locator("html").evaluate("node => node.scrollWidth <= innerWidth")
    assert_patch_can_be_taken(page, tab)


def open_file(page, patch):
    html = page_html(made_report(trials=made_trials(patch=patch)), "run")
    page.route("**/shared.html", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto("shared.html")


def test_a_copy_of_the_patch_has_its_unusual_spaces(page):
    patch = PATCH.replace("é < 1", "全角\u3000a\u00a0b\u200cc\u2028d")
    open_file(page, patch)
    assert_patch_can_be_taken(page, page, patch)


@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}"], ids=["plain", "no-break"])
def test_the_patch_of_a_latin_1_file_can_be_read_and_saved_but_not_copied(page, space):
    stored = PATCH.encode("latin-1").replace(b"< 1", f"<{space}1".encode())
    open_file(page, stored.decode("utf-8", "surrogateescape"))
    expect(page.locator(".patch")).to_contain_text("# é < 1")
    expect(page.locator("body")).to_contain_text("A copy of this patch would not apply")
    expect(page.locator("body")).not_to_contain_text("to copy", ignore_case=True)
    page.locator(".patch").click()
    assert page.evaluate("getSelection().toString()") == ""
    assert saved_patch(page, page) == stored


@pytest.mark.parametrize("by_run", [False, True], ids=["the newest", "a run's newest"])
def test_a_reload_shows_the_same_fit_after_another_has_started(page, runs, by_run):
    store(runs / "run", made_report(model_name="being read", started_at=ago(60)))
    expect(all_fits(page).get_by_role("link", name="own/gpuwatch/run")).to_be_visible()
    tab = viewing.open_tab(page, "/")
    if by_run:
        tab.locator("#run").select_option(label="even-48")
        expect(tab.locator("header")).to_contain_text("net48")
        tab.locator("#run").select_option(label="own/gpuwatch/run")
    expect(tab.locator("header")).to_contain_text("being read")
    store(runs / "run", made_running(model_name="just begun", started_at=ago(1)), number=2)
    expect(tab.locator("#newer")).to_be_visible()
    page.reload()
    expect(tab.locator("header")).to_contain_text("being read")


def test_a_selected_finding_stays_and_the_paused_page_gives_the_fits_state(page, runs):
    report = made_running()
    store(runs / "live", report)
    tab = open_run(page, "live")
    tab.locator("main").evaluate("node => getSelection().selectAllChildren(node)")
    os.utime(store(runs / "live", replace(report, findings=())), (time.time() - 120,) * 2)
    expect(tab.locator("#paused")).to_contain_text("is selected. The fit's state is now: Killed")
    expect(tab.locator("main")).to_contain_text("Pass workers=4")
    tab.locator("#paused").click()
    expect(tab.locator(".status")).to_have_text("Killed")
    expect(tab.locator("main")).not_to_contain_text("Pass workers=4")
    expect(tab.locator("#paused")).to_be_hidden()


def test_a_comparison_has_the_folders_names_and_can_be_swapped(page, runs):
    for name, age_s, total_s in (("before", 60, 10.0), ("after", 30, 5.0)):
        report = made_report(fit_id=name, started_at=ago(age_s), time_s=FitSeconds(total_s))
        store(runs.parent / name / "gpuwatch" / "20250101-120000-made", report)
    tab = all_fits(page)
    for name in ("own/before", "own/after"):
        tab.locator("tr", has_text=name).get_by_role("checkbox").check()
    tab.locator("#compare").click()
    expect(tab.locator("header")).to_contain_text("is 2.0x as fast")
    expect(tab.locator("header")).to_contain_text("own/before against own/after")
    tab.get_by_role("button", name="Swap").click()
    expect(tab.locator("header")).to_contain_text("takes 2.0x as long")
    expect(tab.locator("header")).to_contain_text("own/after against own/before")


def test_folds_are_told_apart_and_every_column_shows_beside_a_long_name(page, runs):
    for fold in range(5):
        report = made_report(started_at=ago(100 - fold), source=Source("train.py:20"))
        store(runs / f"2025-sequential-{fold}", report)
    store(runs / ("n" * 100), made_running(last_step_at=ago(100)))
    tab = all_fits(page)
    turns = [f"fit at train.py:20, {turn} of 5" for turn in range(5, 0, -1)]
    expect(tab.locator("td[data-label=Call]", has_text="train.py")).to_have_text(turns)
    expect(tab.get_by_role("link", name="n" * 100)).to_be_visible()
    assert tab.locator(".scroll").evaluate("node => node.scrollWidth <= node.clientWidth")
    tab.get_by_role("link", name="sequential-2").click()
    expect(tab.locator("header")).to_contain_text("call 3 of 5 from its line")


def on_an_h100(name):
    return load_report(H100 / f"{name}.json")


def test_a_fit_that_has_waited_long_for_its_first_step_is_stalled(page, runs):
    store(runs / "blocked", made_running(steps=0, last_step_at=None, time_s=FitSeconds(1200.0)))
    main = open_run(page, "blocked").locator("main")
    expect(main).to_contain_text("Stalled", use_inner_text=True)
    expect(main).not_to_contain_text("Running", use_inner_text=True)


LOST = Trial("loader_workers", "Pass `workers=4`.", "slower", 0.8, 0.7, 0.9)


@pytest.mark.parametrize(
    ("report", "right", "wrong"),
    [
        (on_an_h100("jax-tiny-model"), "process's peak is 5,262 MiB", "peaked at"),
        (on_an_h100("tf-out-of-memory"), "The reason was not recorded", "between epochs"),
        (on_an_h100("tf-starved-auto"), "48%", "90%"),
        (on_an_h100("jax-tiny-model"), "The steps are so small", "No findings"),
        (replace(fit(wait=30.0), trials=Trials(Baseline(), (LOST,))), "not advised", "Start here"),
    ],
    ids=[
        "peak memory",
        "an unknown end",
        "one share",
        "today's judgement",
        "a fix that lost",
    ],
)
def test_the_tab_shows_the_right_figure(page, runs, report, right, wrong):
    store(runs / "judged", report)
    main = open_run(page, "judged").locator("main")
    expect(main).to_contain_text(right, use_inner_text=True)
    expect(main).not_to_contain_text(wrong, use_inner_text=True)


def tried(trial, **finding_changes):
    report = fit(wait=30.0)
    findings = tuple(
        replace(finding, **finding_changes) if finding.trial == trial.id else finding
        for finding in report.findings
    )
    return replace(report, findings=findings, trials=Trials(Baseline(), (trial,)))


def test_a_tried_fix_has_one_gain_on_its_card_and_in_the_table(page, runs):
    won = replace(LOST, outcome="faster", speedup=7.14, low=6.0, high=8.0, training="identical")
    store(runs / "judged", tried(won, speedup=5.7, speedup_basis="measured"))
    tab = open_run(page, "judged")
    expect(tab.locator(".gain")).to_have_text("7.14x per epoch, measured")
    expect(tab.locator("tr", has_text="7.14x (6.00 to 8.00)")).to_be_visible()
    expect(tab.locator("main")).not_to_contain_text("5.7x")


def test_a_trial_that_only_looks_faster_gets_one_piece_of_advice(page, runs):
    report = tried(replace(LOST, outcome="no_gain", speedup=1.4, low=0.9, high=2.1))
    store(runs / "judged", report)
    tab = open_run(page, "judged")
    expect(tab.locator(".first")).to_contain_text("Measure it for longer before you edit")
    expect(tab.locator(".gain")).to_have_count(0)
    for text in (tab.locator("main").inner_text(), trials_summary(report)):
        assert "not certain" in text and "No gain is certain yet" in text
        assert "advised" not in text and "no gain" not in text


def in_batches_of(size, **changes):
    settings = Settings("tensorflow", batch_size=size)
    return made_report(environment=Environment(settings=settings), **changes)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (
            made_report(time_s=FitSeconds(10.6, compile=0.8, callbacks=8.75)),
            made_report(time_s=FitSeconds(1.85, compile=0.8), samples_per_s=665.0),
            "The whole fit is 5.7x as fast",
        ),
        (on_an_h100("tf-lstm-dropout"), on_an_h100("jax-mnist"), "These are different jobs"),
        (in_batches_of(32), in_batches_of(256, steps=14), "the totals are the fair measure"),
    ],
    ids=["a callback", "different jobs", "another batch size"],
)
def test_the_tab_compares_fairly(page, runs, before, after, said):
    store(runs / "pair-a", replace(before, fit_id="a", started_at=ago(60)))
    store(runs / "pair-b", replace(after, fit_id="b", started_at=ago(30)))
    tab = all_fits(page)
    for name in ("pair-a", "pair-b"):
        tab.locator("tr", has_text=name).get_by_role("checkbox").check()
    tab.locator("#compare").click()
    expect(tab.locator("main")).to_contain_text(said)
