import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as lr

from paceline._protocol.progress import Progress
from paceline._training.optimizers import Optimizers
from paceline._training.schedule import Schedule


def build(total):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    schedulers = [
        lr.OneCycleLR(optimizer, 0.1, total_steps=total),
        lr.ExponentialLR(optimizer, 0.9),
    ]
    optimizer.step()
    return Optimizers([optimizer], model), schedulers


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 700)), max_size=4))
def test_each_commit_sets_the_schedule_right_however_wrong_the_estimate(rounds):
    optimizers, schedulers = build(2000)
    schedule = Schedule(schedulers, optimizers, by_epoch=False, metric=None)
    plain, plain_schedulers = build(2000)
    step = 0
    for done, estimated in rounds:
        for ahead in range(0, estimated, 3):
            schedule.estimate(step + ahead)
        step += done
        schedule.commit(Progress(seed=0, step=step), [])
        for _ in range(done):
            for scheduler in plain_schedulers:
                scheduler.step()
        assert optimizers.options() == plain.options()
        assert schedulers[0].last_epoch == step


def test_a_scheduler_is_never_stepped_past_its_end():
    optimizers, schedulers = build(10)
    Schedule(schedulers, optimizers, by_epoch=False, metric=None).commit(
        Progress(seed=0, step=25), []
    )

    assert schedulers[0].last_epoch == 10
