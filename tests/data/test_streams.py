"""Streams, shards, and the limits on steps, with one worker."""

import multiprocessing
import random
import re

import pytest
import torch
from torch.utils import data as tud

import paceline
from paceline._data import streams
from paceline._data.source import DataSource

from support.alone import batches_by_epoch, flat

CPU = torch.device("cpu")


class Stream(tud.IterableDataset):
    def __init__(self, items):
        self.items, self.readings = items, 0

    def __iter__(self):
        self.readings += 1
        return iter(self.items() if callable(self.items) else self.items)


def split_by_process(count):
    def items():
        info = tud.get_worker_info()
        return range(info.id, count, info.num_workers) if info else range(count)

    return Stream(items)


def stop_at(step):
    return lambda run, epoch: run.stop() if run.step == step else None


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("batches", [0, 7, 100])
@pytest.mark.parametrize("make", [lambda count: Stream(range(count)), split_by_process])
def test_each_item_is_used_once_whether_or_not_the_stream_splits_itself(make, batches, processes):
    loader = tud.DataLoader(make(2 * batches), 2, num_workers=processes)
    seen, run = batches_by_epoch(loader, epochs=2)

    assert [sorted(flat(epoch)) for epoch in seen] == [list(range(2 * batches))] * 2
    assert run.step == sum(map(len, seen)) and run.progress == 1


def test_a_stream_that_worker_init_fn_splits_is_read_by_all_its_processes():
    def split(process):
        tud.get_worker_info().dataset.items = range(process, 12, 2)

    loader = tud.DataLoader(Stream(()), 2, num_workers=2, worker_init_fn=split)

    assert batches_by_epoch(loader, epochs=1)[0] == [[batch.tolist() for batch in loader]]


def test_a_stream_that_is_split_without_asking_loses_nothing():
    queue = multiprocessing.SimpleQueue()
    for item in [*range(40), None, None]:
        queue.put(item)
    stream = Stream(())
    loaders = (
        tud.DataLoader(Stream(lambda: iter(queue.get, None)), 2, num_workers=2),
        tud.DataLoader(
            stream,
            2,
            num_workers=2,
            worker_init_fn=lambda at: vars(stream).update(items=range(at, 40, 2)),
        ),
    )

    for loader in loaders:
        assert sorted(flat(batches_by_epoch(loader, epochs=1)[0][0])) == list(range(40))


def test_a_stream_that_shuffles_and_does_not_split_itself_comes_once_and_the_guess_is_told():
    loader = tud.DataLoader(Stream(lambda: random.sample(range(40), 40)), 2, num_workers=2)

    with pytest.warns(UserWarning, match="only the first loader process's batches"):
        assert sorted(flat(batches_by_epoch(loader, epochs=1)[0][0])) == list(range(40))


def test_a_stream_that_shuffles_and_splits_itself_is_read_by_all_its_processes():
    def items():
        return random.sample(range(tud.get_worker_info().id, 40, 2), 20)

    loader = tud.DataLoader(Stream(items), 2, num_workers=2)

    assert sorted(flat(batches_by_epoch(loader, epochs=1)[0][0])) == list(range(40))


def test_a_batch_that_is_a_view_is_kept_without_the_rest_of_its_tensor():
    corpus = torch.zeros(10**6)
    feed = DataSource(tud.DataLoader(Stream([{"x": corpus[:4]}]), None), None, "data").feed(
        CPU, print
    )
    feed.plan(((0, 1),))

    assert feed.has_more() and feed.next()[0]["x"].untyped_storage().nbytes() == 16


def test_a_stream_that_the_first_pass_used_up_draws_a_warning():
    with pytest.warns(UserWarning, match="is empty on being read again"):
        batches_by_epoch(Stream(iter(range(4))), batch_size=2, epochs=2)


def test_shards_are_read_once_each_and_a_short_group_is_stepped():
    shards = [Stream(range(start, end)) for start, end in [(0, 5), (5, 5), (5, 16)]]
    steps = []
    seen, run = batches_by_epoch(
        shards[0] + shards[1] + shards[2],
        lambda run, epoch: steps.append(epoch.should_step),
        batch_size=2,
        accumulate=2,
        epochs=1,
    )

    assert flat(seen[0]) == list(range(16)) and [shard.readings for shard in shards] == [1, 1, 1]
    assert steps == [False, True, True] + [False, True] * 3 and run.step == 5
    assert run.history == [{"item": 7.5}]


@pytest.mark.parametrize("data", [range(100), Stream(range(100))])
@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({"epochs": 1, "epoch_steps": 4}, [4, 4, 2]),
        ({"epochs": 2, "epoch_steps": 5}, [5, 5, 5, 5]),
        ({"max_steps": 23}, [10, 10, 3]),
        ({"max_steps": 10, "epochs": 5}, [10]),
        ({"max_steps": 99, "epochs": 1}, [10]),
        ({"max_steps": 13, "epoch_steps": 6}, [6, 4, 3]),
    ],
)
def test_epochs_end_at_the_limits(data, limits, steps, capsys):
    lengths = {}

    def note_length(run, epoch):
        if isinstance(data, range):
            lengths[epoch.index] = len(epoch)

    seen, run = batches_by_epoch(tud.DataLoader(data, 10), note_length, **limits)

    assert list(map(len, seen)) == steps and run.step == sum(steps) and run.progress == 1
    assert flat(flat(seen)) == (list(range(100)) * 3)[: 10 * sum(steps)]
    assert list(lengths.values()) in ([], steps) and len(run.history) == len(steps)
    out = capsys.readouterr().out
    assert "skipped" not in out and (not lengths or f"epoch {len(steps)}/{len(steps)}" in out)


def test_an_endless_stream_that_can_be_read_only_once_trains_in_parts():
    endless = Stream(iter(range(10**9)))
    seen, _ = batches_by_epoch(endless, batch_size=2, max_steps=25, epoch_steps=10)

    assert list(map(len, seen)) == [10, 10, 5] and flat(flat(seen)) == list(range(50))


def test_a_stream_is_told_its_pass_and_a_chain_needs_a_shard():
    stream = Stream(())
    stream.set_epoch = lambda epoch: setattr(stream, "items", [epoch] * 2)

    assert (
        batches_by_epoch(stream, batch_size=1, epochs=2, epoch_steps=1)[0]
        == [[[0]]] * 2 + [[[1]]] * 2
    )
    with pytest.raises(paceline.UsageError, match="its ChainDataset has no shard"):
        batches_by_epoch(tud.ChainDataset([]), batch_size=1, epochs=1)


def test_an_empty_stream_ends_a_run_that_has_only_max_steps():
    assert batches_by_epoch(Stream(()), batch_size=2, max_steps=5)[0] == [[]]


def test_an_unknown_length_is_pythons_usual_error_and_known_in_the_next_epoch():
    lengths = []

    def ask(run, epoch):
        try:
            lengths.append(len(epoch))
        except TypeError:
            lengths.append(None)

    batches_by_epoch(Stream(range(4)), ask, batch_size=2, epochs=2)

    assert lengths == [None, None, 2, 2]


@pytest.mark.parametrize("step", [3, 4, 9, 12])
def test_a_shuffled_stream_resumes_where_it_was(step):
    def run(folder, each_batch=lambda *_: None):
        shuffled = Stream(lambda: shuffled.dice.sample(random.sample(range(20), 20), 20))
        shuffled.dice = random.Random()
        options = {"batch_size": 2, "epochs": 2, "epoch_steps": 5, "seed": 0, "resume": True}
        return batches_by_epoch(shuffled, each_batch, dir=folder, **options)

    whole = flat(run("whole")[0])
    before, (after, resumed) = run("broken", stop_at(step))[0], run("broken")

    assert flat(before) + flat(after) == whole and whole[:10] != whole[10:]
    assert len(resumed.history) == 4


def test_a_run_at_max_steps_stays_there_unless_it_is_raised():
    def run(max_steps):
        loader = tud.DataLoader(range(10))
        return batches_by_epoch(loader, max_steps=max_steps, dir="run", resume=True)[0]

    assert [run(3), run(3), run(5)] == [[[[0], [1], [2]]], [], [[[3], [4]]]]


def test_a_batch_that_is_dealt_again_is_as_the_stream_gave_it():
    def reusing():
        buffer = torch.zeros(1)
        for number in range(30):
            yield buffer.fill_(number)

    model, stream, seen = torch.nn.Linear(1, 1), Stream(reusing), []
    optimizer = torch.optim.SGD(model.parameters())
    with paceline.Run(model, optimizer, tud.DataLoader(stream, None), epochs=1) as run:
        for epoch in run.epochs():
            for batch in epoch:
                seen.append(int(batch))
                batch.mul_(-1)
                optimizer.step()
                if len(seen) == 4:
                    model.bias.data.fill_(torch.nan)

    assert seen == [*range(10), *range(30)] and stream.readings == 1


def test_past_the_memory_limit_a_shard_is_read_again(monkeypatch):
    monkeypatch.setattr(streams, "MAX_CACHE_BYTES", 100_000)
    stream = Stream(range(50))
    feed = DataSource(stream, 1, "data").feed(CPU, lambda: None)
    feed.plan(((40, 41), (38, 39), (2, 3)))
    served = []
    while feed.has_more():
        served.append((int(feed.next()[0]), stream.readings))

    assert served == [(40, 1), (38, 1), (2, 2)]


def test_a_stream_and_its_shards_can_be_evaluated():
    model = torch.nn.Linear(1, 1)
    with paceline.Run(
        model, torch.optim.SGD(model.parameters()), [0], batch_size=3, epochs=1
    ) as run:
        for data in (Stream(range(11)), Stream(range(4)) + Stream(range(4, 11))):
            assert run.evaluate(lambda _, batch: {"x": batch.double().mean()}, data) == {"x": 5}


def test_a_resume_with_other_batches_is_refused():
    batches_by_epoch(Stream(range(9)), stop_at(1), batch_size=2, epochs=1, dir="run")

    with pytest.raises(paceline.UsageError, match=re.escape("a stream read with batch_size=3")):
        batches_by_epoch(Stream(range(9)), batch_size=3, epochs=1, dir="run", resume=True)
