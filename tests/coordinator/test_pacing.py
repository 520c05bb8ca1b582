"""Who gets how much work, and how long a window is. All times here are simulated."""

import itertools

import pytest

from paceline._protocol import messages as m
from paceline._protocol import records

from simulator import Script, World, make_job


def speeds(*step_s):
    return Script(step_s=lambda worker: step_s[worker.rank])


def share_of_ideal(world, step_s):
    samples = sum(world.samples_by_rank().values())
    return samples / sum(1 / s for s in step_s) / sum(e.duration_s for e in world.of(records.Epoch))


def windows(world):
    return [round_.window_s for round_ in world.of(records.Round) if round_.reason]


def test_work_follows_speed_and_nobody_waits():
    step_s = (0.01, 0.025, 0.04, 0.08)
    world = World(make_job(3000, epochs=3), 4, speeds(*step_s)).run()

    for rank, samples in world.samples_by_rank().items():
        assert samples == pytest.approx(9000 / step_s[rank] / sum(1 / s for s in step_s), rel=0.05)
    assert share_of_ideal(world, step_s) > 0.96


def test_the_slowest_worker_anchors_the_first_timed_window_at_ten_steps():
    world = World(make_job(3000), 2, speeds(0.01, 0.03)).run()

    assert [worker.windows[1][1] for worker in world.workers] == [30, 10]


def test_a_worker_that_slows_down_does_less_and_holds_nobody_up():
    script = Script(step_s=lambda worker: 0.03 if worker.rank and worker.now > 5 else 0.01)
    world = World(make_job(3000), 2, script).run()

    assert world.of(records.Epoch)[0].duration_s < 1.04 * (5 + 2000 / (100 + 100 / 3))


def test_a_worker_fifty_times_slower_does_no_harm():
    world = World(make_job(400, epochs=10), 2, speeds(0.01, 0.5)).run()

    assert sum(epoch.duration_s for epoch in world.of(records.Epoch)) < 4000 * 0.01 / 0.97


def test_a_worker_that_was_too_slow_to_use_is_tried_again():
    script = Script(step_s=lambda worker: 1.0 if worker.rank and worker.steps < 3 else 0.01)
    world = World(make_job(20, epochs=40), 2, script).run()

    assert world.workers[1].windows[-1][:2] == (39, 10)


def test_workers_finish_an_epoch_together():
    world = World(make_job(1017, epochs=4), 3, speeds(0.01, 0.017, 0.031)).run()

    last = world.of(records.Round)[-1].shares
    assert len(last) == 3
    assert max(s.busy_s for s in last) - min(s.busy_s for s in last) <= 0.031


def test_the_window_grows_by_steps_until_synchronising_is_cheap_and_then_shrinks():
    world = World(make_job(60_000), 2, speeds(0.01, 0.02), exchange_s=0.2)
    world.later(250, setattr, world, "exchange_s", 0.002)
    lengths = windows(world.run())

    # The first timed window, of 0.2 s, is no longer than an exchange.
    assert lengths[:2] == pytest.approx([0.8, 1.6])
    assert all(0.5 <= after / before <= 2 for before, after in itertools.pairwise(lengths))
    assert max(lengths) == pytest.approx(0.2 / 0.02, rel=0.15)
    assert lengths[-1] < 0.5


def test_a_young_run_pays_for_windows_that_add_an_eighth_to_its_training():
    world = World(make_job(80_000), 4, speeds(*[0.01] * 4), exchange_s=0.1).run()

    rounds = [round_ for round_ in world.of(records.Round) if round_.reason]
    young = [round_ for round_ in rounds if "the run is young" in round_.reason]
    # Four equal workers may spend 1 + 8 * 3/4 times the target, and do 400 steps a second.
    for round_ in young[3:]:
        assert round_.window_s == pytest.approx(max(0.1 / 0.14, round_.step / 400 / 8), rel=0.15)
    assert len(young) > 20 and young == rounds[: len(young)]
    assert rounds[len(young) + 5].window_s == pytest.approx(0.1 / 0.02, rel=0.15)


def test_a_young_run_pays_next_to_nothing_where_one_worker_does_nearly_all():
    world = World(make_job(3000), 2, speeds(0.002, 0.1), exchange_s=0.1).run()

    assert windows(world)[:2] == pytest.approx([2, 4], rel=0.15)


@pytest.mark.parametrize("guard", [True, False])
def test_the_drift_guard_beats_the_overhead_target(guard):
    script = Script(drift=lambda worker: 0.06 + worker.now / 1000)
    world = World(make_job(12_000, drift_guard=guard), 2, script, exchange_s=0.045).run()

    held = [r for r in world.of(records.Round) if r.reason and r.reason.startswith("held: drift")]
    assert bool(held) == bool(world.alerts("drift")) == guard
    assert (max(windows(world)) < 1) if guard else (max(windows(world)) > 2)


def test_drift_is_forgotten_once_there_is_none_to_measure():
    script = Script(drift=lambda worker: 0.06 + worker.now / 1000 if worker.now < 2 else None)
    world = World(make_job(12_000), 2, script, exchange_s=0.045).run()

    assert any(r.reason and r.reason.startswith("held") for r in world.of(records.Round))
    assert max(windows(world)) > 2 and world.alerts("drift") == []


def test_drift_that_rises_but_stays_small_holds_nothing():
    script = Script(drift=lambda worker: worker.now / 10_000)
    world = World(make_job(12_000), 2, script, exchange_s=0.045).run()

    assert max(windows(world)) > 2


def test_sync_is_one_step_each_in_the_order_of_the_data():
    script = speeds(0.01, 0.05, 0.02)
    script.lookahead = 2
    world = World(make_job(31, policy="sync"), 3, script)
    trained, momenta = [], set()
    world.watchers.append(lambda _, x: isinstance(x, m.Reduce) and momenta.add(x.step.momentum))
    world.watchers.append(
        lambda w, x: (
            isinstance(x, m.Arrival) and x.report and trained.append((w.rank, x.report.trained))
        )
    )
    world.run()

    assert sorted(trained) == sorted((at % 3, ((at, at + 1),)) for at in range(31))
    assert momenta == {0.0}


@pytest.mark.parametrize("lead", [0, 1, 7])
def test_max_lead_caps_the_fastest_worker(lead):
    world = World(make_job(3 * 401, epochs=2, max_lead=lead), 3, speeds(0.01, 0.1, 0.03)).run()

    leads = []
    for round_ in world.of(records.Round):
        steps = [share.samples for share in round_.shares] + [0] * (3 - len(round_.shares))
        leads.append(max(steps) - min(steps))
    assert max(leads) == lead


def test_hints_set_the_first_window_and_are_then_overruled():
    world = World(make_job(4000, speed_hints=[1, 4]), 2, speeds(0.01, 0.01))
    first = []
    world.watchers.append(lambda _, x: isinstance(x, m.Window) and first.append(x.steps))
    samples = world.run().samples_by_rank()

    assert first[:2] == [10, 40]
    assert samples[0] == pytest.approx(samples[1], rel=0.05)


def test_fixed_shares_ignore_speed():
    world = World(make_job(4000, shares=[1, 3]), 2, speeds(0.01, 0.05)).run()

    assert world.samples_by_rank()[1] == pytest.approx(3000, abs=10)


@pytest.mark.parametrize(
    ("step_s", "momentum"), [((0.01, 0.01), 0.5), ((0.01, 0.03), 0.375), ((0.01,) * 8, 0.7)]
)
def test_cohort_momentum_follows_the_weights(step_s, momentum):
    world = World(make_job(4000), len(step_s), speeds(*step_s))
    seen = []
    world.watchers.append(lambda _, x: isinstance(x, m.Reduce) and seen.append(x.step.momentum))
    world.run()

    assert seen[len(seen) // 2] == pytest.approx(momentum, abs=0.01)


@pytest.mark.parametrize(("step_s", "primary"), [((0.03, 0.02, 0.01), 2), ((0.011, 0.01), 0)])
def test_the_primary_is_the_fastest_unless_it_is_close(step_s, primary):
    world = World(make_job(500, epochs=2), len(step_s), speeds(*step_s)).run()

    assert [worker.rank for worker in world.workers if worker.is_primary] == [primary]


def test_evaluation_is_dealt_by_speed_among_those_who_call_it():
    script = speeds(0.01, 0.04, 0.01)
    script.evaluates, script.validation_batches = lambda worker: worker.rank < 2, 100
    world = World(make_job(500), 3, script).run()

    fast, slow, absent = (worker.evaluated for worker in world.workers)
    assert (fast[0] + slow[0], absent) == (100, [])
    assert slow[0] == pytest.approx(20, abs=2)
