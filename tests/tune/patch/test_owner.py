"""Writing a patch leaves a script with its owner."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_gpuwatch.tune.patch.patch import write
from tests.tune.contain.running import IS_ROOT


@pytest.mark.skipif(not IS_ROOT, reason="only root can write as one user for another")
def test_root_does_not_take_over_a_users_script():
    script = Path("train.py").resolve()
    script.write_bytes(b"old")
    script.chmod(0o750)
    os.chown(script, 1000, 1001)
    (backup,) = write(SimpleNamespace(files={str(script): (b"old", b"new")}), lambda path: False)
    assert (script.read_bytes(), Path(backup).read_bytes()) == (b"new", b"old")
    for status in (script.stat(), os.stat(backup)):
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1000, 1001, 0o750)
