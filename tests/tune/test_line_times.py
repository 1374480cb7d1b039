"""A loader's lines, timed under a tracer where watching could name only the function."""

import runpy
from pathlib import Path

from pytest import approx

from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.tune.live.line_times import seconds_by_line, with_lines

LOADER = """\
import time
def label():
    time.sleep(0.06)
def batch():
    quick = 1
    rows = [time.sleep(0.06) for _ in range(4)]
    return label()
"""


def test_a_whole_functions_cost_is_divided_among_its_lines_and_those_that_it_calls():
    Path("loader.py").write_text(LOADER)
    batch = runpy.run_path(str(Path("loader.py").resolve()))["batch"]
    function = SlowLine("loader.py", 4, "", 0.9, during="input", seconds=9.0, whole_function=True)
    of_callback = SlowLine("loader.py", 20, "plot()", 0.01, during="callback")
    rows, label, *_, last = lines = with_lines([function, of_callback], seconds_by_line([batch]))
    assert (rows.place, rows.function, label.place) == ("loader.py:6", "batch", "loader.py:3")
    assert rows.text.startswith("rows = [")
    assert (rows.share, rows.seconds) == (approx(0.72, abs=0.15), approx(7.2, abs=1.5))
    assert (last, any(line.whole_function for line in lines)) == (of_callback, False)
