"""Makes a capture's steps and input wait come out right in TensorBoard's Profile tab.

Where a capture has a GPU plane, XProf takes no step events from the host (`!has_device`, in
xplane_to_op_stats.cc). A step then runs from its first kernel to its last, and the wait for input
falls between steps. It also finds no wait on JAX, and no steps with `steps_per_execution`. So the
copy made here has the GPU as a custom plane, which the trace viewer still shows, and one more line
with the steps and waits as `steps.py` finds them.
"""

from collections.abc import Iterator
from typing import Any

from keras_gpuwatch.store.capture import gpu_planes, schema, xplane
from keras_gpuwatch.store.capture.steps import CapturedStep
from keras_gpuwatch.store.capture.trace import Span

_WAIT = "IteratorGetNext (input wait)"  # XProf goes by how the name begins


def show_true_steps(space: Any, steps: list[CapturedStep], first_step: int, batches: int) -> None:
    """Change `space` in place. Each of `steps` holds `batches`."""
    for plane in gpu_planes.find(space):
        plane.name = plane.name.replace(gpu_planes.NAME, gpu_planes.SHOWN_NAME)
    host = xplane.host_plane(space)
    # These stats would make XProf group events into steps of its own.
    for entry in host.stat_names:
        if entry.value.name in ("_r", "iter_num", "step_num"):
            entry.value.name = f"original {entry.value.name}"
    for entry in host.event_names:
        if entry.value.name == xplane.MARKER:
            entry.value.name = xplane.HOST_MARKER
    marker, wait, work = _add(host.event_names, xplane.MARKER, _WAIT, "model")
    root, number = _add(host.stat_names, "_r", "step_num")
    line = host.lines.add(id=1, name=xplane.STEPS_LINE, timestamp_ns=int(steps[0].span.start * 1e6))
    shown = (part for step in steps for part in _cut(step, batches))
    for position, (span, waits) in enumerate(shown):
        # XProf needs steps that do not touch, and whatever is in one strictly inside it.
        event = _event(line, marker, span, margin_ps=1)
        for name_id, value in ((root, 1), (number, first_step + position)):
            event.stats.append(schema.Stat(name_id=name_id, signed=value).SerializeToString())
        edges = [span.start, *(edge for waited in waits for edge in waited), span.end]
        for part, piece in enumerate(map(Span, edges, edges[1:])):
            if piece.end - piece.start > 1e-6:
                _event(line, wait if part % 2 else work, piece, margin_ps=2)


def _cut(step: CapturedStep, batches: int) -> Iterator[tuple[Span, list[Span]]]:
    """Cut an execution into equal parts, one per batch, each with the waits that fall in it."""
    first = step.span.start
    each = (step.span.end - step.span.start) / batches
    for start, end in ((first + n * each, first + (n + 1) * each) for n in range(batches)):
        waits = (Span(max(wait.start, start), min(wait.end, end)) for wait in step.waits)
        yield Span(start, end), [wait for wait in waits if wait.end > wait.start]


def _add(entries: Any, *names: str) -> range:
    """Add names to a plane's table of names, and return their ids."""
    first = max(schema.names(entries), default=0) + 1
    for key, name in enumerate(names, first):
        entry = entries.add(key=key)
        entry.value.id = key
        entry.value.name = name
    return range(first, first + len(names))


def _event(line: Any, name_id: int, span: Span, margin_ps: int) -> Any:
    """Add an event to a line, shorter than `span` by a margin at each end."""
    start, end = (round((ms - line.timestamp_ns / 1e6) * 1e9) for ms in span)
    duration = max(end - start - 2 * margin_ps, 0)
    return line.events.add(name_id=name_id, offset_ps=start + margin_ps, duration_ps=duration)
