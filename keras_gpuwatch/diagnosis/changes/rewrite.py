"""A slow line that only its author can rewrite. Workers would only spread its cost."""

import re

from keras_gpuwatch.diagnosis.changes.advice import Advice
from keras_gpuwatch.diagnosis.facts import at, then_verify, working_s
from keras_gpuwatch.diagnosis.input_stats import InputStats
from keras_gpuwatch.diagnosis.thresholds import HEAVY_READ_MIB_PER_S

_PANDAS_INDEXING = re.compile(r"\.(i?loc|i?at)\[|\.iterrows\(")
_MOST_OF_THE_WAIT = 0.5


def slow_indexing(stats: InputStats) -> Advice | None:
    """Advise a rewrite if most of the loader's time is on lines that index pandas."""
    report = stats.report
    if report.look and report.look.at(stats.data).decoding:
        return None
    own = [line for line in report.slow_lines if line.callback is None]
    indexing = [line for line in own if _PANDAS_INDEXING.search(line.text)]
    share = sum(line.share for line in indexing)
    reads = stats.load and (stats.load.file_read_mib_per_s or 0.0) >= HEAVY_READ_MIB_PER_S
    if reads or share <= _MOST_OF_THE_WAIT * sum(line.share for line in own):
        return None
    spared = min(sum(line.seconds or 0.0 for line in indexing) / working_s(report), 0.99)
    code = indexing[0].text.replace("`", "'")
    gain = f"{1 / (1 - spared):.1f}x"
    if stats.is_gil_bound:  # it slows the steps too, by more than can be seen
        gain = f"at least {gain}"
    text = (
        f"Rewrite `{code:.90}`{at(indexing[0].place)}, since pandas is slow to index. Call "
        "`.to_numpy()` on the columns once, when the loader is made, and index those arrays. "
        f"If that indexing took no time, the fit would be {gain} as fast."
    )
    return Advice(then_verify(report, text), settings={"remedy": "rewrite"})
