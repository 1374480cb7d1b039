"""Pages of the reports that 0.1.11 stored on an H100."""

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
    assert "<h1>The fit ended early, after 30 steps.</h1>" in html
    assert '<header class="warning">' in html
    assert not load_report(H100 / "tf-out-of-memory.json").ended_early


@pytest.mark.parametrize(("name", "is_green"), [("jax-mnist", False), ("tf-transformer", True)])
def test_an_idle_gpu_is_not_green(page, name, is_green):
    assert ('<header class="good">' in page(name)) == is_green


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tf-strings-in-model", "The layers are text_vectorization and string_lookup."),
        ("tf-starved", "These findings are keras-gpuwatch 0.1.11's."),
        ("tf-starved", "Memory, MiB (the card has 81,559)GPU 0, reservedGPU 0, in tensors"),
        ("tf-transformer", "First compilation is paid once, and is left out of the verdict."),
        ("jax-transformer", "Steps 40 to 51: profiled, or slowed by saving the capture"),
    ],
)
def test_the_page_explains(page, name, expected):
    assert expected in Parsed(page(name)).text
