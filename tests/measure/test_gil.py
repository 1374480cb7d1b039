"""What the GIL probe makes of its readings."""

import itertools
import sys
from types import SimpleNamespace

import pytest
from pytest import approx

from keras_gpuwatch.measure import gil

# A probe: whether a call is under way, the wait for the GIL, whether the call then goes on, and
# whether the probe's own wake was held up.
FORCED = (True, 0.005, True, True)
ENDS = (True, 0.002, False, True)
TAIL = (True, 0.0003, True, True)
FREE = (True, 0.0003, True, False)
LATE = (True, 0.002, True, False)
ABSENT = (False, 0.0, False, False)


@pytest.fixture
def probed(monkeypatch):
    """Run 20 probes of a background loader, cycling through `pattern`."""
    loader = gil.LoaderGil(clock=lambda: 0.0)
    loader.loader_code = frozenset([(lambda: None).__code__])
    for _ in range(5):
        loader.learn(SimpleNamespace(), SimpleNamespace(wait=0.0))

    def run(pattern, second_reading=False):
        monkeypatch.setattr(gil, "is_contended", lambda: second_reading)
        for inside, wait_s, goes_on, kept in itertools.islice(itertools.cycle(pattern), 20):
            looks = iter([[-1] * inside, [-1] * goes_on])
            monkeypatch.setattr(gil, "threads_inside", lambda code, looks=looks: next(looks))
            monkeypatch.setattr(gil, "gil_wait_s", lambda wait_s=wait_s: wait_s)
            loader.probe(kept_waiting=kept)
        return loader

    yield run
    loader.restore()


@pytest.mark.parametrize(
    ("pattern", "second_reading", "tries"),
    [
        ([FORCED], True, True),
        ([ENDS, TAIL, ABSENT], False, True),  # a short call is over before a second reading
        ([FORCED, FREE, FREE], True, True),  # a call that is partly Python
        ([FORCED, FREE, FREE], False, False),  # late wake-ups on busy cores
        ([LATE], False, False),
        ([TAIL], False, False),
    ],
)
def test_only_a_sure_sighting_starts_the_trial(probed, pattern, second_reading, tries):
    usual_s = sys.getswitchinterval()
    probed(pattern, second_reading)
    assert (sys.getswitchinterval() < usual_s) == tries


@pytest.mark.parametrize(
    ("pattern", "share"),
    [
        ([TAIL, ABSENT], 0.6),
        ([TAIL, TAIL, TAIL, FREE], 0.45),
        ([TAIL, FREE], 0.0),
        ([FORCED, FREE, FREE, FREE], 0.25),
        ([ABSENT], 0.0),
    ],
)
def test_short_calls_are_made_up_for_only_if_they_seldom_let_go(probed, pattern, share):
    assert probed(pattern).share(least_at_work=0.6) == approx(share)


def test_the_gil_counts_as_taken_where_a_call_ended_before_the_probe_could_look(probed):
    loader = probed([FREE, FREE, FREE, (False, 0.0, False, True)])
    assert (loader.share(), loader.taken) == (0.0, approx(1 / 3))
    assert (loader.wants_probes(), loader.wants_probes(starved=True)) == (False, True)


def test_python_that_runs_while_the_loader_rests_does_not_count(probed):
    assert probed([FREE] * 10 + [ABSENT] + [(False, 0.0, False, True)] * 9).taken == 0
