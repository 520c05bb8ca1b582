"""Real processes die, freeze and come back, and every sample is still trained once."""

import os
import signal
import time

import pytest

from support.checks import assert_exactly_once, finish
from support.jobs import wait_for

# Held, three workers would need minutes for this. Let go, they need a second.
HELD = "train_cells(3000, 2, batch_size=1, step_s=0, hold='go')"
SHORT_TIMEOUT = ("--heartbeat-timeout", "4")


def test_deaths_in_a_row_down_to_one_worker(jobs):
    job = jobs.run(4, jobs.script(HELD))
    job.wait_for_work(0, 1, 2, 3)
    os.kill(job.pid(0), signal.SIGKILL)  # The first primary.
    job.wait_for_work(1, 2, 3)
    os.kill(job.pid(1), signal.SIGKILL)  # The second.
    os.kill(job.pid(3), signal.SIGKILL)
    job.wait_for_record("alert", 3, kind="lost")
    job.wait_for_work(2)

    assert finish(jobs, job, [2])[2]["world_size"] == 1
    assert "warning: rank 0 on" in job.err


@pytest.mark.parametrize("signame", ["SIGKILL", "SIGSTOP"])
def test_a_fault_in_the_middle_of_an_exchange_and_another_while_regrouping(jobs, signame):
    script = jobs.script(f"""
        from paceline._exchange.groups import GlooGroup
        from paceline._exchange.rendezvous import LinkStore

        finished, wait = GlooGroup.finished, LinkStore.wait

        def strike_with_data_in_flight(group, work, within_s):
            if RANK == 1 and Path("strike").exists() and claim("first"):
                os.kill(os.getpid(), signal.{signame})
            return finished(group, work, within_s)

        def strike_once_announced(store, *arguments):
            if RANK == 2 and Path("first").exists():
                time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGKILL)
            return wait(store, *arguments)

        GlooGroup.finished, LinkStore.wait = strike_with_data_in_flight, strike_once_announced
        train_cells(3000, 2, batch_size=1, step_s=0, hold="go")
    """)
    job = jobs.run(4, *SHORT_TIMEOUT, script)
    job.wait_for_work(0, 1, 2, 3)
    jobs.touch("strike")
    job.wait_for_record("alert", 2, kind="lost")
    job.wait_for_work(0, 3)

    finish(jobs, job, [0, 3])
    assert all("while synchronising" in r["text"] for r in job.records("alert", rank=2))


def test_a_frozen_worker_is_evicted_and_comes_back_as_a_joiner(jobs):
    job = jobs.run(2, *SHORT_TIMEOUT, jobs.script(HELD))
    job.wait_for_work(0, 1)
    os.kill(job.pid(0), signal.SIGSTOP)
    assert "silent for 4 s" in job.wait_for_record("alert", kind="lost", rank=0)["text"]
    job.wait_for_work(1)
    os.kill(job.pid(0), signal.SIGCONT)
    job.wait_for_record("alert", kind="joined", rank=0)
    job.wait_for_work(0, 1)

    finish(jobs, job, [0, 1])


def test_a_worker_whose_loader_processes_outlive_it_is_seen_to_die(jobs):
    script = jobs.script("train_cells(3000, 1, step_s=0, hold='go', loader={'num_workers': 1})")
    job = jobs.run(2, "--heartbeat-timeout", "1000", script)
    job.wait_for_work(0, 1)
    os.kill(job.pid(1), signal.SIGKILL)
    job.wait_for_record("alert", kind="lost", rank=1)

    finish(jobs, job, [0])


def test_an_exception_on_one_worker_does_not_end_the_epoch(jobs):
    script = jobs.script("""
        train_cells(each_batch=lambda run, *_: run.rank == 1 and run.step > 30 and 1 / 0)
    """)
    job = jobs.run(2, script)

    finish(jobs, job, [0])
    assert job.err.count("Traceback") == 1
    assert "raised ZeroDivisionError: division by zero while training" in job.err


def test_a_worker_that_dies_before_training_is_not_waited_for(jobs):
    job = jobs.run(2, jobs.script("RANK == 0 and os._exit(3)\ntrain_cells(100)"))

    finish(jobs, job, [1])
    assert "rank 0 exited with status 3 before training began" in job.err


@pytest.mark.parametrize("where", ["each_batch", "after_epoch"])
def test_slow_is_not_dead(jobs, where):
    script = jobs.script(f"""
        def dawdle(run, epoch, model):
            if not run.is_primary and run.step > 20 and claim("dawdling"):
                time.sleep(7)
                wait_until("go")

        train_cells(400, 4, {where}=dawdle)
    """)
    job = jobs.run(2, "--heartbeat-timeout", "3", script)
    job.wait_for_record("epoch", 4)

    finish(jobs, job, [0, 1])
    assert job.records("alert") == []


def test_a_stuck_worker_is_evicted_with_its_stack(jobs):
    script = jobs.script("""
        def stuck_in_here(run, epoch, model):
            if run.rank == 1 and run.step > 20:
                time.sleep(600)

        train_cells(each_batch=stuck_in_here)
    """)
    job = jobs.run(2, "--stall-timeout", "4", script)

    finish(jobs, job, [0])
    assert (
        "rank 1 on" in job.err and "no progress for 4 s (stall_timeout) while training" in job.err
    )
    assert "in stuck_in_here\n    time.sleep(600)" in job.err


def test_the_last_worker_saves_even_when_it_is_stuck(jobs):
    script = jobs.script(
        "train_cells(each_batch=lambda run, *_: run.step > 20 and time.sleep(600))"
    )
    job = jobs.run(1, "--stall-timeout", "3", script).finish(status=1)

    assert job.records("checkpoint")[-1]["reason"] == "failure"
    assert_exactly_once(jobs.run(1, "--resume", jobs.script("train_cells()")).finish().results())


@pytest.mark.parametrize("stalls", [1, 99])
def test_a_stalled_exchange_is_retried_and_then_given_up(jobs, stalls):
    script = jobs.script(f"""
        from paceline._exchange.distributed import DistributedExchange
        from paceline._exchange.interface import Abandoned

        all_reduce, calls = DistributedExchange.all_reduce, []

        def hang(exchange, tensor):
            calls.append(1)
            if RANK == 1 and 4 < len(calls) <= 4 + {stalls}:
                while not exchange._superseded():
                    time.sleep(0.01)
                raise Abandoned
            all_reduce(exchange, tensor)

        DistributedExchange.all_reduce = hang
        train_cells()
    """)
    job = jobs.run(2, "--exchange-timeout", "3", script)

    if stalls == 1:
        finish(jobs, job, [0, 1])
        assert [alert["kind"] for alert in job.records("alert")] == ["stall"]
    else:
        job.finish(status=1)
        assert "error: an exchange of weights made no progress for 3 s on rank " in job.err
        assert job.records("checkpoint")[-1]["reason"] == "failure"


def test_max_restarts_respawns_the_dead_under_their_rank(jobs):
    job = jobs.run(2, "--max-restarts", "1", jobs.script(HELD))
    job.wait_for_work(0, 1)
    os.kill(job.pid(0), signal.SIGKILL)
    job.wait_for_record("alert", kind="joined", rank=0)
    job.wait_for_work(0, 1)
    os.kill(job.pid(1), signal.SIGKILL)
    job.wait_for_record("departed", 2)

    finish(jobs, job, [0])
    assert job.out.count("restarting") == 1


def test_sigterm_to_a_worker_commits_its_work_first(jobs):
    script = jobs.script("""
        def count(run, epoch, model):
            with open(f"batches-{run.rank}", "a") as file:
                file.write(".")

        train_cells(3000, 2, batch_size=1, step_s=0, hold="go", each_batch=count, max_lead=50)
    """)
    job = jobs.run(2, "--max-restarts", "1", script)
    job.wait_for_work(0, 1)
    os.kill(job.pid(0), signal.SIGTERM)
    job.wait_for_record("departed", cause="left")

    finish(jobs, job, [1])
    shares = [share for round_ in job.records("round") for share in round_["shares"]]
    committed = sum(share["samples"] for share in shares if share["rank"] == 0)
    assert committed == len((jobs.home / "batches-0").read_text())
    assert job.records("alert") == [] and "restarting" not in job.out


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_coordinator_is_replaced(jobs, signum):
    job = jobs.run(3, *SHORT_TIMEOUT, jobs.script(HELD))
    for restarts in (1, 2):
        job.wait_for_work(0, 1, 2)
        job.coordinators()[0].send_signal(signum)
        job.wait_for_record("alert", restarts, kind="coordinator")
    job.wait_for_work(0, 1, 2)

    finish(jobs, job, [0, 1, 2])
    assert "trained on 6,000 samples" in job.out


def test_the_coordinator_dies_when_a_commit_has_reached_only_one_worker(jobs):
    (jobs.home / "sitecustomize.py").write_text("""if True:
        import os, pathlib, sys
        if "paceline._transport.control.server" in sys.orig_argv:
            import asyncio.selector_events as events
            write = events._SelectorSocketTransport.write

            def write_and_die(transport, data):
                write(transport, data)
                if b"Commit" in data and b"apply" in data and pathlib.Path("strike").exists():
                    pathlib.Path("strike").unlink()
                    os._exit(9)

            events._SelectorSocketTransport.write = write_and_die
    """)
    job = jobs.run(3, jobs.script(HELD), more_path=jobs.home)
    job.wait_for_work(0, 1, 2)
    jobs.touch("strike")
    assert "exited with status 9" in job.wait_for_record("alert", kind="coordinator")["text"]
    job.wait_for_work(0, 1, 2)

    finish(jobs, job, [0, 1, 2])


def test_workers_save_and_fail_when_the_coordinator_stays_away(jobs):
    job = jobs.run(2, jobs.script(HELD))
    job.wait_for_work(0, 1)
    killed = set()
    while "the workers will save and stop" not in job.err:
        for process in job.coordinators():
            if process.pid not in killed:
                killed.add(process.pid)
                process.kill()
        assert job.process.poll() is None or "will save" in job.err

    job.finish(status=1)
    assert "could not reach the coordinator" in job.err and "to resume:" in job.err
    assert job.results() == {}
    assert len(list(job.folder.glob("checkpoints/*-failure"))) >= 1
    finish(jobs, jobs.run(1, "--resume", "train.py"), [0])


def test_nothing_outlives_a_killed_launcher(jobs):
    script = jobs.script(f"""
        import subprocess
        subprocess.Popen(["sleep", "600"])
        {HELD.replace(")", ", loader={'num_workers': 1})")}
    """)
    job = jobs.run(3, script)
    job.wait_for_work(0, 1, 2)
    os.kill(job.pid(2), signal.SIGSTOP)
    assert len(job.processes()) >= 12
    job.process.kill()

    wait_for(lambda: not job.processes(), "the descendants to end", patience_s=10)


def test_bad_numbers_are_rejected_and_the_worker_repaired(jobs):
    script = jobs.script("""
        model = Cells(2, 2000)
        model.extra = nn.Parameter(torch.ones(3))
        optimizers = [torch.optim.SGD([model.cells], lr=1.0), torch.optim.Adam([model.extra])]
        with paceline.Run(model, optimizers, range(2000), batch_size=4, epochs=2) as run:
            for epoch in run.epochs():
                for batch in epoch:
                    poison = run.rank == 1 and run.step > 50 and claim("once")
                    loss = model(epoch.index, batch) + model.extra.sum() * float("nan" if poison else 1)
                    loss.backward()
                    for optimizer in optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
                    run.log(loss=loss)
                    time.sleep(0.002)
        report(run, model, moment=optimizers[1].state[model.extra]["exp_avg"])
    """)
    job = jobs.run(2, script)

    results = finish(jobs, job, [0, 1])
    assert results[1]["model"]["extra"].isfinite().all() and results[1]["moment"].isfinite().all()
    assert [(alert["kind"], alert["rank"]) for alert in job.records("alert")] == [("rejected", 1)]
    assert "made extra NaN or infinite" in job.err and "nan" not in job.out


def test_bad_numbers_that_keep_coming_stop_the_run_with_a_good_model(jobs):
    script = jobs.script("""
        train_cells(each_batch=lambda run, epoch, model: epoch.index and model.cells.grad.div_(0))
    """)
    job = jobs.run(2, script).finish(status=1)

    assert "rounds had such numbers" in job.err
    assert job.records("checkpoint")[-1]["reason"] == "failure"
    finish(jobs, jobs.run(1, "--resume", jobs.script("train_cells()")), [0])


@pytest.mark.parametrize(
    ("flag", "value", "kills"), [("--min-workers", "3", 1), ("--max-failures", "0.4", 2)]
)
def test_crossing_a_limit_saves_and_stops(jobs, flag, value, kills):
    job = jobs.run(3, flag, value, jobs.script(HELD))
    for rank in range(kills):
        job.wait_for_work(*range(rank, 3))
        os.kill(job.pid(rank), signal.SIGKILL)
        job.wait_for_record("departed", rank + 1)

    job.finish(status=1)
    assert f"{flag[2:].replace('-', '_')} ({value})" in job.err
    assert job.records("checkpoint")[-1]["reason"] == "failure"
    assert job.results() == {}


def test_max_restarts_goes_on_from_the_checkpoint_when_everything_dies(jobs):
    script = jobs.script(HELD.replace(")", ", checkpoint_interval=1)"))
    job = jobs.run(1, "--max-restarts", "2", script)
    for deaths, victims in enumerate([list, job.coordinators], 1):
        job.wait_for_work(0)
        job.wait_for_record("checkpoint", len(job.records("checkpoint")) + 1)
        for pid in [*(process.pid for process in victims()), job.pid(0)]:
            os.kill(pid, signal.SIGKILL)
        job.wait_for_record("started", deaths + 1)

    finish(jobs, job, [0])
    assert job.out.count("resuming in epoch 1") == 2


def test_a_worker_that_freezes_while_the_coordinator_is_down_is_cleared_away(jobs):
    job = jobs.run(2, *SHORT_TIMEOUT, jobs.script(HELD))
    job.wait_for_work(0, 1)
    os.kill(job.pid(1), signal.SIGSTOP)
    job.coordinators()[0].kill()
    assert "did not come back" in job.wait_for_record("alert", kind="lost", rank=1)["text"]

    finish(jobs, job, [0])


def test_suspending_the_whole_job_is_no_stall(jobs):
    job = jobs.run(2, "--stall-timeout", "4", *SHORT_TIMEOUT, jobs.script(HELD))
    job.wait_for_work(0, 1)
    processes = job.processes()
    for process in processes:
        process.suspend()
    time.sleep(5)
    for process in processes:
        process.resume()
    job.wait_for_work(0, 1)

    finish(jobs, job, [0, 1])
    assert job.records("alert", kind="stall") == []
