"""Pages of the reports that 0.1.11 stored on an H100."""

import json
import re

import pytest

from keras_gpuwatch import load_report
from keras_gpuwatch.commands.cli import main
from tests.support.records import H100
from tests.support.viewing import Parsed


@pytest.fixture
def page(tmp_path):
    def export(name):
        assert main(["report", str(H100 / f"{name}.json"), "--html", f"{tmp_path}/a.html"]) == 0
        return (tmp_path / "a.html").read_text()

    return export


def test_a_fit_that_died_has_ended_early_and_no_all_clear(page):
    html = page("tf-out-of-memory")
    assert "<b>The fit ended early, after 30 steps. The reason was not recorded.</b>" in html
    assert "an unfinished step 25%" in html
    assert "between epochs" not in html
    assert "No findings" not in html
    assert '<header class="warning">' in html
    assert not load_report(H100 / "tf-out-of-memory.json").ended_early


@pytest.mark.parametrize(("name", "is_green"), [("jax-mnist", False), ("tf-transformer", True)])
def test_an_idle_gpu_is_not_green(page, name, is_green):
    assert ('<header class="good">' in page(name)) == is_green


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tf-strings-in-model", "The layers are text_vectorization and string_lookup."),
        ("tf-starved", "The findings as keras-gpuwatch 0.1.11 stored them"),
        ("tf-starved", "Memory, MiB (the card has 81,559)GPU 0, reserved, GPU 0, in tensors"),
        ("tf-transformer", "The shares count it, and a finding's gain does not."),
        ("jax-transformer", "Steps 40 to 51: profiled, or slowed by saving the capture"),
    ],
)
def test_the_page_explains(page, name, expected):
    assert expected in Parsed(page(name)).text


def test_a_peak_that_earlier_work_may_have_set_is_called_the_processs(page):
    path = H100 / "jax-tiny-model.json"
    for text in (Parsed(page("jax-tiny-model")).text, " ".join(str(load_report(path)).split())):
        assert "seen to take 0.99 MiB. The whole process's peak is 5,262 MiB" in text
        assert text.count("5,262") == 1


def test_a_peak_that_rose_during_the_fit_is_its_own(page):
    assert "Tensors peaked at 5,262 MiB" in page("jax-transformer")


def test_one_loss_has_one_share_on_the_page_and_in_the_terminal(page):
    today, _, stored = Parsed(page("tf-starved-auto")).text.partition("The findings as")
    assert "90% of each step" in stored
    for text in (today, str(load_report(H100 / "tf-starved-auto.json"))):
        text = " ".join(text.split())
        assert set(re.findall(r"(?:input|data|wait) (\d+)%", text)) == {"48"}
        assert "90%" not in text


def test_every_view_gives_todays_judgement_and_the_stored_one_stays_whole(page, capsys):
    path = str(H100 / "jax-tiny-model.json")
    for text in (Parsed(page("jax-tiny-model")).text, " ".join(str(load_report(path)).split())):
        assert text.index("The steps are so small") < text.index("verdict was compute_bound")
        assert "No findings" not in text
    capsys.readouterr()

    def printed(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (row,) = printed("report", path, "--all")
    assert (row["verdict"], row["first_finding"]) == ("overhead_bound", "small_steps")
    assert printed("compare", path, path)["after"]["verdict"] == "overhead_bound"
    stored = printed("report", path)
    assert (stored["verdict"], stored["findings"]) == ("compute_bound", [])
