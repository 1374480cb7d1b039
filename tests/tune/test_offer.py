"""A patch is written only if it was verified to train the same, and surely ends the job sooner."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_gpuwatch.record.trials import Verification
from keras_gpuwatch.tune import offer
from keras_gpuwatch.tune.command import CommandFailed
from keras_gpuwatch.tune.patch.patch import Patch


def fixed(monkeypatch, training="identical", speedup=2.0, low=1.5, error=None):
    """Return the script after `--fix`, and the notes, given what verifying shows."""
    script = Path("train.py").resolve()
    script.write_bytes(b"old\n")
    patch = Patch({str(script): (b"old\n", b"new\n")}, ("Edit.",), ())
    verification = Verification(training, "The reason.", "", 10, 5, speedup, low, 3.0)

    def judge():
        if error:
            raise error
        return SimpleNamespace(is_admitted=verification.is_same)

    verifier = SimpleNamespace(
        judge=judge, time=lambda **_: None, verification=lambda: verification
    )
    monkeypatch.setattr(offer, "Verifier", lambda *_, **__: verifier)
    monkeypatch.setattr(offer, "patch_of", lambda *_: patch)
    made = offer.Offer()
    made.make(None, [], [], None, unsafe=False, seconds=1)
    made.write()
    return script.read_bytes(), " ".join(made.notes)


def test_a_verified_patch_is_written(monkeypatch):
    assert fixed(monkeypatch)[0] == b"new\n"


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        ({"training": "different"}, "not shown to train the same. The reason."),
        ({"training": "unknown"}, "not shown to train the same. The reason."),
        ({"low": 0.99}, "2.00x (0.99 to 3.00). Its timings varied too much"),
        ({"low": 0.99, "speedup": 1.01}, "1.01x (0.99 to 3.00), which shows no gain"),
        ({"error": CommandFailed("the edited script failed.", "KeyError")}, "failed. KeyError"),
    ],
)
def test_a_patch_that_verifying_rejects_is_not_written(outcome, words, monkeypatch):
    script, notes = fixed(monkeypatch, **outcome)
    assert (script, words in notes) == (b"old\n", True)
