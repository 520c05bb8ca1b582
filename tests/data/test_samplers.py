"""A sampler works as its user meant, or is refused with the fix."""

import itertools
import random
import re

import pytest
import torch
from torch.utils import data as tud

from paceline import UsageError

from support.alone import batches_by_epoch, flat

DATA = range(40)


class Buckets:
    """Batches of one length. Like many, it shuffles its own list in place."""

    def __init__(self, rng=random):
        self.batches, self.rng = [list(DATA[at::7]) for at in range(7)], rng

    def __iter__(self):
        self.rng.shuffle(self.batches)
        return iter(self.batches)


class Growing:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([at] for at in range(3 + getattr(self, "epoch", 5)))


def test_a_weighted_sampler_draws_by_its_weights_and_anew_each_epoch():
    sampler = tud.WeightedRandomSampler([0] * 20 + [1] * 10 + [9] * 10, 1000)
    (first, second), run = batches_by_epoch(tud.DataLoader(DATA, 64, sampler=sampler), epochs=2)

    drawn = torch.tensor(flat(first))
    assert len(drawn) == 1000 and drawn.min() == 20 and first != second
    assert (drawn >= 30).float().mean() == pytest.approx(0.9, abs=0.03)
    assert run.step == 32


@pytest.mark.parametrize("processes", [0, 1])
def test_a_batch_samplers_batches_arrive_whole_and_weigh_by_their_size(processes):
    loader = tud.DataLoader(DATA, batch_sampler=Buckets(), num_workers=processes)
    lengths = set()
    (first, second), run = batches_by_epoch(
        loader, lambda run, epoch: lengths.add(len(epoch)), epochs=2
    )

    assert sorted(first) == sorted(second) == sorted(Buckets().batches) and first != second
    assert lengths == {7} and run.step == 14
    assert [metrics["item"] for metrics in run.history] == pytest.approx([19.5, 19.5])


def test_a_batch_sampler_is_told_the_epoch_and_may_change_its_length():
    seen, run = batches_by_epoch(tud.DataLoader(DATA, batch_sampler=Growing()), epochs=3)

    assert [flat(epoch) for epoch in seen] == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert run.step == 12


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_sampler": Buckets()},
        lambda: {"batch_sampler": Buckets(random.Random(1))},
        lambda: {"batch_size": 4, "sampler": tud.SubsetRandomSampler(range(10, 38))},
        lambda: {"batch_size": 4, "sampler": tud.RandomSampler(DATA, True, 28, torch.Generator())},
    ],
)
def test_a_resume_gets_the_order_that_an_unbroken_run_has(options):
    def run(folder, stop_at=None):
        def stop(run, epoch):
            if run.step == stop_at:
                run.stop()

        loader = tud.DataLoader(DATA, **options())
        return flat(batches_by_epoch(loader, stop, epochs=4, seed=1, dir=folder, resume=True)[0])

    assert run("broken", stop_at=16) + run("broken") == run("whole")


def test_a_generator_that_the_script_also_draws_from_does_not_change_the_order():
    def order(draws):
        dice = torch.Generator()
        loader = tud.DataLoader(DATA, 4, sampler=tud.SubsetRandomSampler(DATA, dice))
        return batches_by_epoch(loader, lambda *_: torch.rand(draws, generator=dice), epochs=2)[0]

    assert order(1) == order(2) and order(1)[0] != order(1)[1]


def test_drawing_leaves_the_scripts_random_streams_alone():
    random.seed(0)
    expected = random.random()
    random.seed(0)
    batches_by_epoch(tud.DataLoader(DATA, batch_sampler=Buckets()), epochs=2)

    assert random.random() == expected


def test_items_that_are_batches_already_pass_through():
    data = [torch.arange(3) + 3 * at for at in range(4)]
    seen, _ = batches_by_epoch(tud.DataLoader(data, batch_size=None), epochs=1)

    assert seen == [[batch.tolist() for batch in data]]


@pytest.mark.parametrize("processes", [0, 1])
def test_a_data_set_can_be_asked_for_whole_batches(processes):
    data = tud.Subset(torch.arange(50), list(range(10)))
    sampler = tud.BatchSampler(range(10), 9, drop_last=False)
    loader = tud.DataLoader(data, None, sampler=sampler, num_workers=processes)
    seen, run = batches_by_epoch(loader, epochs=1)

    assert seen == [[list(range(9)), [9]]] and run.history == [{"item": 4.5}]


class Shrinking(tud.Sampler):
    size = 10

    def __iter__(self):
        self.size -= 1
        return iter(range(self.size))


def distributed():
    return tud.DistributedSampler(DATA, 2, 0)


class Wrapped(tud.BatchSampler):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 200, "drop_last": True}, "drop_last drops all 40 samples"),
        ({"sampler": distributed()}, "DistributedSampler, which gives each rank a fixed part"),
        ({"batch_sampler": Wrapped(distributed(), 2, False)}, "use shuffle=True in its place"),
        ({"sampler": itertools.repeat(0)}, "does not end within 1,000,000 draws"),
        ({"sampler": Shrinking()}, "gave 9 samples, and now gives 8"),
        ({"batch_sampler": [[]]}, "its list gives nothing"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        batches_by_epoch(tud.DataLoader(DATA, **options), epochs=1)
