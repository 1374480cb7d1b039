"""Finds the layer behind a compiled op, in the XLA programs that a capture holds."""

import collections
import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_gpuwatch.store.capture import schema

_CONTAINERS = ("while", "call", "conditional")
_LIBRARY = "library call"
# Beside a library's main kernel, or between two programs.
_HELPERS = re.compile(r"mem(set|cpy)|splitk|convertTensor|nchwToNhwc|nhwcToNchw", re.IGNORECASE)


class Program:
    def __init__(self, data: bytes = b"") -> None:
        self._module = module = schema.Program.FromString(data).module
        self._computations = {one.id: one.instructions for one in module.computations}
        self._by_name = {one.name: one for all in self._computations.values() for one in all}
        self.scope = functools.cache(self._scope)
        self.scopes_in_graph = functools.cache(self._scopes_in_graph)

    def only_calls_others(self, name: str) -> bool:
        return name in self._by_name and self._by_name[name].opcode in _CONTAINERS

    def _scope(self, name: str) -> str:
        """A fused op that has no scope of its own takes the commonest of its parts'."""
        instruction = self._by_name.get(name)
        if instruction is None:
            return ""
        parts = (one for called in instruction.calls for one in self._computations.get(called, ()))
        scopes = collections.Counter(one.source.scope for one in parts if "/" in one.source.scope)
        own: str = instruction.source.scope
        return own if "/" in own or not scopes else scopes.most_common(1)[0][0]

    def _scopes_in_graph(self, kernels: Sequence[str]) -> list[str]:
        """Return the scope of each kernel of one CUDA graph, whose events name no instruction.

        Layers of one shape share a kernel, and a library's kernels are named after none. So the
        kernels are lined up with the program's schedule.
        """
        scheduled = list(self._scheduled(self._module.entry_id))
        expected = [_kernel_of(instruction) for instruction in scheduled]
        known = set(expected)
        places = [i for i, name in enumerate(kernels) if not _HELPERS.search(name)]
        families = (_family(kernels[i]) for i in places)
        seen = [family if family in known else _LIBRARY for family in families]
        scopes = [""] * len(kernels)
        matcher = difflib.SequenceMatcher(None, seen, expected, autojunk=False)
        for ours, theirs, size in matcher.get_matching_blocks():
            for offset in range(size):
                scopes[places[ours + offset]] = self.scope(scheduled[theirs + offset].name)
        return scopes

    def _scheduled(self, computation: int) -> Iterator[Any]:
        instructions = self._computations.get(computation, ())
        by_id = {instruction.id: instruction for instruction in instructions}
        order = next(
            (s.value.ids for s in self._module.schedule.sequences if s.key == computation), ()
        )
        for instruction in [by_id[id] for id in order if id in by_id] or instructions:
            if instruction.opcode in _CONTAINERS:
                for called in instruction.calls:
                    yield from self._scheduled(called)
            elif instruction.opcode in ("fusion", "custom-call"):
                yield instruction


def _kernel_of(instruction: Any) -> str:
    return _LIBRARY if instruction.opcode == "custom-call" else _family(instruction.name)


def _family(name: str) -> str:
    return re.sub(r"\W", "_", name).rstrip("_0123456789")


class Programs:
    """Parses a program when it is first asked for: a capture holds all of the process's."""

    def __init__(self, plane: Any | None) -> None:
        self._data = {
            entry.value.name: max((stat.data for stat in entry.value.stats), key=len, default=b"")
            for entry in (plane.event_names if plane else ())
        }
        self.named = functools.cache(self._named)

    def _named(self, module: str, program_id: int) -> Program:
        return Program(self._data.get(f"{module}({program_id})", b""))
