"""The parts that we use of XProf's and XLA's protocol buffers, so that no framework is needed.

Fields that are not listed here survive a message's being read and written again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, reflection

# By message and field: the number, and the type. A star repeats it.
_MESSAGES = {
    "Space": {"planes": (1, "*Plane")},
    "Plane": {
        "name": (2, "string"),
        "lines": (3, "*Line"),
        "event_names": (4, "*NameEntry"),
        "stat_names": (5, "*NameEntry"),
    },
    "NameEntry": {"key": (1, "int64"), "value": (2, "Name")},
    "Name": {"id": (1, "int64"), "name": (2, "string"), "stats": (5, "*Stat")},
    "Line": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "timestamp_ns": (3, "int64"),
        "events": (4, "*Event"),
    },
    "Event": {
        "name_id": (1, "int64"),
        "offset_ps": (2, "int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, "*bytes"),  # each a Stat: most are never read, and parsed they are huge
    },
    "Stat": {
        "name_id": (1, "int64"),
        "unsigned": (3, "uint64"),
        "signed": (4, "int64"),
        "text": (5, "string"),
        "data": (6, "bytes"),
        "reference": (7, "uint64"),
    },
    "Program": {"module": (1, "Module")},
    "Module": {
        "name": (1, "string"),
        "computations": (3, "*Computation"),
        "entry_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "stacks": (17, "Stacks"),
    },
    "Stacks": {  # each id counts from 1 in one of these lists
        "files": (1, "*string"),
        "functions": (2, "*string"),
        "places": (3, "*Place"),
        "frames": (4, "*Frame"),
    },
    "Place": {"file_id": (1, "int32"), "function_id": (2, "int32"), "line": (3, "int32")},
    "Frame": {"place_id": (1, "int32"), "caller_id": (2, "int32")},
    "Computation": {"instructions": (2, "*Instruction"), "id": (5, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "source": (7, "Source"),
        "id": (35, "int64"),
        "operands": (36, "*int64"),
        "calls": (38, "*int64"),
    },
    "Shape": {"lengths": (3, "*int64")},
    "Source": {"scope": (2, "string"), "frame_id": (15, "int32")},
    "Schedule": {"sequences": (1, "*SequenceEntry")},
    "SequenceEntry": {"key": (1, "int64"), "value": (2, "Sequence")},
    "Sequence": {"ids": (1, "*int64")},
}


def _classes() -> dict[str, Any]:
    """Build a message class for each entry of `_MESSAGES`."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="gpuwatch.proto", package="gpuwatch")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            added = described.field.add(name=key, number=number, label=label)
            type_name = kind.removeprefix("*")
            if type_name in _MESSAGES:
                added.type = field.TYPE_MESSAGE
                added.type_name = f".gpuwatch.{type_name}"
            else:
                added.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: reflection.GeneratedProtocolMessageType(
            name, (message.Message,), {"DESCRIPTOR": pool.FindMessageTypeByName(f"gpuwatch.{name}")}
        )
        for name in _MESSAGES
    }


_CLASSES = _classes()
Space = _CLASSES["Space"]
Program = _CLASSES["Program"]
Stat = _CLASSES["Stat"]

Event = tuple[str, float, float, Any]  # the name, the start and end in ms, and the message


def names(entries: Any) -> dict[int, str]:
    return {entry.key: entry.value.name for entry in entries}


def events(line: Any, wanted: dict[int, str], until: float = float("inf")) -> Iterator[Event]:
    """Yield the events that have one of the `wanted` names and start before `until`."""
    origin = line.timestamp_ns / 1e6
    for event in line.events:
        name = wanted.get(event.name_id)
        if name is not None and (start := origin + event.offset_ps / 1e9) < until:
            yield name, start, start + event.duration_ps / 1e9, event


def stats_reader(plane: Any) -> Callable[[Any], dict[str, Any]]:
    """Return a function that gives an event's texts and whole numbers, by name."""
    stat_names = names(plane.stat_names)

    @functools.lru_cache(maxsize=1 << 14)
    def parsed(data: bytes) -> tuple[str, Any]:
        stat = Stat.FromString(data)
        text = stat_names.get(stat.reference) if stat.reference else stat.text
        return stat_names.get(stat.name_id, ""), text or stat.signed or stat.unsigned

    return lambda event: dict(map(parsed, event.stats))
