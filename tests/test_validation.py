"""What the findings make of the time in and around validation."""

from pytest import approx
from test_findings import fit, ids
from test_ledger import Fit

from keras_gpuwatch.record.timing import CallbackTime, Recompiles, Validation

LENGTHS = Recompiles(20, ("axis 1 of input 0 (10 to 30)",), padding_ms=1.0)
RECOMPILING = Validation(runs=10, steps=200, recompile_s=8.0, recompiles=LENGTHS)


def test_the_validation_steps_recompiling_is_measured_within_validation():
    run = Fit(compiles_per_shape=True)
    for epoch in range(2):
        run.stopwatch.begin_epoch()
        run.step()
        run.stopwatch.begin_validation()
        for length in (10, 20, 30):
            run.step(compute=1 if epoch else 6, shape=(8, length))
        run.stopwatch.end_validation()
    report = run.report()
    validation = report.time_detail.validation
    assert (validation.recompiles.count, validation.recompile_s) == (2, approx(10))
    assert (report.time_s.validation, report.time_s.recompile) == approx((16, 0))


def test_validation_that_recompiles_needs_padding_and_not_fewer_runs():
    report = fit(time={"validation": 9.0}, detail={"validation": RECOMPILING})
    assert ids(report) == ["recompiling"]
    assert report.findings[0].fix.endswith("in the validation data.")
    assert report.findings[0].speedup == approx(19 / 11.2)


def test_padding_gains_in_training_and_in_validation():
    time, detail = {"validation": 9.0, "recompile": 12.0}, {"recompiles": LENGTHS}
    (finding,) = fit(time=time, detail={"validation": RECOMPILING, **detail}).findings
    assert "40 more times, for new input shapes, 20 of them in validation" in finding.summary
    assert finding.fix.endswith("in the validation data too.")
    assert finding.speedup == approx(31 / 12.2)


def test_validating_less_also_saves_the_callbacks_validation_hooks():
    plotter = CallbackTime("Plotter", 5.0, {"on_test_end": 4.0, "on_epoch_end": 1.0})
    detail = {"validation": Validation(runs=10, steps=200), "callbacks": (plotter,)}
    finding = fit(time={"validation": 15.0, "callbacks": 5.0}, detail=detail).findings[0]
    assert finding.evidence["validation_freq"] == 10
    assert finding.time_lost_s == approx(0.9 * 19)
