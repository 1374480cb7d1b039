"""Divides a step's compute among the model's layers, by the scopes in its ops' names."""

import collections
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_gpuwatch.record.model import NO_LAYER, LayerTime, ModelParts, scaled_to
from keras_gpuwatch.record.origins import Origin
from keras_gpuwatch.record.places import CostlyOp
from keras_gpuwatch.store.capture import loops
from keras_gpuwatch.store.capture.steps import CapturedStep, compute_ms, undisturbed
from keras_gpuwatch.store.capture.trace import Op, Trace

_MAX_ROWS = 300
_MOST_OPS = 8
_LEAST_OP_SHARE = 0.01
_OPS_LOOKED_UP = 200
_OPTIMIZER = re.compile(
    r"(optimizer|sgd|rmsprop|n?adam(w|ax)?|ada(grad|delta|factor)|ftrl|lamb|lion|muon"
    r"|loss_scale_optimizer)(_\d+)?",
    re.IGNORECASE,
)
# Added by the frameworks, around Keras's own scopes.
_WRAPPER = re.compile(
    r"(gradient_tape|gradients|(Stateful)?PartitionedCall|while|body|cond|then|else|replica"
    r"|branch_\d+_fun|closed_call|)(_\d+)*|jit\(\w*(_step|_fn|scan)\w*\)"
)
_TRANSFORM = re.compile(r"(?:transpose|jvp|vmap|checkpoint|remat)\((.*)\)")
_NUMBER = re.compile(r"_\d+$")

Complete = Callable[[str, Origin], Origin]
_Row = tuple[str, str]  # name and kind
_UNASSIGNED = (NO_LAYER, "other")
_LOSS = ("loss", "loss")
_METRICS = ("metrics", "metrics")


class _Timed(NamedTuple):
    op: Op
    ms: float
    times: int


class _Owner(NamedTuple):
    row: _Row
    is_frozen: bool = False


@dataclass
class _Sums:
    forward: float = 0.0
    backward: float = 0.0
    host: float = 0.0
    python: float = 0.0
    frozen: float = 0.0
    fused: float = 0.0
    host_ops: int = 0
    unnamed_ops: int = 0  # those with a name are among them
    turns: int = 0  # of its longest loop
    kernels: int = 0
    calls: collections.Counter[tuple[str, bool]] = field(default_factory=collections.Counter)
    fused_with: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))


class Inside(NamedTuple):
    """A step's compute by layer, and its costliest ops. Both are costliest first."""

    layers: tuple[LayerTime, ...] = ()
    ops: tuple[CostlyOp, ...] = ()


def inside_steps(
    steps: list[CapturedStep], trace: Trace, parts: ModelParts | None, complete: Complete
) -> Inside:
    """Return the figures per batch. The layers add up to the mean compute of `steps`.

    Args:
        complete: Adds what the traced program knows of the op with a scope.
    """
    if not steps:
        return Inside()
    mean_ms = sum(map(compute_ms, steps)) / len(steps) / trace.batches_per_marker
    steps = undisturbed(steps)
    compute = sum(map(compute_ms, steps))
    ops = [op for step in steps for op in step.ops]
    owners = _Owners(ops, parts, complete)
    timed = _timed_alike(steps, ops, owners)
    rows = _rows(timed, owners, compute, len(steps) * trace.batches_per_marker)
    if trace.torch_calls and not trace.cards:
        timed = _torch_calls(steps, trace)
    return Inside(scaled_to(rows, mean_ms), _costliest(timed, owners, compute, complete))


def _torch_calls(steps: list[CapturedStep], trace: Trace) -> list[_Timed]:
    """Return torch's own ops that began in these steps, outside their waits for input."""
    spans = [step.span for step in steps]
    waits = [wait for step in steps for wait in step.waits]
    return [
        _Timed(op, op.end - op.start, 1)
        for op in trace.torch_calls
        if any(start <= op.start < end for start, end in spans)
        and not any(start <= op.start < end for start, end in waits)
    ]


def _timed_alike(steps: list[CapturedStep], ops: list[Op], owners: "_Owners") -> list[_Timed]:
    """Add up the ops that differ only in when they ran."""
    groups = [
        (number, owners.of(op.scope, op.origin).row)
        for number, step in enumerate(steps)
        for op in step.ops
    ]
    # The host's ops do not count while it waits for input, just as while a kernel runs.
    waits = [Op(*wait, wait.start, "", "", on_gpu=True) for step in steps for wait in step.waits]
    groups += [(-1, _UNASSIGNED)] * len(waits)
    alike: dict[tuple[Any, ...], list[float]] = collections.defaultdict(list)
    for op, ms in zip(ops, _shared_out(ops + waits, groups), strict=False):
        alike[op[3:]].append(ms)
    return [_Timed(Op(0.0, 0.0, 0.0, *key), sum(ms), len(ms)) for key, ms in alike.items()]


def _rows(
    timed: list[_Timed], owners: "_Owners", compute: float, batches: int
) -> tuple[LayerTime, ...]:
    """Add the ops up by owner, per batch. What no op explains goes to the row for no layer."""
    rows: dict[_Row, _Sums] = collections.defaultdict(_Sums)
    for op, ms, times in timed:
        row, is_frozen = owners.of(op.scope, op.origin)
        _add(rows[row], op, ms, times)
        if is_frozen:
            rows[row].frozen += ms
        others = {owners.of(scope, Origin()).row for scope in op.fused} - {row, _UNASSIGNED}
        if others:
            rows[row].fused += ms
        for name, _ in others:
            rows[row].fused_with[name] += ms
    if not rows.keys() - {_UNASSIGNED}:
        return ()
    ranked = sorted(rows, key=lambda row: -rows[row].forward - rows[row].backward)
    kept = {row: rows[row] for row in ranked[:_MAX_ROWS] if row != _UNASSIGNED}
    assigned = sum(sums.forward + sums.backward for sums in kept.values())
    rest = rows[_UNASSIGNED]
    kept[_UNASSIGNED] = _Sums(max(compute - assigned, 0.0), host_ops=rest.kernels or rest.host_ops)
    per_batch = (_per_batch(row, sums, batches) for row, sums in kept.items())
    return tuple(sorted(per_batch, key=lambda row: -row.total_ms))


def _costliest(
    timed: list[_Timed], owners: "_Owners", compute: float, complete: Complete
) -> tuple[CostlyOp, ...]:
    """Return the costliest ops.

    Ops of one name and shape in one part of the model count together.
    """
    totals: dict[tuple[Origin, _Row], float] = collections.defaultdict(float)
    scopes: dict[tuple[Origin, _Row], str] = {}
    named = sorted((alike for alike in timed if alike.op.origin.name), key=lambda alike: -alike.ms)
    for rank, (op, ms, _) in enumerate(named):
        origin = complete(op.scope, op.origin) if rank < _OPS_LOOKED_UP else op.origin
        key = origin, owners.of(op.scope, op.origin).row
        totals[key] += ms
        scopes.setdefault(key, op.scope)
    ranked = sorted(totals.items(), key=lambda item: -item[1])[:_MOST_OPS]
    return tuple(
        CostlyOp(
            origin.name,
            origin.shape,
            share=min(ms / compute, 1.0),
            owner=None if row == _UNASSIGNED else row[0],
            scope=scopes[origin, row].strip("/") or None,
            place=origin.place,
        )
        for (origin, row), ms in ranked
        if ms > _LEAST_OP_SHARE * compute > 0
    )


def _add(sums: _Sums, op: Op, ms: float, times: int) -> None:
    """Count an op that ran `times` times, for `ms` in all, towards its row."""
    if _is_backward(op.scope):
        sums.backward += ms
    else:
        sums.forward += ms
    if op.on_gpu:
        sums.kernels += times
    elif op.type == loops.TYPE:
        sums.host += ms
        sums.unnamed_ops += times * op.stands_for
        sums.turns = max(sums.turns, op.turn)
    else:
        sums.host += ms
        sums.host_ops += times * op.stands_for
    if not op.scope.endswith("/"):
        sums.calls[re.sub(r"_\d+\b", "", op.scope), op.on_gpu] += times
    if "PyFunc" in op.type or "_callback" in op.scope:
        sums.python += ms


def _per_batch(row: _Row, sums: _Sums, batches: int) -> LayerTime:
    return LayerTime(
        *row,
        forward_ms=sums.forward / batches,
        backward_ms=sums.backward / batches,
        host_ms=sums.host / batches,
        python_ms=sums.python / batches,
        repeats=sums.turns or round(max(sums.calls.values(), default=0) / batches),
        ops=round((sums.kernels or max(sums.host_ops, sums.unnamed_ops)) / batches),
        frozen_ms=sums.frozen / batches,
        fused_ms=sums.fused / batches,
        fused_with=tuple(sorted(sums.fused_with, key=lambda n: (-sums.fused_with[n], n))[:3]),
    )


def _shared_out(ops: list[Op], groups: list[tuple[int, _Row]]) -> list[float]:
    """Return each op's time. Ops that run at once share that time equally.

    The host's ops count only while a GPU is idle. A gap between two ops of one group is the time
    that it takes to start the second.
    """
    count = len(ops)
    moments = [op.start for op in ops] + [op.end for op in ops]
    # Both are by whether the ops are on the GPU.
    running = {False: 0, True: 0}
    credit_ms = {False: 0.0, True: 0.0}  # what an op would have got that ran all the time
    times = [0.0] * count
    last_moment = 0.0
    last_group = None
    for edge in sorted(range(2 * count), key=moments.__getitem__):
        index = edge % count
        elapsed = moments[edge] - last_moment
        gpu_is_busy = running[True] != 0
        if running[gpu_is_busy]:
            credit_ms[gpu_is_busy] += elapsed / running[gpu_is_busy]
        elif groups[index] == last_group:
            times[index] += elapsed
        last_moment, last_group = moments[edge], groups[index]
        # An op gets the credit at its end, less the credit at its start.
        on_gpu = ops[index].on_gpu
        if edge < count:
            running[on_gpu] += 1
            times[index] -= credit_ms[on_gpu]
        else:
            running[on_gpu] -= 1
            times[index] += credit_ms[on_gpu]
    return times


def _is_backward(scope: str) -> bool:
    return "gradient_tape/" in scope or "gradients/" in scope or "transpose(" in scope


def _path(scope: str) -> list[str]:
    """Return the scopes from Keras's first one on, without the op's own name."""
    path: list[str] = []
    for part in scope.partition(";")[0].split("/")[:-1]:
        while inner := _TRANSFORM.fullmatch(part):
            part = inner[1]
        if path or not _WRAPPER.fullmatch(part):
            path.append(part)
    return path


class _Owners:
    """Finds the row to which an op belongs.

    Without `parts`, the model is the scope that holds most ops in scopes of their own.
    """

    def __init__(self, ops: list[Op], parts: ModelParts | None, complete: Complete) -> None:
        self._complete = complete
        self.of = functools.cache(self._of)
        scopes = collections.Counter(op.scope for op in ops)
        roots: collections.Counter[str] = collections.Counter()
        for scope, count in scopes.items():
            if len(path := _path(scope)) > 1 and self._special(path[0]) is None:
                roots[path[0]] += count
        self._parts = parts
        self._frozen = set(parts.frozen if parts else ())
        self._has_model_scope = not any(scope.startswith("jit(") for scope in scopes)
        self._model = roots.most_common(1)[0][0] if roots else None

    def _of(self, scope: str, origin: Origin) -> _Owner:
        path = _path(scope)
        if path and (layer := self._layer(path)):
            return layer
        return _Owner(self._other(scope, path, origin))

    def _other(self, scope: str, path: list[str], origin: Origin) -> _Row:
        """Return the row of an op that is in no layer."""
        parts = self._parts
        if path and (special := self._special(path[0])):
            return special
        if path and parts and _NUMBER.sub("", path[0]) in parts.losses:
            return _LOSS
        if path and parts and path[0] == parts.optimizer:
            return "optimizer", "optimizer"
        # Keras gives metrics no scope, so only the stack on which an op was traced tells.
        if self._complete(scope, origin).in_metric:
            return _METRICS
        return _UNASSIGNED

    def _layer(self, path: list[str]) -> _Owner | None:
        """Return the model's own layer that holds a scope, if any does."""
        parts = self._parts
        if parts is None:
            return self._guessed_layer(path)
        if self._has_model_scope or path[0] == parts.name:
            if _NUMBER.sub("", path[0]) == parts.name != path[0]:
                path = [_NUMBER.sub("", part) for part in path]  # older Keras 3 numbers every scope
            if path[0] == parts.name:
                path = path[1:]
        if not path:
            return None
        for name in (path[0], _NUMBER.sub("", path[0])):
            if name in parts.layers:
                around = itertools.accumulate([name, *path[1:]], "{}/{}".format)
                return _Owner((name, parts.layers[name]), not self._frozen.isdisjoint(around))
        return None

    def _guessed_layer(self, path: list[str]) -> _Owner | None:
        """Return the layer of a scope, for a capture that was stored without its layers' names."""
        if self._has_model_scope:
            if path[0] == self._model and len(path) > 1:
                return _Owner((path[1], "layer"))
        elif self._special(path[0]) is None and "(" not in path[0]:
            return _Owner((path[0], "layer"))
        return None

    @staticmethod
    def _special(root: str) -> _Row | None:
        """Return the row of a scope that is Keras's for the loss, the metrics or the optimizer."""
        if _NUMBER.sub("", root) == "compile_loss":
            return _LOSS
        if root in ("compile_metrics", "metrics"):
            return _METRICS
        if _OPTIMIZER.fullmatch(root):
            return "optimizer", "optimizer"
        return None
