"""Which back end a cohort on several hosts gets. The network is simulated."""

from paceline._protocol import messages as m

from simulator import Script, World, make_job


def on_own_host(worker):
    return m.Route(relay=str(worker.rank), address=f"10.0.0.{worker.rank}")


def firewalled(world, rank):
    """Nobody can dial that rank."""
    world.collectives.cannot_reach = lambda worker, peer: worker.rank != peer.rank == rank
    return world


def test_auto_turns_to_the_hub_only_while_the_host_that_needs_it_is_there():
    world = firewalled(World(make_job(3000), 3, Script(route=on_own_host)), 2)
    world.later(5, lambda: world.kill(world.workers[2]))
    world.run()

    backends = world.collectives.backends
    changes = [
        now for before, now in zip([None, *backends], backends, strict=False) if now != before
    ]
    assert (changes, world.ended.status) == (["gloo", "hub", "gloo"], 0)
    assert "cannot reach rank 2 on sim (10.0.0.2)" in world.alerts()[0].text


def test_gloo_that_was_asked_for_fails_with_both_addresses():
    job = make_job(3000, backend="gloo")
    world = firewalled(World(job, 2, Script(route=on_own_host)), 1).run()

    assert world.ended.status == 1 and "hub" not in world.collectives.backends
    assert "rank 0 on sim (10.0.0.0) cannot reach rank 1 on sim (10.0.0.1)" in world.ended.reason


def test_a_tunnel_takes_the_hub_at_once_and_refuses_gloo():
    script = Script(route=lambda worker: m.Route(relay=str(worker.rank), tunnel=worker.rank == 1))
    auto = World(make_job(300), 2, script).run()
    gloo = World(make_job(300, backend="gloo"), 2, script).run()

    assert set(auto.collectives.backends) == {"hub"} and auto.alerts() == []
    assert gloo.ended.status == 2 and "rank 1 on sim is behind a tunnel" in gloo.ended.reason


def test_the_run_outlasts_a_network_that_is_gone_for_all_hosts():
    world = World(make_job(3000), 2, Script(route=on_own_host))
    for worker in world.workers:
        world.later(5, world.freeze, worker, 200)
    world.run()

    assert len(world.alerts("lost")) == len(world.finishers) == 2
