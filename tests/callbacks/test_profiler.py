import json
from pathlib import Path

import pytest

from keras_gpuwatch import GPUWatch
from tests.support.fits import someone_elses_profiler, watched
from tests.support.stack import BACKEND, Batches, small_model

pytestmark = pytest.mark.fit


def xprof_page(capture, tool):
    convert = pytest.importorskip("xprof.convert.raw_to_tool_data")
    paths = [str(path) for path in Path(capture.path).glob("*.xplane.pb")]
    return json.loads(convert.xspace_to_tool_data(paths, tool, {})[0])


def test_ranges_count_across_epochs_and_never_overwrite():
    model, watch = small_model(), GPUWatch(profile_steps="2-3, 4, 7-9, 11-50")
    captures = watched(Batches(6), model, watch=watch, epochs=2).captures
    assert [(c.first_step, c.last_step) for c in captures] == [(2, 3), (4, 4), (7, 9), (11, 12)]
    captures += watched(Batches(2), model, watch=watch).captures
    assert len({capture.path for capture in captures}) == 5
    pattern = "*.json" if BACKEND == "torch" else "*.xplane.pb"
    assert all(next(Path(capture.path).glob(pattern)).stat().st_size for capture in captures)


def test_the_capture_holds_its_steps_and_their_input_share():
    report = watched(Batches(20, 0.05), watch=GPUWatch(profile_steps=(10, 14)))
    assert report.time_detail.steady_steps <= 14
    (capture,) = report.captures
    if BACKEND == "torch":
        events = json.loads(next(Path(capture.path).glob("*.trace.json")).read_text())[
            "traceEvents"
        ]
        names = {event["name"] for event in events}
        assert {f"ProfilerStep#{step}" for step in range(10, 15)} <= names
        assert any(name.startswith("aten::") for name in names)
        return
    table = next(t for t in xprof_page(capture, "input_pipeline_analyzer") if t.get("rows"))
    columns = [column["id"] for column in table["cols"]]
    rows = [dict(zip(columns, (c["v"] for c in row["c"]), strict=False)) for row in table["rows"]]
    assert 3 <= len(rows) <= 5
    assert {int(str(row["stepnum"]).split()[-1]) for row in rows} <= set(range(10, 15))
    if BACKEND == "tensorflow":
        input_ms = sum(row["infeedTimeMs"] for row in rows) / len(rows)
        assert input_ms / float(table["p"]["steptime_ms_average"]) == pytest.approx(
            report.input_wait_share, abs=0.2
        )
        assert report.devices.host_ops


def test_a_busy_profiler_is_left_alone(caplog):
    with someone_elses_profiler():
        report = watched(Batches(6), watch=GPUWatch(profile_steps="2-3, 5-5"))
    assert (report.steps, report.captures) == (6, ())
    assert sum("another profiler is running" in message for message in caplog.messages) == 1


@pytest.mark.skipif(BACKEND == "torch", reason="the Profile tab cannot read its traces")
def test_the_steps_of_one_execution_are_told_apart():
    model = small_model(steps_per_execution=4)
    (capture,) = watched(Batches(24, 0.03), model, watch=GPUWatch(profile_steps="10-18")).captures
    assert (capture.first_step, capture.last_step, capture.steps) == (9, 20, 12)
    assert capture.step_ms == pytest.approx(33, abs=15)
    table = next(t for t in xprof_page(capture, "input_pipeline_analyzer") if t.get("rows"))
    assert float(table["p"]["steptime_ms_average"]) == pytest.approx(capture.step_ms, rel=0.3)
