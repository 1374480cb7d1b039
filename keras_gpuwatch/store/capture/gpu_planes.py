"""Reads the GPUs' part of an `.xplane.pb` capture."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.record.origins import Origin
from keras_gpuwatch.store.capture import schema
from keras_gpuwatch.store.capture.programs import Programs
from keras_gpuwatch.store.capture.trace import Card, Op, Span, length, merged

NAME = "/device:GPU:"
SHOWN_NAME = "/device:CUSTOM:GPU:"

_STREAM = "Stream #"  # older TensorFlow adds lines that show the same time by op, scope and step
_FRAMEWORK_OP = re.compile(r"([^:\s#]+):((?:_Fused|_Mkl|[A-Za-z])\w*)")  # and no "_Send"
_LONGEST_NAME = 60  # of a kernel


def find(space: Any) -> list[Any]:
    """Return the planes that belong to GPUs."""
    return [plane for plane in space.planes if plane.name.startswith((NAME, SHOWN_NAME))]


def busiest_first(space: Any) -> list[tuple[Card, Any]]:
    """Return the cards that ran kernels, and not just copies, each with its plane."""
    cards = []
    for plane in find(space):
        work = [event[:3] for event in _events(plane, _STREAM)]
        if kernels := sum(not name.startswith(("Memcpy", "Memset")) for name, _, _ in work):
            busy_ms = length(merged(event[1:] for event in work))
            cards.append((Card(int(plane.name.split(":")[-1].split()[0]), kernels, busy_ms), plane))
    return sorted(cards, key=lambda pair: -pair[0].busy_ms)


def steps(plane: Any) -> list[Span]:
    """Return the steps as the profiler marked them on the GPU."""
    return merged(event[1:3] for event in _events(plane, "Steps"))


def kernels(plane: Any, programs: Programs, launches: dict[int, float], until: float) -> list[Op]:
    """Return a card's work before `until`, each op with its scope and the time of its launch."""
    stats_of = schema.stats_reader(plane)
    ops = []
    graphs: dict[tuple[Any, Any], list[Op]] = collections.defaultdict(list)
    for name, start, end, raw in _events(plane, _STREAM, until):
        stats = stats_of(raw)
        launch = stats.get("correlation_id", 0)
        instruction = str(stats.get("hlo_op", ""))
        program = programs.named(str(stats.get("hlo_module")), stats.get("program_id", 0))
        op = Op(start, end, launches.get(launch, start), "", name, on_gpu=True)
        if instruction.startswith("command_buffer"):
            graphs[program, launch].append(op)
        elif instruction:
            ops.append(program.named(op, instruction))
        else:
            named = _FRAMEWORK_OP.match(str(stats.get("tf_op") or stats.get("annotation")))
            scope, kind = named.groups() if named else ("", name[:_LONGEST_NAME])
            ops.append(op._replace(scope=scope, origin=Origin(kind)))
    for (program, _), graph in graphs.items():
        graph.sort()
        ops += map(program.named, graph, program.in_graph(tuple(op.type for op in graph)))
    return ops


def _events(plane: Any, kind: str, until: float = float("inf")) -> Iterator[schema.Event]:
    names = schema.names(plane.event_names)
    for line in plane.lines:
        if line.name.startswith(kind):
            yield from schema.events(line, names, until)
