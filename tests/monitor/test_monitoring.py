"""The monitor with real workers and a real terminal. The browser's side is in tests/browser."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request

import pytest
import torch

from paceline._monitor.sinks.log import LogReader

from support.cli import paceline_command
from support.jobs import SCRIPTS


def test_a_monitor_in_a_worker_reports_through_a_coordinator_that_is_replaced(jobs, capsys):
    script = jobs.script("""
        with paceline.Monitor(dashboard=0, rollup={"seen": "sum"}) as monitor:
            monitor.set_metadata({"note": "hello"})
            train_cells(
                hold="go",
                each_batch=lambda run, epoch, model: monitor.log(seen=4, rank=run.rank),
                after_epoch=lambda run, epoch, model: monitor.end_epoch({"val": epoch.index}),
            )
        monitor.export_csv(f"table-{RANK}.csv")
        assert [(each["seen"], each["val"]) for each in monitor.history] == [(600, 0), (600, 1)]
        assert not torch.cuda.is_initialized()
    """)
    job = jobs.run(2, script)
    url = job.wait_for(lambda: re.search(r"dashboard at (\S+)", job.out), "the dashboard")[1]
    job.wait_for_work(0, 1)
    listening = [
        p for p in job.processes() for c in p.net_connections() if f":{c.laddr.port}/" in url
    ]
    assert listening == job.coordinators()
    assert paceline_command("status", "--json", job.folder) == 0
    status = json.loads(capsys.readouterr().out)
    assert status["phase"] == "training" and 0 < status["progress"] < 1 and status["eta_s"] > 0
    assert [member["state"] for member in status["members"]] == ["present", "present"]

    job.coordinators()[0].kill()
    job.wait_for(lambda: job.out.count(f"dashboard at {url}") == 2, "the dashboard to be back")
    with urllib.request.urlopen(f"{url}events", timeout=60) as stream:
        first = json.loads(next(line for line in stream if line.startswith(b"data:"))[5:])
    assert ["note", "hello"] in first["parts"]["about"]["metadata"]
    jobs.touch("go")
    job.finish()

    summary = LogReader(job.folder).summary()
    curves = [summary.charts.curves[f"rank:{rank}"]["metric"]["rank"].buckets for rank in (0, 1)]
    assert [{bucket.mean for bucket in curve} for curve in curves] == [{0}, {1}]
    assert len(job.records("metadata", values={"note": "hello"})) == 1
    assert len(list(jobs.home.glob("table-*.csv"))) == 1
    assert '"phase":"completed"' in (job.folder / "report.html").read_text()


def test_a_run_that_is_stopped_at_once_still_leaves_its_report(jobs):
    script = jobs.script("""
        def hang(run, epoch, model):
            if run.step > 20:
                Path("stuck").touch()
                time.sleep(600)

        train_cells(each_batch=hang)
    """)
    job = jobs.run(1, script)
    job.wait_for((jobs.home / "stuck").exists, "the script to hang")
    job.coordinators()[0].suspend()
    job.process.send_signal(signal.SIGINT)
    job.wait_for(lambda: "Ctrl-C again" in job.err, "the first signal to be heard")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)

    assert '"phase":"interrupted"' in (job.folder / "report.html").read_text()


def test_a_terminal_gets_a_bar_that_leaves_no_trace_among_the_lines(jobs):
    script = jobs.script("""
        monitor = paceline.Monitor(epochs=2, steps_per_epoch=6)
        for epoch in range(2):
            for step in range(6):
                monitor.log(loss=1.0)
                time.sleep(0.06)
                print("own", "line")
            monitor.end_epoch()
    """)
    ours, theirs = pty.openpty()
    path = os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "TERM": "xterm"}
    subprocess.run([sys.executable, script], stdout=theirs, env=environment, check=True)
    written = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)

    assert re.search(r"epoch 2/2  \[#+-+\] +\d+%  ETA \S+  loss=1.0000", written)
    left = [line.rpartition("\r\x1b[K")[2].partition("  [")[0] for line in written.split("\r\n")]
    assert left[:14] == [
        line for n in (1, 2) for line in [*["own line"] * 6, f"epoch {n}/2  loss=1.0000"]
    ]
    assert left[14].startswith("trained for 2 epochs")


def test_under_torchrun_only_rank_0_prints_serves_and_saves(jobs):
    script = jobs.script("""
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
        with paceline.Monitor(epochs=2, dashboard=0) as monitor:
            monitor.watch(model, torch.ones(1, 2))
            monitor.tag(model.module[1], "act")
            for _ in range(2):
                model(torch.ones(4, 2)).sum().backward()
                monitor.log(rank=rank)
                monitor.end_epoch()
        monitor.export_csv(f"table-{rank}.csv")
        assert [epoch["rank"] for epoch in monitor.history] == [rank, rank]
        torch.distributed.destroy_process_group()
    """)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = jobs.start(sys.executable, "-m", *torchrun, "--nproc-per-node=2", script).finish()

    assert [line.split()[0] for line in job.out.splitlines()] == [
        *("paceline:", "epoch", "epoch", "trained")
    ]
    assert job.out.count("rank=0.0000") == job.out.count("act/mean=") == 2
    assert [path.name for path in jobs.home.glob("table-*")] == ["table-0.csv"]
    (folder,) = jobs.home.glob("runs/*")
    assert LogReader(folder).summary().model and (folder / "report.html").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_figures_are_the_workers_own_and_monitoring_starts_no_cuda(jobs):
    script = jobs.script("""
        with paceline.Monitor(dir="plain", rollup={"top": "max", "end": "last"}) as monitor:
            monitor.watch(nn.Linear(1, 1), torch.ones(1, 1))
            monitor.end_epoch()
            assert not torch.cuda.is_initialized()
            block = torch.ones(2**28, device="cuda")
            for step in range(150):
                value = block[0] * step
                monitor.log(mean=value, top=-value, end=value)
                time.sleep(0.01)
            monitor.end_epoch()
        assert monitor.history[1] == {"mean": 74.5, "top": 0, "end": 149}
    """)
    first, second, _ = jobs.alone(script).finish().out.splitlines()
    assert "VRAM" not in first and re.search(r"VRAM 1\.0/\d+\.\d GiB  GPU \d+%", second)

    script = jobs.script("train_cells(2000, 1)")
    job = jobs.paceline("run", "--devices", "cuda:0,cpu", "--dir", "run", script).finish()
    on_gpu, on_cpu = (LogReader(job.folder).summary().workers.by_rank[rank] for rank in (0, 1))
    assert on_gpu.hardware.driver and on_gpu.resources.vram_alloc > 0
    assert on_gpu.resources.gpu_pct is not None and on_gpu.resources.vram_spill == 0
    assert on_cpu.hardware.gpu is on_cpu.resources.gpu_pct is on_cpu.resources.vram_alloc is None
