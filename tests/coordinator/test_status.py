"""A member's status, and the rule that each piece of the coordinator's state has one owner."""

import ast
from pathlib import Path

import pytest

from paceline import _coordinator
from paceline._coordinator.cohort.roster import TRANSITIONS, Member, Status
from paceline._protocol import messages as m
from paceline._protocol.progress import Progress

from simulator import make_job

ARRIVAL = m.Arrival(awaits=1, changes=m.ScriptChanges(edited=True), stop=True)
PROGRESS = Progress(seed=0)


def member_after(*events, progress=PROGRESS, **session):
    hello = m.Hello(
        m.Worker(2, "box", 1), make_job(10), m.SessionState(progress=progress, **session)
    )
    member = Member(hello, link=0, now=0.0, speed_hint=1.0)
    for event in events:
        if event == "arrive":
            member.arrive(ARRIVAL)
        else:
            member.transition(event)
    return member


@pytest.mark.parametrize(
    ("events", "doing"),
    [
        ("", "between epochs"),
        ("evaluate evaluate", "evaluating"),
        ("evaluate evaluated", "between epochs"),
        ("evaluate arrive", "synchronising"),
        ("arrive commit proceed", "between epochs"),
        ("arrive train", "training"),
        ("arrive train evaluate evaluated", "training"),
        ("arrive train arrive commit", "synchronising"),
        ("arrive crash", "crashed"),
        ("arrive train crash remove", "gone"),
    ],
)
def test_status_follows_events(events, doing):
    member = member_after(*events.split())

    assert member.doing == doing
    assert (member.arrival is not None) == (member.status is Status.WAITING)


@pytest.mark.parametrize(
    ("events", "illegal"),
    [
        ("", "train"),
        ("evaluate", "commit"),
        ("arrive train", "train"),
        ("arrive train", "commit"),
        ("arrive train", "proceed"),
        ("arrive crash", "arrive"),
        ("arrive crash", "commit"),
        *(("arrive remove", event) for event in TRANSITIONS),
    ],
)
def test_an_illegal_transition_is_rejected_and_changes_nothing(events, illegal):
    member = member_after(*events.split())
    before = member.status

    with pytest.raises(RuntimeError, match=f"rank 2 on box is {before.name}, where '{illegal}'"):
        member.transition(illegal)
    assert member.status is before


def test_nothing_that_a_live_worker_says_is_illegal():
    live = set(Status) - {Status.CRASHED, Status.GONE}

    assert all(set(TRANSITIONS[event]) == live for event in ("arrive", "evaluate", "crash"))


def test_a_hello_gives_the_first_status():
    assert member_after(in_window=True).status is Status.TRAINING
    assert member_after("arrive", progress=None).doing == "joining"


def test_a_commit_settles_the_arrival_and_makes_the_member_current():
    member = member_after("arrive", prepared=7)
    member.mark_missed_barrier()
    member.take_commit(Progress(seed=0, commit=7), ({},))

    assert member.arrival == m.Arrival(awaits=1, stop=True)
    assert (member.current, member.missed_barrier, member.prepared) == (True, False, None)


def test_no_module_assigns_to_an_attribute_of_another():
    """Apart from those of `self`, a module may set only the fields of its private classes."""
    for path in Path(_coordinator.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        private = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name.startswith("_")]
        own = {n.target.id for cls in private for n in cls.body if isinstance(n, ast.AnnAssign)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                allowed = ast.unparse(node.value) == "self" or node.attr in own
                assert allowed, f"{path}:{node.lineno} assigns to {ast.unparse(node)}"
