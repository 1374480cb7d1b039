"""The limits of the container, or the job, that this process runs in."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quota(root: Path = _ROOT, own: Path = _OWN) -> float | None:
    """The cores that the tightest of the enclosing groups allows."""
    files = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    pairs = _numbers("cpu", files, root, own)
    return min((quota / period for quota, period in pairs if quota > 0), default=None)


def free_memory_mib() -> float:
    """What the machine has left, or less under a limit. The page cache counts as free."""
    limits = _numbers("memory", (["memory.max"], ["memory.limit_in_bytes"]), _ROOT, _OWN)
    held = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(limit - held for (limit,) in limits)])
    return float(max(free, 0) / 2**20)


def _numbers(
    controller: str, files: tuple[list[str], ...], root: Path, own: Path
) -> Iterator[list[int]]:
    """The numbers in each group's `files`, under cgroup 2 or 1. A group with no limit has none."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    for folder in (base / group for base in (root, root / controller) for group in groups):
        for names in files:
            with contextlib.suppress(OSError, ValueError):
                yield [int(word) for name in names for word in (folder / name).read_text().split()]
