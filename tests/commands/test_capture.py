"""`keras-gpuwatch capture`, and what we save for the Profile tab, on captures from an H100."""

import functools
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.report import Capture, Worker
from keras_gpuwatch.store.capture import MAX_FILE_MIB, Reading
from keras_gpuwatch.store.folder import RunFolder
from tests.support.records import H100


@functools.cache
def stored(name):
    return gzip.decompress((H100 / f"{name}.xplane.pb.gz").read_bytes())


def unpacked(name):
    file = Path(name, "host.xplane.pb")
    file.parent.mkdir()
    file.write_bytes(stored(name))
    return file


def read(path, capsys):
    assert main(["capture", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def overview(folder):
    convert = pytest.importorskip("xprof.convert.raw_to_tool_data")
    paths = [str(path) for path in Path(folder).glob("*.xplane.pb")]
    tables = json.loads(convert.xspace_to_tool_data(paths, "overview_page", {})[0])
    return {key: value for table in tables for key, value in table.get("p", {}).items()}


@pytest.mark.parametrize("name", ["tf-starved", "tf-starved-auto"])
def test_a_starved_capture(name, capsys):
    figures = read(unpacked(name).parent, capsys)
    assert figures["input_wait_share"] == approx(0.9, abs=0.05)
    assert figures["step_ms"] == approx(110, rel=0.1)
    assert figures["gpu_busy_share"] < 0.15


@pytest.mark.parametrize("name", ["tf-transformer", "jax-transformer"])
def test_a_fed_capture_and_its_costliest_layer(name, capsys):
    figures = read(unpacked(name), capsys)
    assert (figures["input_wait_share"] or 0) < 0.05
    assert figures["gpu_busy_share"] > 0.8
    rows = figures["layer_times"]
    assert "expand2" in [row["name"] for row in rows[:2]]
    total_ms = sum(row["forward_ms"] + row["backward_ms"] for row in rows)
    assert total_ms == approx(figures["step_ms"], rel=0.1)


def test_what_a_capture_cannot_tell_is_unavailable(capsys):
    assert main(["capture", str(unpacked("jax-transformer"))]) == 0
    assert "Input wait, of a step unavailable" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("name", "starved"), [("tf-starved", True), ("tf-transformer", False)])
def test_the_profile_tab_agrees_on_what_we_save(name, starved, capsys):
    file, folder = unpacked(name), RunFolder("logs", "model", Worker())
    reading, number = Reading(file), folder.open().number
    capture = Capture(10, 14, str(file.parent), **reading.figures())
    saved = folder.save_capture(capture, number, reading.for_profile_tab(10))
    shown = overview(saved.path)
    assert float(shown["steptime_ms_average"]) == approx(reading.step_ms, rel=0.02)
    assert ("HIGHLY input-bound" if starved else "NOT input-bound") in str(shown.values())
    assert saved.path > saved.original_path  # that tab opens the last name
    assert Path(saved.original_path, file.name).read_bytes() == stored(name)
    again = read(saved.path, capsys)
    assert again["input_wait_share"] == approx(reading.input_wait_share, abs=0.01)
    assert again["gpu_busy_share"] == approx(reading.gpu_busy_share, abs=0.01)


def test_the_compiled_step_is_no_op_on_the_host():
    assert not any("step" in op.name for op in Reading(unpacked("tf-transformer")).host_ops())
    strings = Reading(unpacked("tf-strings-in-model")).host_ops()
    assert any("String" in op.name or "Regex" in op.name for op in strings)


@pytest.mark.parametrize("fault", ["missing", "no capture", "empty", "cut", "text", "huge"])
def test_a_bad_file_gets_one_line(fault, capsys):
    file = Path("host.xplane.pb")
    content = {"empty": b"", "cut": stored("tf-starved")[:50_000], "text": b"{}\n", "huge": b""}
    if fault in content:
        with file.open("wb") as stream:
            stream.write(content[fault])
            stream.truncate((MAX_FILE_MIB << 20) + 1 if fault == "huge" else None)
    assert main(["capture", "." if fault == "no capture" else file.name]) == 2
    written, (line,) = (text.splitlines() for text in capsys.readouterr())
    assert (written, "limit" in line) == ([], fault == "huge")


def test_reading_needs_no_framework():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['keras', 'tensorflow', 'jax', 'xprof']));"
        "from keras_gpuwatch.commands.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "capture", unpacked("jax-transformer")]
    assert "expand2" in subprocess.check_output(command, text=True)
