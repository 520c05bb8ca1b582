"""The `exact` policy's decisions. All times and speeds here are simulated."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from paceline._coordinator.cohort.roster import Member
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies.exact.shares import Shares
from paceline._coordinator.run_state import RunState
from paceline._protocol import messages as m
from paceline._protocol import records, spans
from paceline._worker.strategies.exact import steps_of

from simulator import Script, World, make_job, random_run
from simulator.faults import FAULTS


def exact_world(speeds, steps=600, batch=64, fixed_s=(), exchange_s=0.0005, **settings):
    """At speed 1, a whole batch takes a second."""
    script = Script(
        step_s=lambda worker: 1 / speeds[worker.rank],
        part_s=lambda worker: fixed_s[worker.rank] if fixed_s else 0.0,
    )
    job = make_job(steps * batch, batch_size=batch, policy="exact", **settings)
    return World(job, len(speeds), script, exchange_s=exchange_s)


@pytest.mark.parametrize("speeds", [(5, 3, 2), (8, 6, 4, 3, 2, 1), (2.5, 1)])
def test_steps_go_at_the_sum_of_the_speeds(speeds):
    world = exact_world(speeds, steps=1500).run()

    assert 1500 / sum(speeds) / world.now > 0.95 and world.alerts() == []


def test_shares_equalise_finishing_times_where_a_part_has_a_fixed_cost():
    world = exact_world((1, 1), fixed_s=(0.0, 0.25)).run()

    assert [worker.parts[-5] for worker in world.workers] == [40, 24]


def test_shares_follow_a_change_of_speed():
    world = exact_world((1, 1))
    world.script.step_s = lambda worker: 3.0 if worker.rank and worker.now > 100 else 1.0
    world.run()

    assert [(worker.parts[50], worker.parts[-5]) for worker in world.workers] == [
        (32, 48),
        (32, 16),
    ]


def test_a_normal_step_needs_no_message():
    world, messages = exact_world((20, 20), steps=2000), Counter()
    world.watchers.append(lambda worker, message: messages.update([type(message)]))
    world.run()

    assert messages[m.Segment] / 2 < 2000 / 40 and not messages[m.AbortStep]


@pytest.mark.parametrize(("speeds", "exchange_s"), [((10, 0.05), 0.0005), ((10, 10), 0.2)])
def test_a_worker_that_would_slow_the_step_gets_no_share(speeds, exchange_s):
    world = exact_world(speeds, steps=5000, exchange_s=exchange_s).run(limit_s=1000)

    assert world.alerts("aside") and len(world.finishers) == 2
    assert world.now < 1.15 * 5000 / 10


@pytest.mark.parametrize("at_s", [20 + tenth / 10 for tenth in range(5)])
def test_a_death_costs_the_survivors_one_step_at_most(at_s):
    world = exact_world((1, 1, 1), steps=100, batch=60)
    world.later(at_s, world.kill, world.workers[1])
    world.run()

    assert world.now < at_s + (100 - 3 * at_s) / 2 + 1
    assert max(len(worker.parts) for worker in world.workers) <= 101


def test_a_frozen_workers_share_is_taken_over_long_before_it_counts_as_lost():
    world = exact_world((2, 2), steps=200)
    world.later(10, world.freeze, world.workers[1], 20)
    world.run()

    [late_at] = [at for at, r in world.records if isinstance(r, records.Note) and "late" in r.text]
    assert late_at < 13.5 and len(world.finishers) == 2 and world.alerts() == []


def test_sums_that_keep_failing_end_the_run_with_a_checkpoint():
    world = exact_world((1, 1))
    world.collectives.sum_fails = lambda: world.now > 10
    world.run()

    assert "could not sum gradients: a simulated fault (5 attempts)" in world.ended.reason
    assert world.of(records.Checkpoint)[-1].reason == "failure"


def test_a_merge_that_keeps_failing_still_saves_the_steps_taken():
    world = exact_world((1, 1))
    world.collectives.fails = lambda command: world.now > 10
    world.run()

    assert world.ended.status == 1 and world.of(records.Checkpoint)[-1].reason == "failure"


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_faults_at_every_point(first_seed):
    faults = Counter()
    for seed in range(first_seed, first_seed + 100):
        faults += random_run(seed, faults=True, exact=True).faults

    assert set(faults) == set(FAULTS) and min(faults.values()) >= 5


@given(
    costs=st.lists(st.tuples(st.floats(0, 1), st.floats(0.01, 1)), min_size=1, max_size=3),
    spare=st.integers(0, 12),
    least=st.integers(1, 2),
)
def test_no_other_split_of_a_batch_ends_sooner(costs, spare, least):
    samples = len(costs) * least + spare
    job = replace(make_job(99, batch_size=samples, policy="exact"), least_part=least)
    run = RunState(Outbox(0), job, launched=len(costs))
    for rank in range(len(costs)):
        run.roster.add(
            Member(m.Hello(m.Worker(rank, "sim", rank), job, m.SessionState()), rank, 0.0, 1.0)
        )
    shares, members = Shares(run), list(run.roster)
    shares.measured(
        {
            w: m.StepTimes(1, sample_s, 0, fixed_s)
            for w, (fixed_s, sample_s) in zip(members, costs, strict=True)
        }
    )

    def end_s(counts):
        return max(
            fixed_s + count * sample_s
            for count, (fixed_s, sample_s) in zip(counts, costs, strict=True)
        )

    splits = [
        c
        for c in itertools.product(range(least, samples + 1), repeat=len(costs))
        if sum(c) == samples
    ]
    assert (counts := shares.split(members, samples)) in splits
    assert end_s(counts) == pytest.approx(min(map(end_s, splits)))


@given(counts=st.lists(st.integers(2, 20), min_size=1, max_size=5), most=st.integers(1, 30))
def test_the_workers_parts_tile_every_batch(counts, most):
    lease, size = ((3, 4), (20, 19 + 3 * sum(counts) + len(counts))), len(counts)
    order = m.Segment(
        lease=lease,
        counts=tuple(counts),
        last_counts=(1,) * size,
        deadline_s=1,
        patience_s=1,
        cohort=m.Cohort(size, 0),
    )
    plans = [
        steps_of(replace(order, group=m.Group(1, size, at, "gloo", 1)), most) for at in range(size)
    ]

    for whole, *own in zip(spans.split(lease, sum(counts)), *plans, strict=True):
        assert spans.join(span for step in own for part in step.parts for span in part) == whole
        assert all(0 < spans.size(part) <= most for step in own for part in step.parts)
