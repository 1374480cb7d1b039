"""The places from which a process calls Keras, and what their calls have cost so far."""

import collections
import dis
import sysconfig
from types import CodeType, FrameType
from typing import Any

from keras_gpuwatch.backends.keras.call import running_callback
from keras_gpuwatch.backends.places import place, users_frame
from keras_gpuwatch.measure.per_model import PerModel
from keras_gpuwatch.record.account import CallTotals
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.system.background import in_forked_child
from keras_gpuwatch.watch.call_ledger import CallLedger

_MOST_SITES = 500  # beyond these, as in a recursion, a line is one site however it is reached
_CALLERS = 4  # how far up a loop is looked for

_sites: dict[tuple[object, ...], "CallSite"] = {}
in_forked_child(_sites.clear)


class CallSite:
    """A line, as reached through one chain of callers.

    The calls of a loop or a search share a site. Two calls of a helper function do not, and
    neither do two runs of a notebook's cell.
    """

    def __init__(self, kind: str, stack: list[FrameType], inside: "CallSite | None") -> None:
        self.kind = kind
        self.place = place_of(stack[0])
        self.inside = inside  # the site of the call during which these are made
        self.ledger = CallLedger()
        self.has_summary = False
        self.alerts: set[str] = set()  # the findings that have been printed during its calls
        # Holding the code keeps its id, which is in the site's key, from being used again.
        self._stack = [(frame.f_code, frame.f_lasti) for frame in stack]
        self._in_loop: bool | None = None
        self._callback, self._hook = running_callback(stack) if inside else (None, None)
        self._compile_s: float | None = None
        # The calls that compiled what an earlier one had: how many, at what cost, on a new model.
        self._again = 0
        self._again_s = 0.0
        self._new_models = 0
        self._models: PerModel[bool] = PerModel()
        self._shapes: set[int] = set()
        self._first_findings: set[str] | None = None
        self._later_findings: collections.Counter[str] = collections.Counter()

    def is_in_loop(self) -> bool:
        """Whether a loop of the user's own code leads here."""
        if self._in_loop is None:
            self._in_loop = _has_loop(self._stack[:_CALLERS])
        return self._in_loop

    def add_report(self, report: Report, model: Any, compiled_shapes: int | None) -> bool:
        """Add what a watched call showed, and return whether it compiled what an earlier one had.

        Args:
            compiled_shapes: A hash of the weights' shapes, if the call's first step compiled.
        """
        time = report.time_s
        self.ledger.add(steps=report.steps)
        self._compile_s = (self._compile_s or 0.0) + (time.compile or 0.0) + (time.recompile or 0.0)
        if again := compiled_shapes in self._shapes:
            self._again += 1
            self._again_s += time.compile or 0.0
            self._new_models += not self._models.get(model)
        if compiled_shapes is not None:
            self._shapes.add(compiled_shapes)
        self._models.set(model, True)
        if self._first_findings is None:
            self._first_findings = {finding.id for finding in report.findings}
        serious = {finding.id for finding in report.findings if finding.severity != "info"}
        self._later_findings.update(serious - self._first_findings)
        return again

    def totals(self, since: CallLedger | None = None) -> CallTotals:
        """Return the record of its calls, or of those since an earlier copy of its ledger."""
        ledger = self.ledger.since(since or CallLedger())
        return CallTotals(
            self.kind,
            self.place,
            ledger.count,
            ledger.steps,
            ledger.total_s,
            self._compile_s,
            self._again,
            self._again_s,
            self._new_models,
            inside=self.inside.place if self.inside else None,
            callback=self._callback,
            hook=self._hook,
            later_findings=dict(self._later_findings),
        )


def _has_loop(stack: list[tuple[CodeType, int]]) -> bool:
    """Whether any of these instructions, up to the first in a library, is inside a loop."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    for code, offset in stack:
        if code.co_filename.startswith(libraries):
            return False
        for instruction in dis.get_instructions(code):
            if "JUMP" in instruction.opname and instruction.argval <= offset <= instruction.offset:
                return True
    return False


def site_of(kind: str, frame: FrameType, inside: CallSite | None = None) -> CallSite:
    """Return the site of a call, which is made when it is first met.

    `frame` is that of the call, or of any of the framework's functions around it.
    """
    stack = [users_frame(frame)]
    while (caller := stack[-1].f_back) is not None:
        stack.append(caller)
    key = (kind, inside, *[(id(outer.f_code), outer.f_lasti) for outer in stack])
    if key not in _sites and len(_sites) >= _MOST_SITES:
        key = (kind, inside and inside.place, place_of(stack[0]))
    return _sites.get(key) or _sites.setdefault(key, CallSite(kind, stack, inside))


def sites() -> list[CallSite]:
    return list(_sites.values())


def place_of(frame: FrameType) -> str:
    return place(frame.f_code.co_filename, frame.f_lineno) or frame.f_code.co_filename


def by_line(all_totals: list[CallTotals]) -> tuple[CallTotals, ...]:
    """Add up the totals of sites that differ only in their callers."""
    lines: dict[object, CallTotals] = {}
    for totals in all_totals:
        key = totals.kind, totals.place, totals.inside, totals.callback
        lines[key] = lines[key] + totals if key in lines else totals
    return tuple(lines.values())
