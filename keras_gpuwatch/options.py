"""The watcher's options: what each accepts, and where its value comes from."""

import contextlib
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from keras_gpuwatch.console import warn

T = TypeVar("T")
StepRanges = tuple[tuple[int, int], ...]
ProfileSteps = StepRanges | Literal["auto"]
UpdateFreq = int | Literal["auto"]

_PROFILE_FORMS = (
    "Use a step (12), an inclusive pair ((10, 14)), a list of pairs, text such as '10-14, 200', "
    "'auto', or None for no capture. Steps count from 1."
)


class Default(str):
    """Marks an argument's default, which `enable()` and the environment may override."""


class DefaultNumber(int):
    """The same, for a number."""


AUTO = Default("auto")
VERBOSE = DefaultNumber(1)
EPOCH_LOGS = DefaultNumber(False)


@dataclass(frozen=True)
class Options:
    """Checked options. None means "not given"."""

    log_dir: str | None = None
    profile_steps: ProfileSteps | None = None
    update_freq: UpdateFreq | None = None
    verbose: int | None = None
    epoch_logs: bool | None = None

    def over(self, other: "Options") -> "Options":
        """Return `other` with the options that are given here in place of its own."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(other, **given)


_DEFAULTS = Options("logs", "auto", "auto", 1, False)
_process_options = Options()
_suspended = False
_reported: set[str] = set()


def check(
    log_dir: Any = None,
    profile_steps: Any = AUTO,
    update_freq: Any = AUTO,
    verbose: Any = VERBOSE,
    epoch_logs: Any = EPOCH_LOGS,
) -> Options:
    """Return the options as given, or raise `ValueError` naming the accepted forms."""
    if verbose not in (0, 1, 2):
        raise ValueError(f"verbose={verbose!r} is not valid. Use 1 to print, or 0 to stay silent.")
    if epoch_logs not in (True, False):
        raise ValueError(f"epoch_logs={epoch_logs!r} is not valid. Use True or False.")
    return Options(
        None if log_dir is None else parse_log_dir(log_dir),
        None if isinstance(profile_steps, Default) else parse_profile_steps(profile_steps),
        None if isinstance(update_freq, Default) else parse_update_freq(update_freq),
        None if verbose is VERBOSE else verbose,
        None if epoch_logs is EPOCH_LOGS else bool(epoch_logs),
    )


def for_process() -> Options:
    """Return the options that `enable()` was given."""
    return _process_options


def set_for_process(options: Options) -> None:
    global _process_options
    _process_options = options


def resolve(given: Options) -> Options:
    """Fill in what was not given: from `enable()`, else the environment, else the defaults."""
    environment = Options(
        _variable("KERAS_GPUWATCH_LOG_DIR", parse_log_dir),
        _variable("KERAS_GPUWATCH_PROFILE_STEPS", parse_profile_steps),
        verbose=_variable("KERAS_GPUWATCH_VERBOSE", _parse_verbose),
        epoch_logs=_variable("KERAS_GPUWATCH_EPOCH_LOGS", _parse_switch),
    )
    return given.over(_process_options.over(environment.over(_DEFAULTS)))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Keep the flag from watching the calls made inside."""
    global _suspended
    before = _suspended
    _suspended = True
    try:
        yield
    finally:
        _suspended = before


def is_suspended() -> bool:
    return _suspended


def flag() -> bool | None:
    """Return the value of KERAS_GPUWATCH: on, off, or None where it is unset or not valid."""
    return _variable("KERAS_GPUWATCH", _parse_switch)


def parse_log_dir(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError(f"log_dir={value!r} is not valid. Use a folder's path, as text or a Path.")
    return path


def parse_update_freq(value: Any) -> UpdateFreq:
    if isinstance(value, str) and value == "auto":
        return "auto"
    steps = _integer(value)
    if steps is None or steps < 1:
        raise ValueError(
            f"update_freq={value!r} is not valid. Use 'auto', or the number of steps per point, "
            "1 or more."
        )
    return steps


def parse_profile_steps(value: Any) -> ProfileSteps:
    """Return "auto", or sorted inclusive ranges with overlapping ones merged."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        pairs = _text_pairs(value) if isinstance(value, str) else _value_pairs(value)
        for first, last in pairs:
            if first > last:
                raise ValueError("a range runs backwards")
            if first < 1:
                raise ValueError("a step is below 1")
    except ValueError as why:
        raise ValueError(f"profile_steps={value!r} is not valid: {why}. {_PROFILE_FORMS}") from None
    merged: list[tuple[int, int]] = []
    for first, last in sorted(pairs):
        if merged and first <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def format_profile_steps(steps: ProfileSteps) -> str:
    if steps == "auto":
        return steps
    return ", ".join(f"{first}-{last}" for first, last in steps) or "none"


def _text_pairs(text: str) -> list[tuple[int, int]]:
    """Return the ranges in text such as "10-14, 200", or raise `ValueError`."""
    if text.strip().lower() in ("", "0", "none"):
        return []
    if pair := re.fullmatch(r"\s*([0-9]+)\s*,\s*([0-9]+)\s*", text):
        a, b = pair.groups()
        raise ValueError(
            f"it is ambiguous, since Keras reads it as a range; write '{a}-{b}' for the range or "
            f"'{a}-{a}, {b}' for the two steps"
        )
    pairs = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", part)
        if match is None:
            raise ValueError(f"{part.strip()!r} is neither a step nor a range")
        pairs.append((int(match[1]), int(match[2] or match[1])))
    return pairs


def _value_pairs(value: Any) -> list[tuple[int, int]]:
    """Return the ranges in a step, a pair or a list of pairs, or raise `ValueError`."""
    step = 0 if value is None else _integer(value)
    if step is not None:
        return [(step, step)] if step else []
    if not isinstance(value, (list, tuple)):
        raise ValueError("its type is not one of those accepted")
    is_list_of_pairs = all(isinstance(item, (list, tuple)) for item in value)
    items = value if is_list_of_pairs else [value]
    pairs = []
    for item in items:
        steps = [step for step in map(_integer, item) if step is not None]
        if len(item) != 2 or len(steps) != 2:
            raise ValueError(f"{item!r} is not a pair of steps")
        pairs.append((steps[0], steps[1]))
    return pairs


def _integer(value: Any) -> int | None:
    """Return a whole number of any type as an `int`, or None for anything else or a boolean."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def _parse_switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("Use 1, true, yes or on; or 0, false, no or off.")


def _parse_verbose(text: str) -> int:
    return int(text == "2" or _parse_switch(text))


def _variable(name: str, parse: Callable[[str], T]) -> T | None:
    """Read an environment variable. A bad one is ignored, with one warning."""
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else None
    except ValueError as error:
        message = f"ignoring {name}={text!r}. {error}"
        if message not in _reported:
            _reported.add(message)
            warn(message)
        return None
