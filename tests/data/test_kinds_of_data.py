"""Streams, shards, samplers and unequal batch sizes, with real workers."""

import os
import signal

import pytest

from support.checks import assert_exactly_once, assert_one_model, times_trained


@pytest.mark.parametrize(
    ("batches", "splits", "processes"), [(0, False, 2), (7, True, 2), (100, False, 2)]
)
def test_a_stream_ends_with_each_item_used_once(jobs, batches, splits, processes):
    script = jobs.script(f"""
        data = DataLoader(Numbers({4 * batches}, splits={splits}), 4, num_workers={processes})
        train_cells({4 * batches}, 2, data=data)
    """)
    job = jobs.run(2, script).finish()

    results = job.results()
    assert len(results) == 2 and len(results[0]["history"]) == 2
    assert_exactly_once(results)
    assert job.err == ""


def test_one_pass_over_a_stream_in_parts_outlasts_a_death_and_a_resume(jobs):
    script = jobs.script("""
        def die_or_stop(run, epoch, model):
            if run.rank == 1 and epoch.index == 1 and claim("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            if epoch.index == 3 and claim("stopped"):
                run.stop()

        train_cells(1201, 1, data=DataLoader(Numbers(1201), 2), accumulate=2, epoch_steps=70,
                    pass_of=lambda epoch: 0, each_batch=die_or_stop, policy="async")
    """)
    first = jobs.run(3, script).finish()
    second = jobs.run(2, "--resume", script).finish()

    assert 0 < times_trained(first.results()[0]["model"]).sum() < 1201
    assert_exactly_once(second.results())
    ends = [record["samples"] for record in first.records("epoch")[:3] + second.records("epoch")]
    assert ends == [140, 140, 140, 140, 41] and second.results()[0]["step"] == 301
    assert "trained on" in second.out and "batches" in second.out


def test_workers_read_different_shards_and_take_over_a_dead_ones(jobs):
    script = jobs.script("""
        class Shard(Numbers):
            def __iter__(self):
                Path(f"opened-{self.numbers.start}-{RANK}").touch()
                return super().__iter__()

        shards = [Shard(start, start + 150) for start in range(0, 1800, 150)]
        train_cells(1800, 1, data=DataLoader(torch.utils.data.ChainDataset(shards), 4), hold="go")
    """)
    job = jobs.run(3, script)
    job.wait_for_work(0, 1, 2)
    os.kill(job.pid(1), signal.SIGKILL)
    job.wait_for_record("departed")
    jobs.touch("go")

    assert_exactly_once(job.finish().results())
    # One is opened again after the death, and the last one by both survivors.
    assert 12 < len(list(jobs.home.glob("opened-*"))) <= 15


def test_a_stream_that_splits_itself_by_rank_is_called_out(jobs):
    script = jobs.script("train_cells(400, 1, data=DataLoader(Numbers(RANK, 400, 2), 4))")
    job = jobs.run(2, script).finish()

    assert len(job.records("alert", kind="data")) == 1 and "do not split it by rank" in job.err


def test_a_joiner_draws_the_same_buckets_as_the_others(jobs):
    script = jobs.script("""
        import random

        class Buckets:
            batches, rng = [list(range(at, 600, 100))[: 1 + at % 6] for at in range(100)], random.Random(0)

            def __iter__(self):
                self.rng.shuffle(self.batches)
                return iter(self.batches)

        def hold(run, epoch, model):
            if epoch.index == 2 and not Path("go").exists():
                time.sleep(0.3)

        data = DataLoader(range(600), batch_sampler=Buckets())
        train_cells(600, 4, data=data, each_batch=hold)
    """)
    job = jobs.run(1, script)
    job.wait_for_record("epoch", 2)
    joiner = jobs.paceline("join", "--devices", "cpu", "run", script)
    job.wait_for_work(1)
    jobs.touch("go")

    results = job.finish().results() | joiner.finish().results()
    assert_one_model(results)
    expected = [int(sample // 100 <= sample % 100 % 6) for sample in range(600)]
    assert times_trained(results[1]["model"]).tolist() == [expected] * 4
    assert job.records("alert", kind="data") == []


def test_workers_whose_samplers_differ_are_refused(jobs):
    script = jobs.script("""
        order = torch.randperm(40, generator=torch.Generator().manual_seed(RANK)).tolist()
        train_cells(40, data=DataLoader(range(40), 4, sampler=order))
    """)

    assert "seed it alike on all workers" in jobs.run(2, script).finish(status=2).err


def test_unequal_batches_cover_the_data_weigh_by_samples_and_share_a_curve(jobs):
    script = jobs.script("""
        from torch.optim.lr_scheduler import LambdaLR, LinearLR

        loader = DataLoader(range(2003), (8, 3, 20)[RANK], shuffle=True)
        cells, sizes, points = Cells(2, 2003), [], []
        model = nn.ModuleDict({"cells": cells, "a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
        optimizers = [torch.optim.SGD(part.parameters(), lr=1.0) for part in model.values()]
        steps = 2 * len(loader)
        schedulers = [LinearLR(optimizers[1], 1, 0, steps), LambdaLR(optimizers[2], lambda at: 1 - at / steps)]
        with paceline.Run(model, optimizers, loader, epochs=2, scheduler=schedulers) as run:
            for epoch in run.epochs():
                assert len(epoch) == len(loader)
                for batch in epoch:
                    points.append((run.progress, *(each.param_groups[0]["lr"] for each in optimizers[1:])))
                    sizes.append(len(batch))
                    cells(epoch.index, batch).backward()
                    optimizers[0].step()
                    model.zero_grad()
                    run.log(sample=batch.double().mean())
                    time.sleep(0.002)
                run.evaluate(lambda model, batch: {"mean": batch.double().mean()}, range(101))
        report(run, cells, sizes=sizes, points=points, last=[each.last_epoch / steps for each in schedulers])
    """)
    results = jobs.run(3, script).finish().results()

    assert_exactly_once(results)
    assert results[0]["history"] == [pytest.approx({"sample": 1001, "mean": 50})] * 2
    assert results[0]["step"] == 2 * 251
    for result, size in zip(results.values(), (8, 3, 20), strict=True):
        assert max(result["sizes"]) == size and result["last"] == [1, 1]
        for progress, *rates in result["points"]:
            assert rates == pytest.approx([1 - progress] * 2, abs=0.011)


def test_unequal_batches_in_lockstep_equal_one_large_batch(jobs):
    script = jobs.script("""
        def build():
            torch.manual_seed(0)
            model = nn.Linear(6, 1).double()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            return model, optimizer, TensorDataset(*(t.double() for t in regression(99).tensors))

        def step(model, batch):
            return F.mse_loss(model(batch[0]), batch[1])

        plain, optimizer, data = build()
        for batch in DataLoader(data, 16, drop_last=True):
            step(plain, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        model, optimizer, data = build()
        loader = DataLoader(data, (4, 6)[RANK], drop_last=True)
        paceline.fit(model, optimizer, loader, step, epochs=1, accumulate=(1, 2)[RANK], policy="sync")
        assert all(map(torch.allclose, model.parameters(), plain.parameters()))
    """)

    assert jobs.run(2, script).finish().records("epoch")[0]["samples"] == 96
