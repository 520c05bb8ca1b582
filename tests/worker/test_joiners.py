"""Workers that `paceline join` adds to a live run."""

import os
import signal

import pytest

from support.checks import assert_exactly_once, finish

# Held, three workers would need minutes for this. Let go, they need a second.
HELD = "train_cells(3000, 2, batch_size=1, step_s=0, hold='go')"
SHORT_TIMEOUT = ("--heartbeat-timeout", "4")


def test_joiners_get_everything_and_enter_the_present_epoch(jobs):
    script = jobs.script("""
        model = Cells(2, 3000)
        model.late = nn.Parameter(torch.ones(2), requires_grad=False)
        optimizer = torch.optim.SGD([model.cells], lr=1.0)
        adam = torch.optim.Adam([model.late])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        notes, first = {}, None
        with paceline.Run(model, [optimizer, adam], range(3000), batch_size=1, epochs=2,
                          scheduler=scheduler, state={"notes": notes}) as run:
            if run.rank == 0:
                notes["from"] = "rank 0"
                model.late.requires_grad_(True)
            for epoch in run.epochs():
                for batch in epoch:
                    first = first or dict(
                        epoch=epoch.index, step=run.step, lr=optimizer.param_groups[0]["lr"],
                        notes=dict(notes), unfrozen=model.late.requires_grad,
                        adam=float(adam.state[model.late].get("step", 0)))
                    (model(epoch.index, batch) + model.late.sum()).backward()
                    for each in (optimizer, adam):
                        each.step()
                        each.zero_grad()
                    Path("go").exists() or time.sleep(0.05)
        report(run, model, first=first)
    """)
    job = jobs.run(1, script)
    job.wait_for_work(0)
    seen = len(job.records("round"))
    joiner = jobs.paceline("join", "--devices", "cpu,cpu", "run", script)
    job.wait_for_work(0, 1, 2)
    jobs.touch("go")

    results = job.finish().results() | joiner.finish().results()
    assert list(results) == [0, 1, 2]
    assert_exactly_once(results)
    for rank in (1, 2):
        first = results[rank]["first"]
        assert first["epoch"] == 0 and first["step"] > 0 and first["adam"] > 0
        assert first["lr"] == pytest.approx(0.9999 ** first["step"])
        assert first["notes"] == {"from": "rank 0"} and first["unfrozen"]
    assert len(job.records("round")[seen]["shares"]) == 1, "the run waited for them to start"


def test_a_joiner_with_another_job_is_refused_and_a_joiner_can_leave(jobs):
    job = jobs.run(1, jobs.script(HELD))
    job.wait_for_work(0)
    other = jobs.script("train_cells(3000, 2, batch_size=1, seed=5)", "other.py")
    refused = jobs.paceline("join", "--devices", "cpu", "run", other)
    joiner = jobs.paceline("join", "--devices", "cpu", "run", "train.py")

    assert "seed=5, where rank 0" in refused.finish(status=2).err
    rank = job.wait_for_record("alert", kind="joined")["rank"]
    job.wait_for_work(rank)
    joiner.process.send_signal(signal.SIGINT)
    joiner.finish(status=130)
    finish(jobs, job, [0])
    assert job.records("alert", kind="lost") == []


def test_join_kills_its_frozen_worker_after_the_run_and_spares_the_one_that_finished(jobs):
    epilogue = "import os, time\nwhile os.path.exists('linger'): time.sleep(0.05)"
    job = jobs.run(1, *SHORT_TIMEOUT, jobs.script(HELD))
    job.wait_for_work(0)
    jobs.touch("linger")
    script = jobs.script(f"{HELD}\n{epilogue}", "lingers.py")
    joiner = jobs.paceline("join", "--devices", "cpu,cpu", "run", script)
    job.wait_for_work(1, 2)
    os.kill(job.pid(1), signal.SIGSTOP)
    jobs.touch("go")

    job.finish()
    joiner.wait_for(lambda: "ended without rank 1" in joiner.err, "the frozen worker's end")
    (jobs.home / "linger").unlink()
    assert "rank 2" not in joiner.finish().err
    assert_exactly_once(job.results() | joiner.results())
