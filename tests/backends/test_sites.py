"""The user's own call is the one to name, and the settings files that were read are known."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.stack import script_env

LIBRARY = """
import sys
from keras_gpuwatch.backends import sites

def fit():
    frame = sys._getframe()
    return sites.source_of(frame), sites.sites_of(frame, None, {})

def search(*args, **kwargs):
    return fit()

def score(x):
    return fit()
"""
SCRIPT = """\
import os, sys
from keras_gpuwatch.backends import sites
sites.note_sites()
sys.path.append(os.path.abspath("site-packages"))
import tuner
open("out.json", "w").close(), open("conf.yaml").close()
x = 1
for source, found in (tuner.search(x, epochs=2), tuner.score(x)):
    print(source.place, source.library, source.passes_arguments, source.data, found.fit.name)
print(*(os.path.basename(path) for path in found.files if path.startswith(os.getcwd())))
"""


def test_a_librarys_fit_is_placed_at_the_users_call():
    Path("site-packages").mkdir()
    for name, text in {"site-packages/tuner.py": LIBRARY, "a.py": SCRIPT, "conf.yaml": ""}.items():
        Path(name).write_text(text)
    command = [sys.executable, os.path.abspath("a.py")]
    done = subprocess.run(command, env=script_env(), capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "a.py:8 tuner True x search",
        "a.py:8 tuner False None score",
        "a.py conf.yaml",
    ], done.stderr
