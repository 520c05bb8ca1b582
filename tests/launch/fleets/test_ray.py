"""A real Ray. It looks for its address and for clouds, so it runs on the lab's closed network."""

import importlib.util
import os

import psutil
import pytest

from support.checks import assert_exactly_once
from support.jobs import wait_for


@pytest.fixture
def env(lab):
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("ray is not installed")
    # A lab host's /run is its own, and short enough for the paths of Ray's sockets.
    return {
        "RAY_TMPDIR": "/run",
        "RAY_ADDRESS": None,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
    }


def test_a_killed_actor_is_replaced_by_a_joiner(jobs, lab, env):
    script = jobs.script(
        """
        print("given", sys.argv[1:])
        train_cells(samples=8000, epochs=1, step_s=0, hold="go")
        """
    )
    flags = ("--ray", "local", "--workers", 2, "--max-restarts", 1, "--dir", lab.folder)
    job = lab.paceline("run", *flags, script, "two words", env=env)
    job.wait_for_work(0, 1)
    actor = psutil.Process(first := job.pid(1)).parent()
    assert "PacelineWorker" in actor.cmdline()[0]
    actor.kill()
    job.wait_for(lambda: job.pid(1) != first, "a successor")
    job.wait_for_work(0, 1)
    jobs.touch("go")
    job.finish()
    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())
    assert job.out.count("[head:1] given ['two words']") == 2
    assert "restarting rank 1" in job.out
    assert (lab.folder / "report.html").exists()


def test_on_a_cluster_no_worker_outlives_a_killed_launcher(jobs, lab, env):
    box, address = lab.box(), f"{lab.head.address}:6379"
    env |= {"RAY_AUTH_MODE": "disabled"}
    start = ("-m", "ray.scripts.scripts", "start", "--block")
    own = ("--head", "--num-cpus=0", "--include-dashboard=false")
    head = lab.python(*start, *own, f"--node-ip-address={lab.head.address}", env=env)
    own = (f"--address={address}", "--num-cpus=1", f"--node-ip-address={box.address}")
    node = lab.python(*start, *own, on=box, env=env)
    for each in (head, node):
        each.wait_for(lambda each=each: "Ray runtime started" in each.out, "Ray to start")
    script = jobs.script("train_cells(samples=8000, epochs=1, hold='go')")
    job = lab.paceline("run", "--ray", address, "--dir", lab.folder, script, env=env)
    job.wait_for_work(0)
    assert job.records("entered")[0]["worker"]["host"] == "box1"
    worker = psutil.Process(job.pid(0))
    ours = {worker, worker.parent(), *worker.parent().children()}
    job.process.kill()
    job.process.wait()
    wait_for(lambda: not job.processes() and not ours & set(box.processes()), "the last process")
