import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from keras_gpuwatch.system import nvml
from keras_gpuwatch.system.visible import find_card, visible_devices
from tests.support.nvml_standin import standin, uuid_of  # noqa: F401

# ruff: noqa: F811

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]
ENTRIES = st.lists(
    st.sampled_from(["0", "1", "2", "3", "-1", "", "1x", "GPU-aa", "GPU-b", "MIG-c", *UUIDS])
    | st.text(max_size=4).filter(lambda text: "," not in text),
    min_size=1,
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2,1", [2, 1]),
        (" 2 , 1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,3,1", [0]),
        ("0,0", []),
        ("1gpu2", [1]),
        ("1,GPU-bb", [1]),
        ("GPU-bb,0", ["GPU-bb33"]),
        ("GPU-bb,GPU-aa,GPU-aa2", ["GPU-bb33"]),
        ("MIG-GPU-aa11/1/0", ["MIG-GPU-aa11/1/0"]),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_variable_is_read_as_the_driver_reads_it(value, expected):
    assert visible_devices(value, UUIDS) == expected


@seed(1)
@given(ENTRIES)
def test_any_text_gives_distinct_cards_that_exist(entries):
    found = visible_devices(",".join(entries), UUIDS)
    assert len(set(found)) == len(found) <= len(entries)
    assert len({type(device) for device in found}) <= 1
    assert all(device in (0, 1, 2, *UUIDS) or device.startswith("MIG-") for device in found)


@seed(2)
@given(st.lists(st.integers(0, 2), unique=True, min_size=1), ENTRIES)
def test_a_valid_list_is_kept_in_order_whatever_follows_an_invalid_entry(order, tail):
    assert visible_devices(",".join([*map(str, order), "-1", *tail]), UUIDS) == order
    uuids = [UUIDS[position] for position in order]
    assert visible_devices(",".join([*uuids, "-1", *tail]), UUIDS) == uuids


@pytest.mark.parametrize(
    ("names", "variables", "name", "index"),
    [
        ("AAA", {"CUDA_VISIBLE_DEVICES": "2,0"}, "A", 2),
        ("AAA", {"CUDA_VISIBLE_DEVICES": uuid_of(1)[:10]}, "A", 1),
        ("AB", {}, "B", 1),  # CUDA put the faster card first
        ("ABB", {"CUDA_VISIBLE_DEVICES": "1"}, "B", None),
        ("ABB", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "B", 1),
        ("A", {"CUDA_VISIBLE_DEVICES": "3"}, None, 0),  # a scheduler hid the rest from NVML too
    ],
)
def test_without_a_uuid_a_card_is_named_only_when_certain(
    standin, monkeypatch, names, variables, name, index
):
    standin.set(*({"name": letter} for letter in names))
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    card = find_card(nvml.cards(), 0, None, name)
    assert (card and card.gpu.index) == index


def test_a_uuid_beats_the_variable(standin, monkeypatch):
    standin.set({}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert find_card(nvml.cards(), 0, uuid_of(1, prefix=""), None).gpu.index == 1
