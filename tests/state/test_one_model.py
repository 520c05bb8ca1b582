"""The arithmetic of merging, across real processes."""

import pytest
import torch

from support.checks import assert_one_model


def test_sync_matches_one_process_at_the_combined_batch_size(jobs):
    script = jobs.script("""
        def build():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
            return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def step(model, optimizer, x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

        data = regression(360)
        single, optimizer = build()
        for _ in range(3):
            for batch in DataLoader(data, 24):
                step(single, optimizer, *batch)

        model, optimizer = build()
        with paceline.Run(model, optimizer, DataLoader(data, 8), epochs=3, policy="sync") as run:
            for epoch in run.epochs():
                for batch in epoch:
                    step(model, optimizer, *batch)
        report(run, model, single=single.state_dict(), initial=build()[0].state_dict())
    """)
    results = jobs.run(3, script).finish().results()

    assert_one_model(results)
    for name, tensor in results[0]["model"].items():
        torch.testing.assert_close(tensor, results[0]["single"][name], rtol=0, atol=1e-5)
        assert (tensor - results[0]["initial"][name]).abs().max() > 1e-3


def test_workers_with_different_cpu_kernels_end_bit_identical(jobs):
    script = jobs.home / "train.py"
    script.write_text("""if True:
        import json, os
        rank = json.loads(os.environ["PACELINE_WORKER_CONFIG"])["rank"]
        if rank == 1:
            os.environ["ATEN_CPU_CAPABILITY"] = "default"
        from kit import *

        model = nn.Sequential(nn.Linear(6, 301), nn.BatchNorm1d(301), nn.GELU(), nn.Linear(301, 1))
        model.half_precision = nn.Parameter(torch.ones(999, dtype=torch.bfloat16))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        with paceline.Run(model, optimizer, regression(3200), batch_size=8, epochs=3) as run:
            for epoch in run.epochs():
                for x, y in epoch:
                    optimizer.zero_grad()
                    F.mse_loss(model(x) * model.half_precision.float().mean(), y).backward()
                    optimizer.step()
        report(run, model, capability=torch.backends.cpu.get_cpu_capability())
    """)
    job = jobs.run(2, script).finish()

    results = job.results()
    if results[0]["capability"] == results[1]["capability"]:
        pytest.skip("this processor has only one set of kernels")
    assert_one_model(results)
    assert job.records("alert") == [], "the models agree only because they were repaired"


def test_every_kind_of_tensor_is_merged_in_its_own_way(jobs):
    script = jobs.script("""
        torch.manual_seed(RANK)
        ODD = torch.tensor([float("nan"), float("-inf"), -0.0, 1e-45])

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
                self.second.weight = self.first.weight
                self.norm = nn.BatchNorm1d(6)
                for dtype in ("float16", "bfloat16", "float64", "complex64"):
                    setattr(self, f"as_{dtype}", nn.Parameter(torch.full([3], 1 / 64, dtype=getattr(torch, dtype))))
                self.frozen = nn.Parameter(ODD.clone(), requires_grad=False)
                self.average = nn.Parameter(torch.zeros(6))  # In no optimizer, as an EMA copy.
                self.register_buffer("mask", ODD.clone())
                self.register_buffer("rebound", torch.zeros(2), persistent=False)
                self.register_buffer("grows", torch.ones(1), persistent=False)
                self.register_buffer("lowest", torch.tensor([float("inf"), float("inf")]))
                self.register_buffer("huge", torch.tensor([2**62 + 1, -7]))
                self.register_buffer("flags", torch.zeros(2, dtype=torch.bool))

            def forward(self, x):
                self.average.data.fill_(1.0)
                self.grows = torch.ones(1 + RANK)
                self.rebound = self.rebound + 1
                self.lowest[0] = min(self.lowest[0], x.min())
                self.huge[0] += 2
                self.flags[0] = True
                extra = sum(p.abs().float().sum() for n, p in self.named_parameters() if "as_" in n)
                return self.second(self.norm(self.first(x))).sum(1, keepdim=True) + extra / 10

        model = Model()
        identities = [id(p) for p in model.parameters()]
        optimizer = torch.optim.SGD([p for p in model.parameters() if p is not model.average], lr=0.002)
        group = optimizer.param_groups[0]
        with paceline.Run(model, optimizer, regression(1600), batch_size=8, epochs=2) as run:
            start = model.first.weight.detach().clone()
            draws = (torch.rand(1).item(), __import__("numpy").random.rand(), __import__("random").random())
            for epoch in run.epochs():
                for x, y in epoch:
                    optimizer.zero_grad()
                    F.mse_loss(model(x), y).backward()
                    optimizer.step()
        assert len(model.grows) == 1 + RANK and group is optimizer.param_groups[0]
        del model.grows
        assert model.second.weight is model.first.weight
        assert identities == [id(p) for p in model.parameters()]
        report(run, model, start=start, draws=draws, odd=ODD)
    """)
    job = jobs.run(3, script).finish()

    results = job.results()
    assert_one_model(results)
    assert job.records("alert") == []
    assert all(torch.equal(result["start"], results[0]["start"]) for result in results.values())
    assert len({draw for result in results.values() for draw in result["draws"]}) == 9
    model, odd = results[0]["model"], results[0]["odd"].view(torch.int32)
    assert torch.equal(model["frozen"].view(torch.int32), odd)
    assert torch.equal(model["mask"].view(torch.int32), odd)
    assert all((model[name] != 1 / 64).all() for name in model if name.startswith("as_"))
    assert (
        model["average"].tolist() == pytest.approx([1] * 6, abs=1e-6) and model["rebound"].min() > 1
    )
    assert model["lowest"][0] < 0 and model["lowest"][1] == float("inf")
    assert model["huge"][0] > 2**62 + 1 and model["huge"][0] % 2 == 1 and model["huge"][1] == -7
    assert model["flags"].tolist() == [True, False]


def test_a_model_that_went_wrong_in_memory_is_repaired(jobs):
    script = jobs.script("""
        def flip_bits(run, epoch, model):
            if run.rank == 2 and claim("once"):
                run._runtime.replica.store._buckets[torch.float32].committed[-1] -= 1

        train_cells(400, 3, each_batch=flip_bits)
    """)
    job = jobs.run(3, script).finish()

    assert_one_model(job.results())
    assert [alert["rank"] for alert in job.records("alert", kind="diverged")] == [2]
