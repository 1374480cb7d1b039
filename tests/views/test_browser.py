"""A real TensorBoard and a headless Chromium, over the logs of real fits."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from urllib.parse import quote

import pytest

from tests.support.viewing import chromium, chromium_path, fenced_page, open_tab, tensorboard

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
if chromium_path() is None:
    pytest.skip("no Chromium on PATH or in CHROMIUM", allow_module_level=True)

from keras_gpuwatch import GPUMonitor, GPUWatch, load_report  # noqa: E402
from keras_gpuwatch.views.page import page_html  # noqa: E402
from tests.support.nvml_standin import NAME, standin  # noqa: E402, F401
from tests.support.records import H100  # noqa: E402
from tests.support.stack import BACKEND, Batches, keras, small_model  # noqa: E402

expect.set_options(timeout=20_000)
MARKUP = "<img src=planted onerror=alert(1)>"


def fit(model, log_dir, data, *callbacks, profile_steps=None, **options):
    watch = GPUWatch(log_dir, profile_steps=profile_steps, verbose=0)
    model.fit(data, callbacks=[watch, *callbacks], verbose=0, **options)


@contextlib.contextmanager
def running_fit(log_dir, *callbacks):
    model = small_model()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(fit, model, log_dir, Batches(20, 0.02), *callbacks, epochs=150)
        try:
            yield
        finally:
            model.stop_training = True
    training.result()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Three runs, moved after training as if copied from another machine."""
    origin = tmp_path_factory.mktemp("origin") / "logs"
    fit(small_model("broken"), origin / "broken", Batches(12))
    (report,) = (origin / "broken").rglob("report-*.json")
    report.write_bytes(report.read_bytes()[:300])

    model = small_model("twice")
    hooks = {"on_epoch_end": lambda self, epoch, logs=None: time.sleep(0.4)}
    fit(model, origin / "twice", Batches(20), type(MARKUP, (keras.callbacks.Callback,), hooks)())
    fit(model, origin / "twice", Batches(35))

    slow = small_model("starved")
    for steps in ("5-8", "20-24"):
        fit(slow, origin / "é &amp; co", Batches(40, 0.02), profile_steps=steps)
    return shutil.move(origin, tmp_path_factory.mktemp("moved") / "logs")


@pytest.fixture(scope="module")
def address(logs):
    with tensorboard(logs, "--path_prefix", "/some/prefix") as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, address):
    with fenced_page(browser, address) as (page, problems):
        yield page
        assert problems == []


def choose(tab, name):
    (label,) = (one for one in tab.locator("#run option").all_inner_texts() if name in one)
    tab.locator("#run").select_option(label=label)


def brightness(locator, style):
    colour = locator.evaluate(f"node => getComputedStyle(node).{style}")
    return sum(map(int, colour.removeprefix("rgb(").rstrip(")").split(","))) / 3


def test_the_first_screen_says_what_is_wrong_and_what_to_do(page, address):
    tab = open_tab(page, address)
    choose(tab, "é &amp; co")
    expect(tab.locator(".answer")).to_contain_text("starved for input")
    expect(tab.locator(".gain").first).to_contain_text("faster")
    for part in (".answer", ".bar", "[data-key=Fix]", ".gain", "[data-key=Next]"):
        expect(tab.locator(part).first).to_be_in_viewport(ratio=1)
    chart = tab.get_by_role("img", name="Step time")
    wait, whole = (
        chart.locator(f".{part} path").bounding_box() for part in ("input_wait", "other")
    )
    assert wait["height"] > whole["height"] / 3
    assert wait["width"] > 700
    expect(tab.get_by_role("cell", name="Dense", exact=True)).to_have_count(2)


def test_runs_and_fits_can_be_chosen_beside_a_truncated_report(page, address):
    tab = open_tab(page, address)
    choose(tab, "broken")
    expect(tab.locator("main")).to_contain_text("truncated")
    choose(tab, "twice")
    expect(tab.locator("header")).to_contain_text("35 steps")
    tab.locator("#fit").select_option(label="1")
    expect(tab.locator("header")).to_contain_text("20 steps")
    expect(tab.locator("main")).to_contain_text(MARKUP)
    expect(tab.locator("img")).to_have_count(0)


def column(tab, label):
    return tab.locator(f'tr:visible td[data-label="{label}"]')


def test_the_overview_sorts_and_filters_beside_a_truncated_report(page, address):
    tab = open_tab(page, address)
    tab.get_by_role("button", name="All fits").click()
    expect(column(tab, "Run")).to_contain_text(["starved", "starved", "twice", "twice", "broken"])
    expect(column(tab, "Verdict").last).to_contain_text("unreadable")
    tab.get_by_role("button", name="Fit", exact=True).click()
    expect(column(tab, "Fit")).to_have_text(["1", "1", "1", "2", "2"])
    tab.get_by_role("searchbox").fill("É &amp;")
    expect(column(tab, "Verdict")).to_have_text(["input_bound", "input_bound"])
    expect(tab.locator("#count")).to_contain_text("2 of 5 fits")


def test_reload_back_and_a_link_land_on_the_chosen_fit(browser, page, address):
    tab = open_tab(page, address)
    choose(tab, "twice")
    expect(tab.locator("header")).to_contain_text("35 steps")
    tab.locator("#fit").select_option(label="1")
    expect(tab.locator("header")).to_contain_text("20 steps")
    link = page.url
    page.reload()
    expect(tab.locator("header")).to_contain_text("20 steps")
    page.go_back()
    expect(tab.locator("header")).to_contain_text("35 steps")
    with fenced_page(browser, address) as (colleague, _):
        colleague.goto(link)
        theirs = colleague.frame_locator('iframe[src*="name=gpuwatch"]')
        expect(theirs.locator("header")).to_contain_text("20 steps")


def test_two_fits_compare_with_the_older_as_before(page, address):
    tab = open_tab(page, address)
    tab.get_by_role("button", name="All fits").click()
    for run in ("starved", "twice"):
        expect(tab.locator("#compare")).to_be_disabled()
        tab.locator("tr", has_text=run).first.get_by_role("checkbox").check()
    tab.locator("#compare").click()
    expect(tab.locator(".answer")).to_contain_text("the whole fit takes")
    page.reload()
    expect(tab.locator("header")).to_contain_text("twice against é &amp; co")
    page.go_back()
    expect(column(tab, "Run")).to_have_count(5)


def test_the_tab_follows_tensorboards_theme(page, address):
    body = open_tab(page, address).locator("body")
    assert brightness(body, "color") < 80 < 200 < brightness(body, "backgroundColor")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(body).not_to_have_css("background-color", "rgb(255, 255, 255)")
    assert brightness(body, "backgroundColor") < 80 < 200 < brightness(body, "color")


@pytest.mark.skipif(not find_spec("xprof") or BACKEND == "torch", reason="needs XProf's captures")
def test_a_capture_opens_in_the_profile_tab(browser, address, logs):
    """The older of two captures, since the Profile tab opens the newer by itself."""
    # Problems are not checked here: the Profile tab asks another host for its charts.
    with fenced_page(browser, address) as (page, _):
        tab = open_tab(page, address)
        choose(tab, "starved")
        tab.locator("#fit").select_option(label="1")
        expect(tab.get_by_role("cell", name="5 to 8")).to_be_visible()
        older, _ = sorted(logs.glob("*/gpuwatch/*starved/plugins/profile/*"))
        with page.context.expect_event(
            "response", lambda response: "/profile/data?" in response.url, timeout=60_000
        ) as loaded:
            tab.get_by_role("link", name="Open in the Profile tab").click()
        assert quote(older.name) in loaded.value.url
        assert loaded.value.ok


def test_an_empty_tab_picks_up_a_fit_and_follows_it_to_its_end(browser, tmp_path):
    with tensorboard(tmp_path) as address, fenced_page(browser, address) as (page, problems):
        tab = open_tab(page, address)
        expect(tab.locator("main")).to_contain_text("KERAS_GPUWATCH=1")
        header = tab.locator("header")
        with running_fit(tmp_path):
            expect(tab.locator(".status")).to_have_text("Running")
            tab.get_by_text("Versions and settings").click()
            expect(header).not_to_have_text(header.text_content())
            expect(tab.locator(".status")).to_have_text("Running")
        expect(header).to_contain_text(f"{load_report(tmp_path).steps:,} steps")
        expect(tab.locator(".status")).to_have_count(0)
        expect(tab.get_by_role("cell", name="backend")).to_be_visible()
        assert problems == []


def test_gpu_charts_follow_a_running_fit(browser, standin, tmp_path):  # noqa: F811
    standin.set({"utilization": 12})
    standin.pretend("GPU:0")
    with tensorboard(tmp_path) as address, fenced_page(browser, address) as (page, problems):
        tab = open_tab(page, address)
        figures = tab.get_by_role("img", name="Utilization").locator(".bands title")
        with running_fit(tmp_path, GPUMonitor(tmp_path, interval_s=0.1)):
            expect(figures.last).to_contain_text("GPU 0: 12%")
            standin.set({"utilization": 87})
            expect(figures.last).to_contain_text("GPU 0: 87%")
            expect(tab.locator("header")).to_contain_text(NAME)
            expect(tab.locator(".status")).to_have_text("Running")
        assert problems == []


def test_a_gpu_line_gives_figures_wherever_one_points(browser):
    with fenced_page(browser, "about:blank") as (page, _):
        page.set_content(page_html(load_report(H100 / "jax-tiny-model.json"), "run"))
        chart = page.get_by_role("img", name="Utilization")
        chart.scroll_into_view_if_needed()
        box = chart.bounding_box()
        for share in (0.15, 0.3, 0.5, 0.7, 0.9):
            point = [box["x"] + share * box["width"], box["y"] + box["height"] / 3]
            under = "([x, y]) => document.elementFromPoint(x, y).textContent"
            assert "GPU 0: " in page.evaluate(under, point)


def test_a_narrow_window_shows_whole_charts_and_tables(browser):
    cut = """() => [...document.querySelectorAll("svg, td, .scroll, .legend span")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth
            || (node.tagName !== "svg" && node.scrollWidth > node.clientWidth + 1))
        .map((node) => node.textContent)"""
    with fenced_page(browser, "about:blank", viewport={"width": 400, "height": 800}) as (page, _):
        page.set_content(page_html(load_report(H100 / "tf-transformer.json"), "run"))
        page.evaluate("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
        assert page.evaluate(cut) == []
        assert (
            page.locator(".legend span", has_text="GPU 0, in tensors").bounding_box()["height"] < 25
        )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_file_opens_alone_on_a_narrow_screen(browser, logs, tmp_path, scheme):
    file = tmp_path / "report.html"
    file.write_text(page_html(load_report(logs / "é &amp; co"), "run"))
    options = {"color_scheme": scheme, "viewport": {"width": 420, "height": 800}}
    with fenced_page(browser, file.as_uri(), **options) as (page, problems):
        page.goto(file.as_uri())
        expect(page.locator(".answer")).to_contain_text("starved for input")
        assert (brightness(page.locator(".answer"), "color") > 200) == (scheme == "dark")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        assert problems == []


def test_a_report_leaves_the_notebook_around_it_alone(browser, logs):
    notebook = "<h1>a</h1><p class=note>b</p><table><td>c</table><svg><text>d</text></svg>"
    styles = """() => [...document.querySelectorAll("body, #host *")].map((node) => {
        const style = getComputedStyle(node);
        return [...style].filter((name) => /color|font|margin|padding|fill/.test(name))
            .map((name) => style.getPropertyValue(name));
    })"""
    with fenced_page(browser, "about:blank") as (page, problems):
        page.set_content(f"<!DOCTYPE html><div id=host>{notebook}</div><div id=output></div>")
        before = page.evaluate(styles)
        output = load_report(logs / "twice")._repr_html_()
        page.locator("#output").evaluate("(node, html) => node.innerHTML = html", output)
        expect(page.get_by_role("img", name="Step time")).to_be_visible()
        assert page.evaluate(styles) == before
        assert problems == []
