"""Finds, by watching a loader make a few batches, the code that only decodes files.

That code must be seen to take a file's path, to give equal bytes twice, and to leave every random
generator alone. It must also go by nothing whose change `keep_decoded` could miss.
"""

import ast
import contextlib
import functools
import inspect
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from keras_gpuwatch.backends.places import is_users, place
from keras_gpuwatch.backends.randomness import global_generators, watching_draws
from keras_gpuwatch.backends.sites import call_at
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.keeping.functions import file_stamp, identify
from keras_gpuwatch.record.look import Decoding, Reader
from keras_gpuwatch.tune.live.kept_readers import defined, function_around
from keras_gpuwatch.tune.patch.extract import Region, regions_around
from keras_gpuwatch.tune.patch.patch import read_cell
from keras_gpuwatch.tune.patch.source_file import SourceFile, name_of

_WATCHING_S = 1.5
_LEAST_ITEMS = 3  # the first, the middle and the last
_MAKE_PATHS = ("str", "join", "format", "Path", "fspath", "replace", "strip", "with_suffix")
_LEAST_SHARE = 0.1  # of the time that the loader takes
_ABOUT_AS_SMALL = 1.25
_NEARLY_ALL = 0.5  # of the longest region's time


@dataclass
class _Call:
    """A call in the user's code that was given a file's path."""

    node: ast.Call
    filename: str
    globals: dict[str, Any]
    path: str  # the argument's expression
    first_file: str
    count: int = 0
    scopes: dict[int, dict[str, Any]] = field(default_factory=dict)  # its variables, for each item


class _Candidate(NamedTuple):
    reader: Reader
    region: Region
    call: _Call
    seconds: float  # that keeping one result spares
    cpu_s: float
    size: int


def decoding_of(
    makers: Iterable[Callable[[], object]], items: int, known: tuple[Reader, ...]
) -> Decoding | None:
    """Return what the loader decodes in a pass, if any of that can be kept.

    Args:
        makers: Each has the loader make one item. The first ones lie far apart in the data.
        items: In a pass.
        known: Readers that other data has, and that are preferred.
    """
    watcher = _Watcher()
    began = time.perf_counter()
    for make in makers:
        if watcher.items >= _LEAST_ITEMS and time.perf_counter() > began + _WATCHING_S:
            break
        watcher.watch(make)
    by_file: dict[str, list[_Candidate]] = {}
    for call in watcher.calls:
        by_file.setdefault(call.first_file, []).extend(_candidates(call))
    best = [_best(found, known) for found in by_file.values() if found]
    chosen = [
        each for each in best if each.seconds * each.call.count >= _LEAST_SHARE * watcher.seconds
    ]
    if not chosen:
        return None
    files = [each.call.count / watcher.items * items for each in chosen]
    mib = sum(count * _mean_size(each) for count, each in zip(files, chosen, strict=True)) / 2**20
    return Decoding(round(sum(files)), mib, tuple(each.reader for each in chosen))


class _Watcher:
    def __init__(self) -> None:
        self.items, self.seconds = 0, 0.0
        self._calls: dict[tuple[CodeType, int], _Call | None] = {}

    @property
    def calls(self) -> list[_Call]:
        return list(filter(None, self._calls.values()))

    def watch(self, make: Callable[[], object]) -> None:
        earlier, began = sys.getprofile(), time.perf_counter()
        sys.setprofile(self._on_event)
        try:
            make()
        finally:
            sys.setprofile(earlier)
        self.items += 1
        self.seconds += time.perf_counter() - began

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        caller = {"c_call": frame, "call": frame.f_back}.get(event)
        if caller is None or not is_users(caller.f_code.co_filename):
            return
        key = caller.f_code, caller.f_lasti
        if key not in self._calls:
            began = time.perf_counter()
            self._calls[key] = _reading_call(caller)
            self.seconds -= time.perf_counter() - began
        if call := self._calls[key]:
            call.count += 1
            call.scopes.setdefault(self.items, dict(caller.f_locals))


def _reading_call(frame: FrameType) -> _Call | None:
    """Return the call that a frame is making, if one of its arguments is a file's path."""
    node = call_at(frame)
    if node is None or name_of(node) in _MAKE_PATHS:
        return None
    for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
        inner = (each for each in ast.walk(argument) if isinstance(each, ast.Call))
        if any(name_of(call) not in _MAKE_PATHS for call in inner):
            continue  # it might have an effect
        with ignoring(Exception):
            text = ast.unparse(argument)
            value = eval(text, frame.f_globals, dict(frame.f_locals))
            if file_stamp(value):
                return _Call(node, frame.f_code.co_filename, frame.f_globals, text, str(value))
    return None


def _candidates(call: _Call) -> Iterator[_Candidate]:
    """Yield each region around that call whose result may be kept."""
    filename = call.filename
    with ignoring(Exception):
        file = SourceFile(read_cell(filename))
        node = next(
            each
            for each in file.calls()
            if (each.end_lineno, each.end_col_offset)
            == (call.node.end_lineno, call.node.end_col_offset)
        )
        function = function_around(file, node, call.globals)
        # A generator that is running cannot be given new code.
        can_change = function is not None and not inspect.isgeneratorfunction(function)
        for region in regions_around(file, node, call.path):
            if (region.called or can_change) and (measured := _measure(region, call)):
                where = place(filename, region.span[0])
                module = call.globals["__name__"]
                reader = Reader(filename, module, region.span, call.path, region.beginning, where)
                yield _Candidate(reader, region, call, *measured)


def _measure(region: Region, call: _Call) -> tuple[float, float, int] | None:
    """Return the seconds and the CPU time that keeping the result spares, and its size.

    None if it may not be kept.
    """
    with ignoring(Exception), watching_draws(global_generators()) as has_drawn:
        run = _bound(region, call, next(iter(call.scopes.values())))
        stamp, cpu_s = identify(run.func, run.args, {}), time.thread_time()
        (first_s, first), (second_s, second) = _timed(run), _timed(run)
        cpu_s = (time.thread_time() - cpu_s) / 2
        is_same = first == second and stamp == identify(run.func, run.args, {})
        if is_same and not has_drawn():
            began = time.perf_counter()
            pickle.loads(first)
            return min(first_s, second_s) - (time.perf_counter() - began), cpu_s, len(first)
    return None


def _bound(region: Region, call: _Call, scope: dict[str, Any]) -> "functools.partial[Any]":
    """Return the region as a function, with the arguments that it had in that scope."""
    function = defined(region.function("read"), call.filename, call.globals)
    return functools.partial(function, *(eval(text, call.globals, scope) for text in region.inputs))


def _timed(run: Callable[[], Any]) -> tuple[float, bytes]:
    """Time a run with its pickling, since Pillow decodes an image only once it is used."""
    began = time.perf_counter()
    pickled = pickle.dumps(run())
    return time.perf_counter() - began, pickled


def _best(found: list[_Candidate], known: tuple[Reader, ...]) -> _Candidate:
    """Choose, of those that do the bulk of the work, the smallest result and plainest edit."""
    if shared := [each for each in found if each.reader in known]:
        return shared[0]
    longest = max(found, key=lambda each: each.seconds)
    most_cpu_s = max(each.cpu_s for each in found)  # which other programs do not inflate
    bulk = [
        each
        for each in found
        if each is longest
        or each.seconds > _NEARLY_ALL * longest.seconds
        or each.cpu_s > _NEARLY_ALL * most_cpu_s
    ]
    least = min(each.size for each in bulk)
    small = [each for each in bulk if each.size <= _ABOUT_AS_SMALL * least]
    return next((each for each in small if each.region.called), small[-1])


def _mean_size(candidate: _Candidate) -> float:
    sizes = [candidate.size]
    for scope in list(candidate.call.scopes.values())[1:]:
        with contextlib.suppress(Exception):
            sizes.append(len(_timed(_bound(candidate.region, candidate.call, scope))[1]))
    return statistics.fmean(sizes)
