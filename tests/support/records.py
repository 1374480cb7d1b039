"""Constructed records to diagnose, and the stored ones from an H100."""

from dataclasses import replace
from pathlib import Path

from keras_gpuwatch import Report, load_report
from keras_gpuwatch.diagnosis.diagnose import diagnose
from keras_gpuwatch.record.devices import Devices, Gpu, Placement, Stat
from keras_gpuwatch.record.inputs import Inputs, Load, Loader, Stage
from keras_gpuwatch.record.report import Environment, Settings
from keras_gpuwatch.record.timing import FitSeconds, StepMs, TimeDetail

H100 = Path(__file__).parents[1] / "fixtures" / "h100"
IDLE = Load(cores=8, process_cores=0.3, busy_cores=0.3, loader_gil_share=0.0, loader_cores=0.1)
PYTHON = Loader("PyDataset", "Photos", workers=0, overlapped=True, place="train.py:7")
DECODE = Stage("Map", name="decode", function="load", ops=("DecodeJpeg",), place="train.py:12")
PIPELINE = Loader("tf.data", overlapped=True, stages=(DECODE, Stage("Batch", size=10)))


def fit(
    wait=0.0, compute=10.0, loader=PYTHON, load=IDLE, slow=None, time=(), detail=(), **settings
):
    """A fit of 1,000 steps in 10 epochs, so that a ms per step is a second of the fit."""
    parts = {"input_wait": wait, "compute": compute, **dict(time)}
    detail = {"epochs": 10, "fetch_ms": wait, "first_epoch_wait_s": wait / 10, **dict(detail)}
    return diagnose(
        Report(
            "id",
            "now",
            complete=True,
            steps=1000,
            step_ms=StepMs(wait + compute, wait, compute, 0.0),
            input_wait_share=wait / (wait + compute),
            time_s=FitSeconds(total=sum(parts.values()), **parts),
            time_detail=TimeDetail(steady_steps=999, **detail),
            inputs=Inputs(loader, load, slow),
            environment=Environment(settings=Settings(**{"backend": "tensorflow", **settings})),
        )
    )


def changed(report, **changes):
    return diagnose(replace(report, **changes))


def with_batches(report, mib, dtype="float32"):
    return changed(report, inputs=replace(report.inputs, batch_mib=mib, batch_dtype=dtype))


def on_a_cpu(report, **devices):
    return changed(report, devices=Devices(placement=Placement(on_gpu=False), **devices))


def on_a_gpu(report, busy_pct, **devices):
    readings = {"utilization_pct": Stat(busy_pct, busy_pct, busy_pct, 10)}
    gpus = (Gpu(0, "Card", "GPU-0", True, readings=readings),)
    return changed(report, devices=Devices(None, Placement(True, 100.0), gpus, **devices))


def on_the_h100(name):
    """What was measured there, diagnosed by today's rules."""
    return diagnose(load_report(H100 / f"{name}.json"))


def ids(report):
    return [finding.id for finding in report.findings]


def found(report, finding_id):
    assert finding_id in ids(report)
    return report.findings[ids(report).index(finding_id)]
