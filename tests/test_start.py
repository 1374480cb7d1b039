"""What runs as Python starts needs only the standard library, so that any install will do."""

import json
import os
import pkgutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, sys
packages = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
print(json.dumps(sorted(name for name in packages if not name.startswith("_"))))
"""


@pytest.fixture
def python(tmp_path):
    """A Python whose other packages come onto the path after ours has started."""
    venv.create("top", symlinks=os.name != "nt")
    paths = {"base": tmp_path / "top", "platbase": tmp_path / "top"}
    packages = Path(sysconfig.get_path("purelib", vars=paths))
    (packages / "a_checkout.pth").write_text(f"{ROOT}\n")
    for name in ("keras_gpuwatch.pth", "keras_gpuwatch.start"):
        (packages / name).write_bytes((ROOT / name).read_bytes())
    (packages / "zz_base.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
    Path("train.py").write_text(SCRIPT)
    return Path(sysconfig.get_path("scripts", vars=paths), "python")


def run(*words, **variables):
    return subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True)


@pytest.mark.parametrize(("flag", "imported"), [("", []), ("1", ["keras_gpuwatch"])])
def test_the_flag_imports_no_other_package(python, flag, imported):
    done = run(python, "train.py", KERAS_GPUWATCH=flag)
    assert (json.loads(done.stdout), done.stderr) == (imported, "")


def test_try_runs_a_script_under_its_own_python_and_imports_no_other_package(python):
    done = run(python, "-m", "keras_gpuwatch", "try", "train.py")
    assert '["keras_gpuwatch"]' in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert done.returncode == 2  # the script has no fit


def test_a_script_that_is_not_there_is_named():
    done = run(sys.executable, "-m", "keras_gpuwatch", "verify", "trian.py")
    assert (done.returncode, done.stderr) == (2, "keras-gpuwatch: there is no file trian.py\n")


@pytest.mark.parametrize("flag", ["", "1"])
def test_the_entry_point_of_pep_829_follows_the_flag(monkeypatch, flag):
    started = []
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("KERAS_GPUWATCH", flag)
    monkeypatch.setattr("keras_gpuwatch.autoload.from_environment", lambda: started.append(True))
    pkgutil.resolve_name((ROOT / "keras_gpuwatch.start").read_text().splitlines()[-1])()
    assert bool(started) == bool(flag)
