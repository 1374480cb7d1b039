"""Encodes TensorBoard event records, without TensorFlow."""

import struct
import time
from collections.abc import Iterable

import google_crc32c
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2


def file_header() -> bytes:
    """Return the record with which an event file begins."""
    return _records([event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")])


def scalar_records(points: Iterable[tuple[int, float, dict[str, float]]]) -> bytes:
    """Encode scalars. Each point is a step, a Unix time, and values by tag."""
    events = []
    for step, when, values in points:
        event = event_pb2.Event(wall_time=when, step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        events.append(event)
    return _records(events)


def text_record(tag: str, step: int, markdown: str) -> bytes:
    """Encode Markdown for the Text tab."""
    event = event_pb2.Event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(markdown.encode("utf-8", "replace"))
    return _records([event])


def _records(events: Iterable["event_pb2.Event"]) -> bytes:
    """Frame events as TFRecords.

    TensorBoard's own `RecordWriter` checksums in Python, and so holds the GIL far longer.
    """
    bodies = [event.SerializeToString() for event in events]
    return b"".join(_checked(struct.pack("<Q", len(body))) + _checked(body) for body in bodies)


def _checked(data: bytes) -> bytes:
    """Append the masked CRC of the TFRecord format."""
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
