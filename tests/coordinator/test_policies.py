"""The choice of a policy from the settings."""

import re
from pathlib import Path

import pytest

from paceline import _coordinator
from paceline._coordinator.outbox import Outbox
from paceline._coordinator.policies import choose_policy
from paceline._coordinator.policies.windows import planners
from paceline._coordinator.run_state import RunState

from simulator import make_job


@pytest.mark.parametrize(
    ("settings", "planner", "lockstep"),
    [
        ({}, planners.Cadence, False),
        ({"policy": "async"}, planners.Async, False),
        ({"policy": "sync"}, planners.Sync, True),
        ({"max_lead": 0}, planners.MaxLead, True),
        ({"shares": [0.75, 0.25]}, planners.FixedShares, True),
    ],
)
def test_settings_choose_the_policy(settings, planner, lockstep):
    policy = choose_policy(RunState(Outbox(0), make_job(10, **settings), launched=2))

    assert type(policy.planner) is planner
    assert (policy.lockstep, policy.active, policy.error) == (lockstep, False, None)


def test_only_the_choice_reads_the_policy_from_the_settings():
    root = Path(_coordinator.__file__).parent
    reads = re.compile(r"settings\.(policy|lockstep|max_lead)")

    readers = [path for path in root.rglob("*.py") if reads.search(path.read_text())]
    assert readers == [root / "policies" / "__init__.py"]
