"""Finds the layer behind a compiled op, in the XLA programs that a capture holds."""

import collections
import difflib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_gpuwatch.record.origins import Origin, shapes_text, traced_at
from keras_gpuwatch.store.capture import schema
from keras_gpuwatch.store.capture.trace import Op

_CONTAINERS = ("while", "call", "conditional")
_HEAVY = ("convolution", "dot")
_FREE = ("parameter", "constant", "broadcast", "bitcast", "reshape", "iota", "tuple")
_LIBRARY = "library call"
# Beside a library's main kernel, or between two programs.
_HELPERS = re.compile(r"mem(set|cpy)|splitk|convertTensor|nchwToNhwc|nhwcToNchw", re.IGNORECASE)


class Program:
    """One compiled XLA program, which knows the scope and origin of each instruction."""

    def __init__(self, data: bytes = b"") -> None:
        self._module = module = schema.Program.FromString(data).module
        self._computations = {
            computation.id: computation.instructions for computation in module.computations
        }
        self._by_name = {
            instruction.name: instruction
            for instructions in self._computations.values()
            for instruction in instructions
        }
        self._names = {instruction.id: name for name, instruction in self._by_name.items()}
        self._loops = {  # by each instruction in one: the copies there have no name of their own
            inner.name: name
            for name, loop in self._by_name.items()
            if loop.opcode in _CONTAINERS
            for called in loop.calls
            for inner in self._computations.get(called, ())
        }
        self.scope = functools.cache(self._scope)
        self.fused = functools.cache(self._fused)
        self.in_graph = functools.cache(self._in_graph)
        self.origin = functools.cache(self._origin)

    def named(self, op: Op, name: str) -> Op:
        """Return `op` with the scopes of the instruction of that name."""
        return op._replace(scope=self.scope(name), fused=self.fused(name), origin=self.origin(name))

    def only_calls_others(self, name: str) -> bool:
        return name in self._by_name and self._by_name[name].opcode in _CONTAINERS

    def _parts(self, instruction: Any) -> list[Any]:
        """Return the instruction, and the work that was fused into it."""
        if instruction.opcode != "fusion":
            return [instruction]
        fused = (
            part for called in instruction.calls for part in self._computations.get(called, ())
        )
        return [instruction, *(part for part in fused if part.opcode not in _FREE)]

    def _origin(self, name: str) -> Origin:
        """Return an instruction's name, shapes and lines.

        A fused op is called after its convolution or product, if it has one.
        """
        if (instruction := self._by_name.get(name)) is None:
            return Origin(_family(name))
        parts = self._parts(instruction)
        heavy = next((part for part in parts if part.opcode in _HEAVY), None)
        main = instruction if heavy is None else heavy
        tensors = [self._by_name[operand] for operand in self._operands(main)] or [main]
        origin = Origin(
            _family(name) if heavy is None else heavy.opcode,
            shapes_text(tensor.shape.lengths for tensor in tensors),
        )
        frame_id = next(filter(None, (part.source.frame_id for part in (main, *parts))), 0)
        return traced_at(origin, self._stack(frame_id))

    def _stack(self, frame_id: int) -> Iterator[tuple[str, int, str]]:
        """Yield the file, line and function of each frame, the innermost first."""
        stacks = self._module.stacks
        for _ in stacks.frames:  # so that a damaged file cannot lead round in a circle
            if not 0 < frame_id <= len(stacks.frames):
                return
            frame = stacks.frames[frame_id - 1]
            at = stacks.places[frame.place_id - 1]
            yield stacks.files[at.file_id - 1], at.line, stacks.functions[at.function_id - 1]
            frame_id = frame.caller_id

    def _fused(self, name: str) -> tuple[str, ...]:
        """Return the scopes of the work that was fused into an instruction."""
        if name not in self._by_name:
            return ()
        parts = self._parts(self._by_name[name])[1:]
        return tuple(part.source.scope for part in parts if "/" in part.source.scope)

    def _scope(self, name: str) -> str:
        """Return an instruction's scope.

        A fused op is named after its last part, but a convolution or product is what costs.
        """
        if (instruction := self._by_name.get(name)) is None:
            return ""
        heavy = self._heavy_scope(instruction)
        if heavy == "":
            heavy = self._gradient_scope(instruction)
        own: str = heavy or instruction.source.scope
        if "/" in own:
            return own
        if scopes := collections.Counter(self.fused(name)):
            return scopes.most_common(1)[0][0]
        return self.scope(self._loops[name]) if name in self._loops else own

    def _heavy_scope(self, instruction: Any) -> str | None:
        """Return the scope of its convolution or product: "" for a lost one, and None for none."""
        parts = self._parts(instruction)
        return next((part.source.scope for part in parts if part.opcode in _HEAVY), None)

    def _gradient_scope(self, gradient: Any) -> str:
        """Return the scope of a nameless convolution, by the layer whose gradient it gives.

        On a CPU, the convolution that gives a kernel's gradient loses its name.

        Tensors of the same size lead through the optimizer to the kernel, and so to its layer.
        """
        size = math.prod(gradient.shape.lengths)
        seen = {gradient.name, *self._operands(gradient)}
        queue = [gradient.name]
        for name in queue:
            for neighbour in self._neighbours[name]:
                if neighbour in seen:
                    continue
                seen.add(neighbour)
                other = self._by_name[neighbour]
                if (scope := self._heavy_scope(other)) and name != gradient.name:
                    return f"gradient_tape/{scope}"
                if math.prod(other.shape.lengths) == size:
                    queue.append(other.name)
        return ""

    def _operands(self, instruction: Any) -> list[str]:
        return [self._names[id] for id in instruction.operands if id in self._names]

    @functools.cached_property
    def _neighbours(self) -> dict[str, list[str]]:
        neighbours = collections.defaultdict(list)
        for name, instruction in self._by_name.items():
            for operand in self._operands(instruction):
                neighbours[name].append(operand)
                neighbours[operand].append(name)
        return neighbours

    def _in_graph(self, kernels: Sequence[str]) -> list[str]:
        """Return the instruction behind each kernel of one CUDA graph, whose events name none.

        Layers of one shape share a kernel, and a library's kernels are named after none. So the
        kernels are lined up with the program's schedule.
        """
        scheduled = list(self._scheduled(self._module.entry_id))
        expected = [_kernel_of(instruction) for instruction in scheduled]
        known = set(expected)
        places = [i for i, name in enumerate(kernels) if not _HELPERS.search(name)]
        families = (_family(kernels[i]) for i in places)
        seen = [family if family in known else _LIBRARY for family in families]
        names = [""] * len(kernels)
        matcher = difflib.SequenceMatcher(None, seen, expected, autojunk=False)
        for ours, theirs, size in matcher.get_matching_blocks():
            for offset in range(size):
                names[places[ours + offset]] = scheduled[theirs + offset].name
        return names

    def _scheduled(self, computation: int) -> Iterator[Any]:
        """Yield the instructions that launch kernels, in the order in which they run."""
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
    if instruction.opcode == "custom-call":
        return _LIBRARY
    return _family(instruction.name)


def _family(name: str) -> str:
    """Return a kernel's or an instruction's name without its number."""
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
