"""A watched program has the same weights, history, output, exception and exit status."""

import subprocess
import sys

import pytest

from tests.support import paired_programs
from tests.support.stack import script_env

pytestmark = [pytest.mark.fit, pytest.mark.skipif(sys.platform == "win32", reason="uses alarms")]
WAYS = {"unwatched": {}, "flag": {"KERAS_GPUWATCH": "1"}, "callback": {}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each way's exit status, what each program printed, and the folder that it ran in."""
    folders = {way: tmp_path_factory.mktemp(way) for way in WAYS}
    started = {
        way: subprocess.Popen(
            [sys.executable, "-m", paired_programs.__name__, way],
            cwd=folders[way],
            env=script_env(OMP_NUM_THREADS="1", **variables),  # or torch's idle threads spin
            stdout=subprocess.PIPE,
            text=True,
        )
        for way, variables in WAYS.items()
    }
    results = {}
    for way, process in started.items():
        first, *parts = process.communicate(timeout=500)[0].split("## ")
        assert first == ""
        results[way] = process.returncode, dict(p.split("\n", 1) for p in parts), folders[way]
    return results


@pytest.mark.parametrize("way", ["flag", "callback"])
@pytest.mark.parametrize("name", paired_programs.PROGRAMS)
def test_the_same_program(runs, name, way):
    unwatched = runs["unwatched"][1][name]
    assert runs[way][1][name] == unwatched
    assert ("raised" in unwatched) == (name in ("a_time_limit", "wrong_data"))


def test_the_same_exit_status_and_the_watched_ones_were_watched(runs):
    assert [status for status, _, _ in runs.values()] == [3, 3, 3]
    reports = [len(list(folder.rglob("report-*.json"))) for _, _, folder in runs.values()]
    assert reports[0] == 0
    assert min(reports[1:]) >= 10
