import json
from pathlib import Path

import pytest

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.devices import Devices, LayerPlacement, Placement
from keras_gpuwatch.record.inputs import Inputs, Loader
from keras_gpuwatch.record.model import Memory
from keras_gpuwatch.record.report import Environment, EpochLoss, Finding, Settings
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.record.timing import FitSeconds, StepMs
from tests.support.records import H100
from tests.support.viewing import HOSTILE, Parsed, made_report, store


def compare(max_slowdown=None, as_json=False, before=None, **after):
    store("before", before or made_report())
    store("after", made_report(fit_id="after/1", **after))
    limit = [] if max_slowdown is None else [f"--max-slowdown={max_slowdown}"]
    return main(["compare", "before", "after", *limit, *(["--json"] if as_json else [])])


def rows(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def said(capsys):
    return " ".join(rows(capsys))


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
    assert "Samples per second 800 400 -400" in lines
    assert "compute 9.00 ms 49.0 ms +40.0 ms" in lines
    assert "input wait 30.0 ms 30.0 ms" in lines
    assert "New `eager_step`: Eager." in lines
    assert "Gone `serial_loader`: One at a time." in lines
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
    assert ("Gate FAILED" if status else "Gate Passed") in said(capsys)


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
    notes = said(capsys)
    assert all(part in notes for part in ("incomplete", "too few steps", "differ in length"))
    main(["compare", "before", "before"])
    assert "the same fit" in said(capsys)


def test_names_cannot_act_on_the_terminal(capsys):
    compare(model_name=HOSTILE, findings=(Finding("x", "info", f"{HOSTILE}\nPassed", ""),))
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "\nPassed" not in output


def test_the_page_has_both_fits_and_no_script(tmp_path, capsys):
    store("before", made_report(input_wait_is_lower_bound=True, model_name=HOSTILE))
    store("after", made_report(fit_id="after/1", **UPGRADE))
    assert main(["compare", "before", "after", "--html", str(tmp_path / "both.html")]) == 0
    assert rows(capsys)[-1].endswith("before against after")
    page = Parsed((tmp_path / "both.html").read_text())
    assert "Samples per second800400-400" in page.text
    assert "The input wait before is at least that" in page.text
    assert not page.tags & {"script", "img"}


QUICK = {"time_s": FitSeconds(1.85, compile=0.8), "samples_per_s": 665.0}
WITH_CALLBACK = {"time_s": FitSeconds(10.6, compile=0.8, callbacks=8.75)}


def set_up(**settings):
    return Environment(settings=Settings("tensorflow", **{"batch_size": 32, **settings}))


def test_the_whole_fit_comes_first_though_the_steps_are_noisy(capsys):
    assert compare(before=made_report(**WITH_CALLBACK), **QUICK) == 0
    assert rows(capsys)[1] == "Verdict The whole fit is 5.7x as fast: from 10.6 s to 1.85 s."


def test_the_gate_fails_a_fit_that_lost_its_time_outside_the_steps(capsys):
    assert compare(10, before=made_report(**QUICK), **WITH_CALLBACK) == 1
    text = said(capsys)
    assert "Verdict The whole fit takes 5.7x as long" in text
    assert "FAILED: samples per second fell by 89.3% over the whole fit" in text


@pytest.mark.parametrize(
    "after",
    [
        {"time_s": FitSeconds(21.05, compile=20.0)},
        {"time_s": FitSeconds(11.3, compile=0.8), "steps": 1000},
    ],
    ids=["longer compiling", "more steps"],
)
def test_the_gate_goes_by_the_time_per_sample_without_first_compilation(after):
    assert compare(1, before=made_report(**QUICK), **after) == 0


def test_a_fit_that_never_trained_cannot_pass(capsys):
    assert compare(10, steps=0, complete=False) == 2
    assert "'after' has no finished step" in capsys.readouterr().err


def test_different_jobs_are_said_first_and_get_no_gain(capsys):
    paths = [str(H100 / f"{name}.json") for name in ("tf-lstm-dropout", "jax-mnist")]
    assert main(["compare", *paths]) == 0
    lines = rows(capsys)
    assert lines[1].startswith("Verdict These are different jobs")
    assert "LSTM" in lines[2]
    assert not any("x as fast" in line or line.startswith("Gone") for line in lines)


def with_model(*layers, omitted=0, trained_mib=0.5, **changes):
    listed = tuple(LayerPlacement(kind.lower(), kind, size, ("CPU:0",)) for kind, size in layers)
    return {
        "devices": Devices("Training on CPU", Placement(False, 0.0, listed, omitted)),
        "memory": Memory(gradients_mib=trained_mib),
        "environment": set_up(weight_tensors=4),
        **changes,
    }


def loop(place, shape, **changes):
    inputs = Inputs(batch_shapes=(shape,))
    return {"devices": Devices(), "source": Source(place), "inputs": inputs, **changes}


@pytest.mark.parametrize(
    ("before", "after", "sign"),
    [
        (
            with_model(("Conv2D", 9000), omitted=400, trained_mib=48.0),
            with_model(("Dense", 300), ("Dense", 20)),
            "over 9,000 parameters (Conv2D), and the other 320",
        ),
        (loop("a.py:3", (32, 8)), loop("a.py:3", (32, 28, 28)), "batches of shape (32, 8)"),
        (loop("a.py:3", (32, 8)), loop("b.py:9", (32, 8), steps=40), "no model in common"),
    ],
    ids=["a model too large to list", "loops on other data", "unrelated loops"],
)
def test_jobs_differ_though_their_models_are_not_listed_whole(before, after, sign, capsys):
    compare(before=made_report(**before), **after, time_s=FitSeconds(0.3))
    text = said(capsys)
    assert "These are different jobs" in text and sign in text
    assert "as fast" not in text


def test_an_edited_loop_is_the_same_job(capsys):
    edited = loop("a.py:5", (32, 8), time_s=FitSeconds(2.5))
    compare(before=made_report(**loop("a.py:3", (32, 8))), **edited)
    assert "The whole fit is 2.0x as fast" in said(capsys)


def test_a_fit_and_its_frozen_layers_fix_are_one_job(capsys):
    whole = made_report(**with_model(("Functional", 2_000_000), ("Dense", 130)))
    compare(before=whole, **with_model(("Dense", 130), time_s=FitSeconds(0.5)))
    text = said(capsys)
    assert "The whole fit is 10x as fast" in text
    assert "had 2,000,130 parameters (Functional, Dense), and now has 130" in text
    assert "only frozen layers differ" in text


def test_the_same_model_on_another_backend_is_the_same_job(capsys):
    main(["compare", *(str(H100 / f"{name}-mnist.json") for name in ("tf", "jax")), "--json"])
    assert json.loads(capsys.readouterr().out)["different_jobs"] is None


def test_another_batch_size_is_judged_by_the_totals(capsys):
    """Two epochs of 1,600 samples, whose last batch of 256 is short."""
    after = {"steps": 14, "environment": set_up(batch_size=256), "time_s": FitSeconds(2.5)}
    assert compare(as_json=True, **after) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["whole_speedup"], result["training"]) == (2.0, "different")
    (note,) = result["notes"]
    assert "the totals are the fair measure" in note


def test_a_short_last_batch_in_an_execution_is_no_other_batch_size(capsys):
    for batch_size, training in ((31, "unknown"), (16, "different")):
        compare(as_json=True, environment=set_up(batch_size=batch_size, steps_per_execution=19))
        assert json.loads(capsys.readouterr().out)["training"] == training


def trained(*losses, seed=1, **changes):
    epochs = tuple(
        EpochLoss(number, loss, diverged=loss is None) for number, loss in enumerate(losses, 1)
    )
    return made_report(losses=epochs, environment=set_up(seed=seed), **changes)


@pytest.mark.parametrize(
    ("before", "after", "training", "why"),
    [
        (trained(2.0, 1.0), trained(2.00001, 1.00002), "identical", "the same losses"),
        (trained(2.0, 1.0), trained(2.0, 0.5), "different", "epoch 2's `loss` is 0.5"),
        (trained(*[1.0] * 20), trained(*[1.0] * 19, 0.9), "different", "epoch 20's"),
        (trained(2.0, 1.0), trained(2.0, None), "different", "no longer finite"),
        (trained(2.0, 1.0), trained(2.0, 1.0, steps=90), "different", "90 steps"),
        (trained(2.0, 1.0), trained(2.01, 1.02), "unknown", "other random draws"),
        (trained(2.0), trained(1.0, inputs=Inputs(Loader(workers=4))), "unknown", "another order"),
        (trained(2.0, seed=None), trained(1.0, seed=None), "unknown", "set_random_seed"),
        (trained(2.0), trained(1.0, seed=2), "unknown", "one seed"),
        (trained(2.0), trained(2.0, complete=False), "unknown", "did not finish"),
        (trained(), trained(2.0), "unknown", "no losses"),
    ],
)
def test_training_is_judged_from_what_the_reports_hold(before, after, training, why, capsys):
    store("before", before)
    store("after", after)
    main(["compare", "before", "after", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["training"] == training
    assert why in result["why"]


@pytest.mark.parametrize(
    ("paths", "title"),
    [
        (["dir/a.json", "dir/b.json"], "dir/a.json against dir/b.json"),
        (["a/run/report-0001.json", "b/run/report-0001.json"], "0001.json against b/run/report"),
    ],
)
def test_the_two_sides_have_two_names(paths, title):
    for path in map(Path, paths):
        store(path.parent, made_report()).replace(path)
    assert main(["compare", *paths, "--html", "both.html"]) == 0
    assert title in Path("both.html").read_text()
