"""Early exits, accumulation, schedules, evaluation and edits, as several workers see them."""

import pytest
import torch

from support.checks import assert_exactly_once, assert_one_model, times_trained

CELLS = """
    model = Cells(epochs=3, samples=2000)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    seen, bodies = [], []

    def train(epoch, batch):
        optimizer.zero_grad()
        model(epoch.index, batch).backward()
        optimizer.step()
        seen.extend((epoch.index, sample) for sample in batch.tolist())
        time.sleep(0.004)

    with paceline.Run(model, optimizer, range(2000), batch_size=4, epochs=3, shares=[1, 1]) as run:
        for epoch in run.epochs():
    """


def run_cells(jobs, body):
    """Fixed shares make the workers wait for each other, so no window is ever rolled back."""
    body = "".join(f"    {line}\n" for line in body.splitlines())
    script = jobs.script(f"{CELLS}{body}\n    report(run, model, seen=seen, bodies=bodies)")
    job = jobs.run(2, script).finish()
    results = job.results()
    assert list(results) == [0, 1]
    assert_one_model(results)
    counts = times_trained(results[0]["model"])
    seen = sorted(pair for result in results.values() for pair in result["seen"])
    assert seen == list(map(tuple, counts.nonzero().tolist())), "what was handed out is not trained"
    return job, results, counts


def test_leaving_the_batch_loop_ends_the_epoch_for_all(jobs):
    job, results, counts = run_cells(
        jobs,
        """
        for done, batch in enumerate(epoch, 1):
            train(epoch, batch)
            if epoch.index == 1 and run.rank == 1 and done == 13:
                break
        bodies.append(model.cells.detach().clone())
        """,
    )

    trained = counts.sum(1).tolist()
    assert trained[0] == trained[2] == 2000 and 13 * 4 < trained[1] < 1000
    assert [r.get("skipped", 0) for r in job.records("epoch")] == [0, 2000 - trained[1], 0]
    assert f"ended early: {2000 - trained[1]:,} samples skipped" in job.out
    # The line after `break` already sees the committed model.
    assert torch.equal(results[0]["bodies"][1], results[1]["bodies"][1])


def test_an_epoch_that_one_worker_never_iterates_is_skipped_by_all(jobs):
    _, _, counts = run_cells(
        jobs,
        """
        if epoch.index == 0 and run.rank == 0:
            continue
        for batch in epoch:
            train(epoch, batch)
        """,
    )

    assert counts.sum(1).tolist() == [0, 2000, 2000]


def test_stop_ends_the_run_at_the_next_commit(jobs):
    _, results, counts = run_cells(
        jobs,
        """
        for done, batch in enumerate(epoch, 1):
            train(epoch, batch)
            if epoch.index == 1 and run.rank == 1 and done == 13:
                run.stop()
        bodies.append(epoch.index)
        """,
    )

    trained = counts.sum(1).tolist()
    assert trained[0] == 2000 and 13 * 4 < trained[1] < 1000 and trained[2] == 0
    assert sum(epoch == 1 for epoch, _ in results[1]["seen"]) == 13 * 4
    assert results[0]["bodies"] == results[1]["bodies"] == [0, 1]
    assert results[0]["progress"] == pytest.approx(sum(trained) / 6000)


def test_leaving_the_epoch_loop_ends_the_run_for_all(jobs):
    _, results, counts = run_cells(
        jobs,
        """
        for batch in epoch:
            train(epoch, batch)
        bodies.append(epoch.index)
        if run.rank == 1:
            break
    time.sleep(3 * run.rank)
        """,
    )

    assert counts.sum(1).tolist() == [2000, 0, 0]
    assert results[0]["bodies"] == results[1]["bodies"] == [0]


def test_no_round_splits_an_accumulation_group(jobs):
    script = jobs.script("""
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        groups, group = [], []
        loader = DataLoader(range(1010), batch_size=4)
        with paceline.Run(model, optimizer, loader, epochs=2, accumulate=3) as run:
            for epoch in run.epochs():
                for batch in epoch:
                    group += batch.tolist()
                    if len(group) == 4:
                        before = model.weight.item()
                    assert len(group) < 4 or model.weight.item() == before, "merged in mid-group"
                    model(torch.ones(1)).backward()
                    time.sleep(0.001 * (1 + run.rank))
                    if epoch.should_step:
                        optimizer.step()
                        optimizer.zero_grad()
                        groups.append(tuple(group))
                        group = []
                assert not group
        report(run, model, groups=groups, length=len(epoch))
    """)
    results = jobs.run(2, script).finish().results()

    expected = {tuple(range(at, min(at + 12, 1010))) for at in range(0, 1010, 12)}
    assert {group for result in results.values() for group in result["groups"]} == expected
    assert (results[0]["length"], results[0]["step"]) == (253, 2 * 85)


def test_edits_between_epochs_are_the_primarys_and_clear_the_momentum(jobs):
    script = jobs.script("""
        import torch.nn.utils.prune

        model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 1))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        best, at = {}, {}

        def note(name):
            at[name] = {key: value.clone() for key, value in model.state_dict().items()}

        loader = DataLoader(regression(640), 8)
        with paceline.Run(model, optimizer, loader, epochs=6, state={"best": best}) as run:
            for epoch in run.epochs():
                note(f"start of {epoch.index}")
                if epoch.index == 3 and run.is_primary:
                    model[0].requires_grad_(True)
                if epoch.index == 4:
                    nn.utils.prune.random_unstructured(model[0], "weight", 0.5)
                for x, y in epoch:
                    optimizer.zero_grad()
                    # With no gradient in epoch 1, only old momentum could move the weights.
                    (F.mse_loss(model(x), y) * (epoch.index != 1)).backward()
                    optimizer.step()
                    time.sleep(0.001)
                note(f"end of {epoch.index}")
                if epoch.index == 0 and run.is_primary:
                    model[1].load_state_dict({"weight": torch.full((1, 8), 0.25), "bias": torch.ones(1)})
                    best["by"] = run.rank
                if epoch.index == 1 and not run.is_primary:
                    nn.init.zeros_(model[1].weight)
                    best["by"] = "not the primary"
                if epoch.index == 2 and run.is_primary:
                    optimizer.param_groups[0]["lr"] = 0.005
        report(run, model, at=at, best=best, lr=optimizer.param_groups[0]["lr"],
               unfrozen=model[0].bias.requires_grad)
    """)
    results = jobs.run(2, script).finish().results()

    assert_one_model(results)
    for result in results.values():
        at = result["at"]
        for moment in ("start of 1", "end of 1", "start of 2"):
            assert (at[moment]["1.weight"] == 0.25).all(), moment
        assert torch.equal(at["start of 0"]["0.weight"], at["start of 3"]["0.weight"])
        assert not torch.equal(at["start of 3"]["0.weight"], at["end of 3"]["0.weight"])
        assert result["model"]["0.weight_mask"].sum() == 24
        assert result["best"] == results[0]["best"] and result["best"]["by"] in (0, 1)
        assert result["lr"] == 0.005 and result["unfrozen"]
        for moment, weights in at.items():
            for name, tensor in weights.items():
                assert torch.equal(tensor, results[0]["at"][moment][name]), (moment, name)


def test_a_late_edit_by_the_primary_rewinds_those_who_went_on(jobs):
    script = jobs.script("""
        def mark_progress(run, epoch, model):
            if epoch.index == 1 and run.step > 200:
                claim("went on")

        def edit_late(run, epoch, model):
            if epoch.index == 0 and run.is_primary:
                wait_until("went on")
                model.cells.data[-1] = -5.0

        train_cells(each_batch=mark_progress, after_epoch=edit_late)
    """)
    job = jobs.run(2, script).finish()

    results = job.results()
    assert_exactly_once(results)
    assert (results[0]["model"]["cells"][-1] == -5).all()
    assert "their work since then is dealt again" in job.out
    assert [record["epoch"] for record in job.records("epoch")] == [0, 1]


def test_clamping_in_the_loop_holds_with_a_plain_average(jobs):
    script = jobs.script("""
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        with paceline.Run(model, optimizer, regression(800), batch_size=8, epochs=2, outer="average") as run:
            for epoch in run.epochs():
                for x, y in epoch:
                    optimizer.zero_grad()
                    F.mse_loss(model(x), y).backward()
                    optimizer.step()
                    model.weight.data.clamp_(-0.1, 0.1)
                assert model.weight.abs().max() <= 0.1 + 1e-7
        report(run, model)
    """)
    results = jobs.run(2, script).finish().results()

    assert results[0]["model"]["weight"].max() == pytest.approx(0.1, abs=1e-3)


def test_the_learning_rate_follows_one_devices_curve(jobs):
    script = jobs.script("""
        from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

        def build():
            model = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
            a, b = (torch.optim.SGD(part.parameters(), lr=1.0) for part in model.values())
            return model, [a, b], [OneCycleLR(a, 1.0, total_steps=900), ReduceLROnPlateau(b, patience=0)]

        _, (a, _), (cycle, _) = build()
        curve = []
        for _ in range(900):
            curve.append(a.param_groups[0]["lr"])
            a.step()
            cycle.step()

        model, (a, b), schedulers = build()
        points, plateau, starts = [], [], []
        with paceline.Run(model, [a, b], range(300), batch_size=1, epochs=3,
                          scheduler=schedulers, scheduler_metric="score") as run:
            for epoch in run.epochs():
                starts.append(run.step)
                plateau.append(b.param_groups[0]["lr"])
                for _ in epoch:
                    points.append((run.step, a.param_groups[0]["lr"]))
                    a.step()
                    # The last worker keeps changing speed, so the estimates are often wrong.
                    time.sleep(0.002 if run.rank < 2 else 0.001 + 0.008 * (len(points) // 10 % 2))
                if run.is_primary:
                    run.evaluate(lambda model, batch: {"score": 1.0}, range(5))
        report(run, model, curve=curve, points=points, plateau=plateau, starts=starts,
               last=schedulers[0].last_epoch)
    """)
    results = jobs.run(3, script).finish().results()

    for result in results.values():
        assert all(rate == result["curve"][step] for step, rate in result["points"])
        assert result["starts"] == [0, 300, 600] and result["last"] == 900
        assert result["plateau"] == [1.0, 1.0, 0.1]
    assert max(step for result in results.values() for step, _ in result["points"]) > 880


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_evaluate_equals_one_process(jobs, workers):
    script = jobs.script("""
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x, y = (tensor.double() for tensor in regression(101).tensors)
        data, scored = TensorDataset(x, y), []

        def score(model, batch):
            assert not model.training and not torch.is_grad_enabled()
            scored.append(len(batch[0]))
            return {"mse": F.mse_loss(model(batch[0]), batch[1]), "size": len(batch[0])}

        with paceline.Run(model, optimizer, data, batch_size=51, epochs=1) as run:
            for epoch in run.epochs():
                for batch in epoch:
                    F.mse_loss(model(batch[0]), batch[1]).backward()
                    optimizer.step()
                if run.is_primary:
                    alone = run.evaluate(lambda model, batch: {"alone": 1}, DataLoader(data, 8))
                    assert alone == {"alone": 1.0}
                means = run.evaluate(score, DataLoader(data, 8))
                assert model.training
        report(run, model, means=means, scored=scored, single=F.mse_loss(model.eval()(x), y).item())
    """)
    results = jobs.run(workers, script).finish().results()

    assert len(results) == workers
    assert_one_model(results)
    for result in results.values():
        assert result["means"] == results[0]["means"]
        assert result["means"]["mse"] == pytest.approx(result["single"], rel=1e-12)
        assert result["means"]["size"] == pytest.approx((12 * 64 + 25) / 101)
        assert result["history"] == [{"alone": 1.0, **result["means"]}]
    assert sum(sum(result["scored"]) for result in results.values()) == 101
