import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline._coordinator.ledger import Ledger
from paceline._protocol import spans


def positions(ranges):
    return [at for start, end in ranges for at in range(start, end)]


@given(st.integers(1, 120), st.integers(1, 7), st.booleans(), st.randoms(use_true_random=False))
def test_any_use_of_leases_commits_each_sample_once(size, grain, interleave, rng):
    ledger, trained, short_steps = Ledger(size), [], 0
    while ledger.left:
        asked = {rank: rng.randint(1, 4) for rank in rng.sample(range(5), rng.randint(1, 4))}
        counts = {rank: steps * grain for rank, steps in asked.items()}
        leases = ledger.lease(counts, turns=dict.fromkeys(asked, grain) if interleave else None)
        leased = [at for lease in leases.values() for at in positions(lease)]
        assert len({*leased, *trained}) == len(leased) + len(trained)
        windows = {}
        for rank, lease in leases.items():
            steps = list(spans.split(lease, grain))
            assert len(steps) <= asked[rank]
            if steps and (not windows or rng.random() < 0.7):
                used = steps[: rng.randint(1, len(steps))]
                windows[rank] = spans.join(span for step in used for span in step)
                trained += positions(windows[rank])
                short_steps += sum(spans.size(step) < grain for step in used)
        ledger.commit(windows)

    assert sorted(trained) == list(range(size))
    assert short_steps == (size % grain > 0)


def test_a_worker_keeps_what_it_has_prefetched():
    ledger = Ledger(100)
    assert ledger.lease({0: 10, 1: 10}) == {0: ((0, 10),), 1: ((10, 20),)}
    ledger.commit({0: ((0, 4),), 1: ((10, 16),)})

    assert ledger.lease({0: 2, 1: 10}) == {0: ((4, 6),), 1: ((16, 20), (6, 10), (20, 22))}


def test_a_sample_cannot_be_committed_twice():
    ledger = Ledger(10, trained=((0, 4),))

    with pytest.raises(ValueError, match="counted twice"):
        ledger.commit({0: ((3, 6),)})
    assert ledger.trained == ((0, 4),)
