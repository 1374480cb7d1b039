import json

import pytest

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.report import Environment, Finding, Settings
from keras_gpuwatch.record.timing import StepMs
from tests.support.viewing import HOSTILE, Parsed, made_report, store


def compare(max_slowdown=None, as_json=False, before=None, **after):
    store("before", before or made_report())
    store("after", made_report(fit_id="after/1", **after))
    limit = [] if max_slowdown is None else [f"--max-slowdown={max_slowdown}"]
    return main(["compare", "before", "after", *limit, *(["--json"] if as_json else [])])


def rows(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


UPGRADE = {
    "samples_per_s": 400.0,
    "step_ms": StepMs(80.0, 30.0, 49.0, 1.0),
    "findings": (made_report().findings[0], Finding("eager_step", "warning", "Eager.", "")),
    "environment": Environment(
        {"keras": "3.16.0"}, Settings("tensorflow", batch_size=32, eager=True)
    ),
}


def test_slower_since_the_upgrade(capsys):
    assert compare(**UPGRADE) == 0
    lines = rows(capsys)
    assert lines[0] == "Throughput fell by 50.0%."
    assert "compute 9.00 ms 49.0 ms +40.0 ms" in lines
    assert "input wait 30.0 ms 30.0 ms" in lines
    assert lines[lines.index("New:") + 1] == "eager_step: Eager."
    assert lines[lines.index("Gone:") + 1].startswith("serial_loader")
    assert "keras: 3.12.0 -> 3.16.0" in lines
    assert "eager: unavailable -> True" in lines
    assert not any("batch_size" in line for line in lines)


def test_json_holds_the_same(capsys):
    assert compare(10, as_json=True, **UPGRADE) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["speedup"], result["slowdown_pct"], result["passed"]) == (0.5, 50, False)
    assert result["after"]["step_ms"]["compute"] == 49
    assert [finding["id"] for finding in result["findings"]["came"]] == ["eager_step"]
    assert result["versions"] == {"keras": {"before": "3.12.0", "after": "3.16.0"}}


@pytest.mark.parametrize(
    ("samples_per_s", "limit", "status"),
    [(760, 5, 0), (759, 5, 1), (799, 0, 1), (800, 0, 0), (8000, 0, 0), (0, 99, 1)],
)
def test_the_gate(samples_per_s, limit, status, capsys):
    assert compare(limit, samples_per_s=samples_per_s) == status
    assert rows(capsys)[-1].startswith("FAILED" if status else "Passed")


def test_a_gate_that_cannot_be_judged_does_not_pass(capsys):
    assert compare(samples_per_s=None) == 0
    assert "Samples per second 800 unavailable" in rows(capsys)
    assert compare(5, samples_per_s=None) == 2
    assert "'after' has no throughput" in capsys.readouterr().err
    assert compare(5, before=made_report(samples_per_s=None)) == 2
    assert "'before' has no throughput" in capsys.readouterr().err


@pytest.mark.parametrize("limit", [-1, float("nan"), float("inf")])
def test_a_limit_that_is_no_percentage_is_refused(limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare(limit)
    assert "not a percentage" in capsys.readouterr().err


def test_an_unreadable_report_is_an_error(capsys):
    store("before", made_report()).write_text('{"format_version": 1, "fit')
    assert main(["compare", "before", "before"]) == 2
    assert "truncated" in capsys.readouterr().err


def test_an_unfair_comparison_says_so(capsys):
    compare(complete=False, steps=5, verdict="too_short")
    notes = " ".join(line for line in rows(capsys) if line.startswith("Note"))
    assert all(part in notes for part in ("incomplete", "too few steps", "differ in length"))
    main(["compare", "before", "before"])
    assert "the same fit" in rows(capsys)[-1]


def test_names_cannot_act_on_the_terminal(capsys):
    compare(model_name=HOSTILE, findings=(Finding("x", "info", f"{HOSTILE}\nPassed", ""),))
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "\nPassed" not in output


def test_the_page_has_both_fits_and_no_script(tmp_path, capsys):
    store("before", made_report(input_wait_is_lower_bound=True, model_name=HOSTILE))
    store("after", made_report(fit_id="after/1", **UPGRADE))
    assert main(["compare", "before", "after", "--html", str(tmp_path / "both.html")]) == 0
    assert rows(capsys)[-1].endswith("before, fit 1 against after, fit 1")
    page = Parsed((tmp_path / "both.html").read_text())
    assert "Throughput fell by 50.0%." in page.text
    assert "The input wait before is at least that" in page.text
    assert not page.tags & {"script", "img"}
