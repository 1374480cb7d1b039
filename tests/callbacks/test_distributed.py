import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keras_gpuwatch import load_report
from tests.support.distributed_job import DELAY_S
from tests.support.stack import BACKEND, KERAS2, scalars, script_env

pytestmark = pytest.mark.fit


# The frameworks' servers listen on every interface, so give them a network with only loopback.
ISOLATED = ["unshare", "--net", "--map-root-user"]


@pytest.mark.skipif(BACKEND == "tensorflow" and not KERAS2, reason="Keras 3's fit fails there")
def test_the_worker_with_the_slow_loader_is_named(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a private network namespace")
    script = Path(__file__).parents[1] / "support" / "distributed_job.py"
    env = script_env(CUDA_VISIBLE_DEVICES="-1")  # two workers cannot share a GPU
    subprocess.run([*ISOLATED, sys.executable, script], env=env, check=True)
    chief_said, other_said = (Path(f"{rank}.txt").read_text("utf-8") for rank in range(2))
    assert "== keras-gpuwatch" in chief_said
    assert "keras-gpuwatch:" not in other_said

    (run,) = (tmp_path / "logs" / "gpuwatch").iterdir()
    assert sorted(path.name for path in run.iterdir()) == ["worker-0", "worker-1"]
    assert all(scalars(path)["step_time/total_ms"] for path in run.iterdir())
    report = load_report("logs")
    fast, slow = (worker.step_ms for worker in report.workers)
    third_ms = 1000 * DELAY_S / 3
    assert fast.compute > third_ms > fast.input_wait
    assert slow.input_wait > third_ms
    straggler = report.findings[0]
    assert straggler.id == "straggler"
    assert (straggler.evidence["worker"], straggler.evidence["cause"]) == (1, "input_wait")
