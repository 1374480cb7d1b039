"""Divides a step's compute among the model's layers, by the scopes in its ops' names."""

import collections
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from keras_gpuwatch.record.model import NO_LAYER, LayerTime, ModelParts
from keras_gpuwatch.store.capture.steps import CapturedStep
from keras_gpuwatch.store.capture.trace import Op, length

_MAX_ROWS = 300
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

_Row = tuple[str, str]  # name and kind
_UNASSIGNED, _LOSS, _METRICS = (NO_LAYER, "other"), ("loss", "loss"), ("metrics", "metrics")


@dataclass
class _Sums:
    forward: float = 0.0
    backward: float = 0.0
    host: float = 0.0
    python: float = 0.0
    calls: collections.Counter[str] = field(default_factory=collections.Counter)


def layer_times(
    steps: list[CapturedStep], batches: int, parts: ModelParts | None
) -> tuple[LayerTime, ...]:
    """Return the rows, costliest first, per batch. They add up to the steps less their wait."""
    ops = [op for step in steps for op in step.ops]
    owner = functools.cache(_Owners(ops, parts).of)
    unnumbered = functools.cache(lambda scope: re.sub(r"_\d+\b", "", scope))
    rows: dict[_Row, _Sums] = collections.defaultdict(_Sums)
    for op, ms in _shared_out(ops):
        sums = rows[owner(op.scope)]
        if _is_backward(op.scope):
            sums.backward += ms
        else:
            sums.forward += ms
        sums.calls[unnumbered(op.scope)] += not op.scope.endswith("/")
        sums.host += 0.0 if op.on_gpu else ms
        sums.python += ms if "PyFunc" in op.type or "_callback" in op.scope else 0.0
    if not rows.keys() - {_UNASSIGNED}:
        return ()
    ranked = sorted(rows, key=lambda row: -rows[row].forward - rows[row].backward)
    compute = sum(length([step.span]) - length(step.waits) for step in steps)
    kept = {row: rows[row] for row in ranked[:_MAX_ROWS] if row != _UNASSIGNED}
    assigned = sum(sums.forward + sums.backward for sums in kept.values())
    kept[_UNASSIGNED] = _Sums(max(compute - assigned, 0.0))
    times = [
        LayerTime(
            *row,
            forward_ms=sums.forward / batches,
            backward_ms=sums.backward / batches,
            host_ms=sums.host / batches,
            python_ms=sums.python / batches,
            repeats=round(max(sums.calls.values(), default=0) / batches),
        )
        for row, sums in kept.items()
    ]
    return tuple(sorted(times, key=lambda row: -row.total_ms))


def _shared_out(ops: list[Op]) -> Iterator[tuple[Op, float]]:
    """Ops that run at once share that time equally. The host's count only while a GPU is idle."""
    edges = sorted(edge for i, op in enumerate(ops) for edge in ((op.start, 1, i), (op.end, 2, i)))
    running, credit = [0, 0], [0.0, 0.0]  # on the host and on the GPU; per op that ran throughout
    credit_at_start: dict[int, float] = {}
    before = 0.0
    for moment, side, i in edges:
        where = 1 if running[1] else 0
        if running[where]:
            credit[where] += (moment - before) / running[where]
        before, on_gpu = moment, ops[i].on_gpu
        if side == 1:
            running[on_gpu] += 1
            credit_at_start[i] = credit[on_gpu]
        else:
            running[on_gpu] -= 1
            yield ops[i], credit[on_gpu] - credit_at_start.pop(i)


def _is_backward(scope: str) -> bool:
    return "gradient_tape/" in scope or "gradients/" in scope or "transpose(" in scope


def _path(scope: str) -> list[str]:
    """The scopes from Keras's first one on, without the op's own name."""
    path: list[str] = []
    for part in scope.partition(";")[0].split("/")[:-1]:
        while inner := _TRANSFORM.fullmatch(part):
            part = inner[1]
        if path or not _WRAPPER.fullmatch(part):
            path.append(part)
    return path


class _Owners:
    """Without `parts`, the model is the scope under which most of the backward pass lies."""

    def __init__(self, ops: list[Op], parts: ModelParts | None) -> None:
        scopes = collections.Counter(op.scope for op in ops)
        roots: collections.Counter[str] = collections.Counter()
        for scope, count in scopes.items():
            if len(path := _path(scope)) > 1 and self._special(path[0]) is None:
                roots[path[0]] += count * (1000 if _is_backward(scope) else 1)
        self._parts = parts
        self._has_model_scope = not any(scope.startswith("jit(") for scope in scopes)
        self._model = roots.most_common(1)[0][0] if roots else None
        # In Keras's own step, all that is left outside these scopes is the metrics.
        self._is_stock = parts.stock_step if parts else any("compile_loss" in s for s in scopes)

    def of(self, scope: str) -> _Row:
        path, parts = _path(scope), self._parts
        if path and (layer := self._layer(path)):
            return layer
        if path and (special := self._special(path[0])):
            return special
        if path and parts and _NUMBER.sub("", path[0]) in parts.losses:
            return _LOSS
        if path and parts and path[0] == parts.optimizer:
            return "optimizer", "optimizer"
        in_model = "jvp(" in scope or _is_backward(scope) or path[:1] == [self._model]
        is_plumbing = not scope or "[" in scope or scope.startswith(("XLA_", "StatefulPart"))
        in_metrics = self._is_stock and not in_model and (not is_plumbing or "/" in scope)
        return _METRICS if in_metrics else _UNASSIGNED

    def _layer(self, path: list[str]) -> _Row | None:
        parts = self._parts
        if parts is None:
            if self._has_model_scope:
                return (path[1], "layer") if path[0] == self._model and len(path) > 1 else None
            is_layer = self._special(path[0]) is None and "(" not in path[0]
            return (path[0], "layer") if is_layer else None
        if self._has_model_scope or path[0] == parts.name:
            if _NUMBER.sub("", path[0]) == parts.name != path[0]:
                path = [_NUMBER.sub("", part) for part in path]  # older Keras 3 numbers every scope
            path = path[1:] if path[0] == parts.name else path
        for name in (path[0], _NUMBER.sub("", path[0])) if path else ():
            if name in parts.layers:
                return name, parts.layers[name]
        return None

    @staticmethod
    def _special(root: str) -> _Row | None:
        if _NUMBER.sub("", root) == "compile_loss":
            return _LOSS
        if root in ("compile_metrics", "metrics"):
            return _METRICS
        return ("optimizer", "optimizer") if _OPTIMIZER.fullmatch(root) else None
