"""`GPUMonitor`'s arguments."""

import numbers
from dataclasses import dataclass

_SHORTEST_INTERVAL_S = 0.001
_LONGEST_INTERVAL_S = 86400


@dataclass(frozen=True)
class MonitorOptions:
    devices: tuple[int | str, ...] | None = None
    interval_s: float = 1.0


def monitor_options(devices: object = None, interval_s: object = 1.0) -> MonitorOptions:
    """Check the arguments, or raise `ValueError`."""
    is_number = isinstance(interval_s, numbers.Real) and not isinstance(interval_s, bool)
    seconds = float(str(interval_s)) if is_number else 0.0
    if not _SHORTEST_INTERVAL_S <= seconds <= _LONGEST_INTERVAL_S:
        raise ValueError(
            f"interval_s={interval_s!r} is not understood. Give the seconds between samples, "
            f"from {_SHORTEST_INTERVAL_S} to {_LONGEST_INTERVAL_S}, such as 1.0."
        )
    if devices is None:
        return MonitorOptions(None, seconds)
    entries = devices if isinstance(devices, (list, tuple, range)) else [devices]
    chosen = [device for entry in entries if (device := _device(entry)) is not None]
    if not chosen or len(chosen) < len(entries):
        raise ValueError(
            f"devices={devices!r} is not understood. Give None for the model's own GPUs, an index "
            'as nvidia-smi shows it (0), a UUID ("GPU-1a2b..."), or a list of those.'
        )
    return MonitorOptions(tuple(dict.fromkeys(chosen)), seconds)


def _device(entry: object) -> int | str | None:
    """Return a card's index or UUID, or None if `entry` is neither."""
    if isinstance(entry, numbers.Integral) and not isinstance(entry, bool) and int(entry) >= 0:
        return int(entry)
    if isinstance(entry, str) and entry.startswith(("GPU-", "MIG-")) and len(entry) > 4:
        return str(entry)
    return None
