"""Which of torchrun's or srun's workers a launcher admits, keeps waiting and gives up on."""

import time

import pytest

from paceline import RunFailed
from paceline._launch.fleets import messages as m
from paceline._launch.fleets.interface import WorkerExit
from paceline._launch.fleets.torchrun_slurm.fleet import ExternalFleet
from paceline._launch.fleets.torchrun_slurm.placement import Placement
from paceline._protocol.configs import Endpoint
from paceline._protocol.records import Ended

CLOSED = RunFailed("died or was cut off")


class Connection:
    def __init__(self, rank):
        self.rank, self.got, self.open = rank, [], True

    def send(self, message):
        self.got.append(message)

    def hang_up(self):
        self.open = False

    def last(self, kind):
        return next((message for message in reversed(self.got) if isinstance(message, kind)), None)


@pytest.fixture(autouse=True)
def _set_clock(monkeypatch):
    monkeypatch.setattr(Launcher, "now", 1.0)
    monkeypatch.setattr(time, "monotonic", lambda: Launcher.now)


class Launcher:
    """Drives a fleet of three ranks, of which 0 and 1 are on its node, with no socket."""

    now = 0.0

    def __init__(self, engine):
        self.exits, self.members = [], set()
        placement = Placement(
            engine=engine,
            job="job",
            rank=0,
            size=3,
            local_rank=0,
            node=0,
            nodes=2,
            first_node="a",
            node_name="a",
        )
        endpoint = Endpoint("127.0.0.1", 1, b"secret", {})
        self.fleet = ExternalFleet(placement, None, endpoint, 2, self._post)
        for rank in range(3):
            self.fleet.start(rank, joiner=False)

    def _post(self, ended):
        self.exits += [ended] if ended else []

    def after(self, seconds=0.0, *heard):
        Launcher.now += seconds
        known = len(self.exits)
        for connection, message in heard:
            self.fleet.deliver(connection, message)
        self.fleet.poll(self.members, partition_s=300.0)
        for ended in self.exits[known:]:
            self.fleet.forget(ended)

    def register(self, rank, job="job"):
        connection = Connection(rank)
        self.after(0, (connection, m.Register(rank, 100 + rank, job, size=3, node=rank // 2)))
        return connection

    def begin(self):
        connections = [self.register(rank) for rank in range(3)]
        self.members = {0, 1, 2}
        self.fleet.on_training_started("folder")
        self.after()
        return connections

    def leave(self, connection):
        self.after(0, (connection, WorkerExit(connection.rank, 100 + connection.rank, 1, "raised")))
        connection.got.clear()
        self.after(1)


def test_only_a_rank_on_another_node_is_sent_to_the_public_port():
    assert [connection.last(m.Admit).public_port for connection in Launcher("srun").begin()] == [
        None,
        None,
        2,
    ]


def test_a_rank_that_is_taken_or_of_another_job_is_refused():
    launcher = Launcher("torchrun")
    launcher.register(0)
    assert "process 100 has that rank" in launcher.register(0).last(m.Refusal).text
    assert "it leads job job" in launcher.register(1, job="other").last(m.Refusal).text


def test_a_restarted_rank_joins_a_live_run_but_not_a_deserted_one():
    launcher = Launcher("torchrun")
    first, *others = launcher.begin()
    launcher.after(0, (first, CLOSED))
    again = launcher.register(0)
    assert again.last(m.Admit).joiner
    launcher.after(0, *((connection, CLOSED) for connection in (again, *others)))
    assert launcher.register(0).last(m.Refusal)


def test_a_rank_whose_node_vanished_gives_way_to_its_successor():
    launcher = Launcher("torchrun")
    old = launcher.begin()[2]
    launcher.members.remove(2)
    launcher.register(2)
    assert old.last(m.RunEnded).evicted
    assert launcher.register(2).last(m.Admit).joiner


def test_a_rank_that_stays_out_of_the_cohort_is_given_up():
    launcher = Launcher("srun")
    launcher.begin()
    launcher.members.remove(2)
    launcher.after(299)
    assert launcher.exits == []
    launcher.after(2)
    assert [ended.rank for ended in launcher.exits] == [2]


def test_the_last_to_leave_waits_for_the_launcher():
    launcher = Launcher("torchrun")
    connections = launcher.begin()
    for connection in connections:
        launcher.leave(connection)
    assert [connection.open for connection in connections] == [False, False, True]
    assert connections[2].last(m.Heartbeat) and not connections[2].last(m.Release)


def test_after_the_end_all_wait_for_the_launcher_but_it_not_for_a_frozen_one():
    launcher = Launcher("torchrun")
    connections = launcher.begin()
    launcher.fleet.on_run_ended()
    launcher.leave(connections[0])
    launcher.leave(connections[1])
    assert not any(connection.last(m.Release) for connection in connections)
    launcher.after(30)
    assert launcher.fleet.running == {}


def test_under_srun_the_last_task_on_the_launchers_node_stays():
    launcher = Launcher("srun")
    connections = launcher.begin()
    launcher.leave(connections[0])
    launcher.leave(connections[1])
    assert connections[0].last(m.Release) and connections[1].last(m.Release)
    assert (connections[0].open, connections[1].open) == (False, True)


def test_torchruns_absent_ranks_are_given_up_when_the_others_have_gone():
    launcher = Launcher("torchrun")
    connection = launcher.register(0)
    launcher.after(500)
    assert launcher.exits == []
    launcher.after(0, (connection, CLOSED))
    assert launcher.fleet.running == {}


def test_a_task_that_comes_after_a_failure_hears_of_it():
    launcher = Launcher("srun")
    launcher.register(0)
    for rank in range(3):
        launcher.fleet.kill(rank)
    launcher.after(20)
    late = launcher.register(1)
    launcher.after(11)
    assert {ended.rank for ended in launcher.exits} == {0, 1, 2}
    launcher.fleet.announce_outcome(Ended(2, "bad"))
    assert late.last(m.RunEnded) == m.RunEnded(2, "bad", evicted=True)
