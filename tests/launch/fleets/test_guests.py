"""Whom the head admits, keeps waiting and gives up on. No socket, and a clock that is set."""

from msgspec.structs import replace

from paceline._launch.fleets.external import calls as c
from paceline._launch.fleets.external.guests import Guests
from paceline._launch.fleets.external.placement import Placement
from paceline._protocol.configs import Endpoint
from paceline._protocol.records import Ended


class Line:
    def __init__(self):
        self.got, self.open = [], True

    def send(self, call):
        self.got.append(call)

    def hang_up(self):
        self.open = False

    def last(self, kind):
        return next((call for call in reversed(self.got) if isinstance(call, kind)), None)


class Head:
    """Of three ranks, of which 0 and 1 are on its node."""

    def __init__(self, engine):
        self.now, self.exits, self.members, self._heard = 1.0, [], set(), []
        self._place = Placement(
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
        charter = c.Charter(
            placement=self._place, listener_fd=0, script="s", folder=None, note=None, posting=None
        )
        endpoint = Endpoint("127.0.0.1", 1, b"secret", {})
        self.guests = Guests(
            charter, endpoint, 2, lambda: self._heard, self.exits.append, self._clock
        )
        for rank in range(3):
            self.guests.start(rank, joiner=False)

    def _clock(self):
        return self.now

    def after(self, seconds=0.0, *heard):
        self.now += seconds
        self._heard, known = heard, len(self.exits)
        self.guests.tend(self.members, partition_s=300.0)
        for ended in self.exits[known:]:
            self.guests.forget(ended)

    def knock(self, rank, **changes):
        place = replace(self._place, rank=rank, node=rank // 2, **changes)
        self.after(0, (line := Line(), c.Knock(place, pid=100 + rank)))
        return line

    def begin(self):
        lines = [self.knock(rank) for rank in range(3)]
        self.members = {0, 1, 2}
        self.guests.began("folder")
        self.after()
        return lines

    def bye(self, line):
        self.after(0, (line, c.Bye(1, "raised")))
        self.after(1)


def test_only_a_rank_on_another_node_is_sent_to_the_public_port():
    assert [line.last(c.Admit).public_port for line in Head("srun").begin()] == [None, None, 2]


def test_a_rank_that_is_taken_or_of_another_job_gets_no_place():
    head = Head("torchrun")
    head.knock(0)
    assert "process 100 has that rank" in head.knock(0).last(c.Wait).why
    assert "it leads job job" in head.knock(1, job="other").last(c.Wait).why


def test_a_restarted_rank_joins_a_live_run_but_not_a_deserted_one():
    head = Head("torchrun")
    first, *others = head.begin()
    head.after(0, (first, None))
    again = head.knock(0)
    assert again.last(c.Admit).joiner
    head.after(0, *((line, None) for line in (again, *others)))
    assert head.knock(0).last(c.Wait)


def test_a_rank_whose_node_vanished_gives_way_to_its_successor():
    head = Head("torchrun")
    old = head.begin()[2]
    head.members.remove(2)
    head.knock(2)
    assert old.last(c.Over).evicted
    assert head.knock(2).last(c.Admit).joiner


def test_a_rank_that_stays_out_of_the_cohort_is_given_up():
    head = Head("srun")
    head.begin()
    head.members.remove(2)
    head.after(299)
    assert head.exits == []
    head.after(2)
    assert [ended.rank for ended in head.exits] == [2]


def test_the_last_to_leave_waits_for_the_head():
    head = Head("torchrun")
    lines = head.begin()
    for line in lines:
        head.bye(line)
    assert [line.open for line in lines] == [False, False, True]
    assert lines[2].last(c.Beat) and not lines[2].last(c.Go)


def test_after_the_verdict_all_wait_for_the_head_but_it_not_for_a_frozen_one():
    head = Head("torchrun")
    lines = head.begin()
    head.guests.ended()
    head.bye(lines[0])
    head.bye(lines[1])
    assert not any(line.last(c.Go) for line in lines)
    head.after(30)
    assert head.guests.running == {}


def test_under_srun_the_last_task_on_the_heads_node_stays():
    head = Head("srun")
    lines = head.begin()
    head.bye(lines[0])
    head.bye(lines[1])
    assert lines[0].last(c.Go) and lines[1].last(c.Go)
    assert (lines[0].open, lines[1].open) == (False, True)


def test_torchruns_absent_ranks_are_given_up_when_the_others_have_gone():
    head = Head("torchrun")
    line = head.knock(0)
    head.after(500)
    assert head.exits == []
    head.after(0, (line, None))
    assert head.guests.running == {}


def test_a_task_that_comes_after_a_failure_hears_of_it():
    head = Head("srun")
    head.knock(0)
    for rank in range(3):
        head.guests.kill(rank)
    head.after(20)
    late = head.knock(1)
    head.after(11)
    assert {ended.rank for ended in head.exits} == {0, 1, 2}
    head.guests.see_off(Ended(2, "bad"))
    assert late.last(c.Over) == c.Over(2, "bad", evicted=True)
