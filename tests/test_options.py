from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_gpuwatch import options
from keras_gpuwatch.options import format_profile_steps, parse_profile_steps

seeded = settings(derandomize=True, database=None, deadline=None)
ranges = st.lists(st.tuples(st.integers(1, 300), st.integers(0, 20)).map(lambda r: (r[0], sum(r))))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, ((7, 7),)),
        ("7", ((7, 7),)),
        ((10, 14), ((10, 14),)),
        ([10, 14], ((10, 14),)),
        ([(30, 31), [2, 3]], ((2, 3), (30, 31))),
        ("10-14,200", ((10, 14), (200, 200))),
        (" 1 - 3 , 2-5 ", ((1, 5),)),
        ("1,2,3", ((1, 1), (2, 2), (3, 3))),
        (None, ()),
        (0, ()),
        ("0", ()),
        ("AUTO", "auto"),
    ],
)
def test_profile_steps_forms(value, expected):
    assert parse_profile_steps(value) == expected


@pytest.mark.parametrize(
    "value", ["14-10", "10,20", "a", "1-", "0-3", -1, 1.5, True, (1, 2, 3), [(1, 2), 5], {1: 2}]
)
def test_bad_profile_steps_name_the_value_and_the_forms(value):
    with pytest.raises(ValueError, match="10-14, 200") as error:
        parse_profile_steps(value)
    assert repr(value) in str(error.value)


@seeded
@given(ranges)
def test_parsing_keeps_exactly_the_steps_asked_for(pairs):
    def steps(pairs):
        return [step for first, last in pairs for step in range(first, last + 1)]

    parsed = parse_profile_steps(pairs)
    assert steps(parsed) == sorted(set(steps(pairs)))
    assert parse_profile_steps(format_profile_steps(parsed)) == parsed


@seeded
@given(st.text() | st.text("0123456789-, "))
def test_any_text_parses_or_gets_the_one_message(text):
    try:
        parsed = parse_profile_steps(text)
    except ValueError as error:
        assert "Use a step" in str(error)
    else:
        assert parsed == "auto" or all(1 <= first <= last for first, last in parsed)


@pytest.mark.parametrize("bad", [{"update_freq": 0}, {"update_freq": "epoch"}, {"log_dir": 3}])
def test_other_bad_options_raise(bad):
    ((name, value),) = bad.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        options.check(**bad)


def test_argument_beats_enable_beats_environment_beats_default(monkeypatch):
    nothing = options.check()
    assert options.resolve(nothing) == options.Options("logs", "auto", "auto", 1, False)
    monkeypatch.setenv("KERAS_GPUWATCH_LOG_DIR", "variable")
    monkeypatch.setenv("KERAS_GPUWATCH_PROFILE_STEPS", "3-4")
    assert options.resolve(nothing) == options.Options("variable", ((3, 4),), "auto", 1, False)
    monkeypatch.setattr(options, "_process_options", options.check("enabled", None))
    assert options.resolve(nothing) == options.Options("enabled", (), "auto", 1, False)
    explicit = options.check(Path("argument"), "auto")
    assert options.resolve(explicit) == options.Options("argument", "auto", "auto", 1, False)


@pytest.mark.parametrize(
    ("text", "value"), [("1", True), ("YES", True), ("Off", False), ("", None)]
)
def test_flag_values(monkeypatch, text, value):
    monkeypatch.setenv("KERAS_GPUWATCH", text)
    assert options.flag() is value


def test_bad_variable_warns_once_and_is_ignored(monkeypatch, caplog):
    monkeypatch.setenv("KERAS_GPUWATCH", "maybe")
    assert options.flag() is options.flag() is None
    (warning,) = caplog.messages
    assert "'maybe'" in warning
    assert "true, yes or on" in warning
