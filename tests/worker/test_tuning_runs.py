"""Async, compression, and a script's own outer optimizer and guard, across real processes."""

import os
import signal

import torch

from support.checks import assert_exactly_once, assert_one_model

# A simulated slow link, so that there is an exchange to train through.
SLOW_LINK = """
    from paceline._state.overlap import OverlapSnapshot
    from paceline._worker.exchanger import Exchanger

    reduce, reapply = Exchanger._reduce, OverlapSnapshot.reapply

    def slowly(*arguments):
        time.sleep(0.15)
        if RANK == 1 and Path("strike").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return reduce(*arguments)

    def noted(lead):
        Path(f"led-{RANK}").touch()
        reapply(lead)

    Exchanger._reduce, OverlapSnapshot.reapply = slowly, noted
"""


def test_async_trains_each_sample_once_through_deaths_in_an_exchange(jobs):
    script = jobs.script(f"""{SLOW_LINK}
    def check_the_module(run, epoch, model):
        torch.save(model.cells.detach(), f"epoch-{{epoch.index}}-{{RANK}}.pt")

    train_cells(2000, 2, batch_size=1, step_s=0.0005, processes=3, hold="go", after_epoch=check_the_module,
                loader=dict(num_workers=int(RANK == 0)), overhead_target=0.5, set_aside=False)
    """)
    job = jobs.run(3, "--policy", "async", "--compression", "int8", script)
    job.wait_for(lambda: len(list(jobs.home.glob("led-*"))) == 3, "an overlap on every worker")
    jobs.touch("strike")
    job.wait_for_record("alert", kind="lost")
    job.wait_for_work(0, 2)
    os.kill(job.coordinators()[0].pid, signal.SIGKILL)
    job.wait_for_record("alert", kind="coordinator")
    jobs.touch("go")

    assert_exactly_once(job.finish().results())
    assert torch.equal(*(torch.load(jobs.home / f"epoch-1-{rank}.pt") for rank in (0, 2)))
    assert not job.records("alert", kind="diverged")


def test_async_learns_with_buffers_a_schedule_accumulation_and_early_exits(jobs):
    script = jobs.script(f"""{SLOW_LINK}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * 600)
    options = dict(batch_size=8, accumulate=2, scheduler=scheduler, policy="async", blend=0.8,
                   compression="int8", backend="hub", overhead_target=0.5, set_aside=False)
    with paceline.Run(model, optimizer, regression(9600), epochs=3, **options) as run:
        for epoch in run.epochs():
            for x, y in epoch:
                loss = F.mse_loss(model(x), y)
                loss.backward()
                if epoch.should_step:
                    optimizer.step()
                    optimizer.zero_grad()
                run.log(loss=loss, one=1)
                time.sleep(0.002)
                if epoch.index == 1 and run._runtime.driver._strategy._window.overlaps:
                    break  # During an exchange.
            run.evaluate(lambda m, b: {{"val": F.mse_loss(m(b[0]), b[1])}}, regression(200))
    report(run, model, lr=scheduler.get_last_lr())
    """)
    job = jobs.run(2, script).finish()

    assert_one_model(results := job.results())
    assert [epoch.get("skipped", 0) > 0 for epoch in job.records("epoch")] == [False, True, False]
    assert results[0]["history"][-1]["val"] < 0.1 and results[0]["lr"] == results[1]["lr"]
    assert {epoch["one"] for epoch in results[0]["history"]} == {1}


def test_a_scripts_own_outer_optimizer_and_guard_survive_a_resume(jobs):
    script = jobs.script("""
        def counting(weights, change, state, workers):
            state.setdefault("rounds", torch.zeros_like(weights)).add_(1)
            with open(f"rounds-{RANK}", "a") as file:
                print(int(state["rounds"][0]), file=file)
            weights.add_(change * workers)

        def leave(run, epoch, model):
            if epoch.index == 0:
                run.stop()

        guards = ["halve", lambda drifts, window_s: 0.02]
        train_cells(400, processes=4, outer=counting, guards=guards, overhead_target=1e-4, after_epoch=leave)
    """)
    rounds = jobs.run(2, script).finish().records("round")
    second = jobs.run(2, "--resume", script).finish()

    assert_exactly_once(second.results())
    counts = list(map(int, (jobs.home / "rounds-1").read_text().split()))
    assert counts == sorted(set(counts)) and len(counts) > len(rounds)
    assert any("the script's guard" in each.get("reason", "") for each in rounds)
