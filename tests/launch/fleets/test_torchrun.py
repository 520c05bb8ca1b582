"""The real torchrun. Its store listens on every interface, so it runs on the lab's hosts."""

import os
import signal

import psutil
import pytest

from support.checks import assert_exactly_once

# torchrun's launcher, with torch's compiler left out as in the workers.
TORCHRUN = ("-c", "import kit; from torch.distributed.run import main; main()")
TOKEN = "the-users-own-token"


def test_one_node_trains_one_model_beside_the_scripts_own_process_group(jobs, lab):
    script = jobs.script(
        """
        from unittest import mock
        import psutil
        import torch.distributed as dist

        def look(run, epoch, model):
            if run.rank == 0:
                ours = psutil.Process().children(recursive=True)
                sockets = [each for process in ours for each in process.net_connections()]
                assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}

        torch._dynamo.trace_rules = mock.Mock()
        dist.init_process_group("gloo")
        train_cells(after_epoch=look, dashboard=0)
        assert (Path(os.environ["PACELINE_DIR"]) / "report.html").exists()
        ranks = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(ranks)
        assert ranks == 3
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        assert not any("paceline" in key for key in store.list_keys())
        dist.destroy_process_group()
        """
    )
    env = {"PACELINE_DIR": str(lab.folder), "GLOO_SOCKET_IFNAME": "lo"}
    job = lab.python(*TORCHRUN, "--nproc-per-node=2", script, env=env).finish()
    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())
    for line in ("2 workers, 2 epochs", "dashboard at", "trained on 1,200 samples"):
        assert job.out.count(line) == 1
    assert "paceline:" not in job.err
    assert list(lab.head.tmp.rglob("paceline-head*")) == []


def test_a_restart_goes_on_with_the_same_run_in_its_default_folder(jobs, lab):
    script = jobs.script(
        """
        def die_once(run, epoch, model):
            if run.rank == 0 and run.progress > 0.3 and claim("died"):
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and Path("died").exists():
                time.sleep(0.2)

        train_cells(each_batch=die_once, shares=[1, 1])
        """
    )
    options = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1")
    job = lab.python(*TORCHRUN, *options, script).finish()
    (job.folder,) = (jobs.home / "runs").iterdir()
    assert [ended["status"] for ended in job.records("ended")] == [143, 0]
    assert "resuming in epoch" in job.out
    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())


def test_a_restart_does_not_resume_a_folder_that_was_refused(jobs, lab):
    lab.folder.mkdir()
    (lab.folder / "run.json").write_text('{"format": 1}')
    script = jobs.script("train_cells()")
    env = {"PACELINE_DIR": str(lab.folder)}
    job = lab.python(*TORCHRUN, "--nproc-per-node=1", "--max-restarts=1", script, env=env)
    job.finish(1)
    assert job.err.count(f"paceline: error: {lab.folder} already holds a run") == 2
    assert "exitcode: 2" in job.err
    assert "UsageError" not in job.err


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_two_nodes_with_no_shared_run_folder_survive_a_death(jobs, lab, rendezvous):
    """With a static rendezvous only the one node starts again. With c10d all do."""
    script = jobs.script(
        """
        train_cells(samples=8000, epochs=1, step_s=0, hold="go")
        if "PACELINE_TOKEN" in os.environ:
            where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            address = torch.distributed.TCPStore(*where).get("paceline/job/head")
            assert json.loads(address)["secret"] is None
        """
    )
    machines = (first := lab.box(), lab.box())
    folder = first.home / "run"
    env = {"PACELINE_DIR": str(folder), "PACELINE_TOKEN": TOKEN if rendezvous == "c10d" else None}
    nodes = []
    for index, machine in enumerate(machines):
        options = [f"--node-rank={index}", f"--master-addr={first.name}"]
        if rendezvous == "c10d":
            options = ["--rdzv-backend=c10d", f"--rdzv-endpoint={first.address}", "--rdzv-id=job"]
            options += [f"--local-addr={machine.address}", f"--rdzv-conf=is_host={1 - index}"]
        options += ["--nnodes=2", "--max-restarts=1"]
        nodes.append(lab.python(*TORCHRUN, *options, script, on=machine, env=env, folder=folder))
    job = nodes[0]
    job.wait_for_work(0, 1)
    victim = 0 if rendezvous == "static" else 1
    os.kill(pid := job.pid(victim), signal.SIGKILL)
    job.wait_for(lambda: job.pid(victim) != pid and not psutil.pid_exists(pid), "a successor")
    job.wait_for_work(0, 1)
    jobs.touch("go")
    for node in nodes:
        node.finish()
    results = nodes[0].results() | nodes[1].results()
    assert list(results) == [0, 1]
    assert_exactly_once(results)
    statuses = [ended["status"] for ended in job.records("ended")]
    assert statuses == ([0] if rendezvous == "static" else [143, 0])
    assert {r["worker"]["host"] for r in job.records("entered")} == {"box1", "box2"}
    assert "paceline:" not in nodes[1].out
