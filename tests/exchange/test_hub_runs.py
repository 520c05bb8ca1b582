"""Runs on the hub, and joiners that come by address. All of it is on loopback."""

import contextlib
import json
import os
import re
import signal
import socket

import torch

from support.checks import assert_exactly_once, assert_one_model
from support.cli import paceline_command


def test_hub_and_gloo_give_the_same_model_on_a_fixed_schedule(jobs):
    script = jobs.script("""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
        model.wide = nn.Parameter(torch.ones(3, dtype=torch.float64))
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        with paceline.Run(model, optimizer, DataLoader(regression(360), 8), epochs=2) as run:
            for epoch in run.epochs():
                for x, y in epoch:
                    optimizer.zero_grad()
                    F.mse_loss(model(x) * model.wide.mean(), y).backward()
                    optimizer.step()
        report(run, model, before=before)
    """)
    results = {}
    for backend in ("hub", "gloo"):
        job = jobs.run(3, "--policy", "sync", "--backend", backend, script, folder=backend).finish()
        assert job.records("note", text=f"weights travel over {backend}")
        assert_one_model(job.results())
        results[backend] = job.results()[0]

    hub, gloo = results["hub"], results["gloo"]
    torch.testing.assert_close(hub["model"], gloo["model"], rtol=0, atol=1e-5)
    assert not any(torch.equal(hub["model"][n], hub["before"][n]) for n in ("0.weight", "wide"))


def test_a_run_on_the_hub_takes_joiners_by_address_and_outlasts_faults_and_strangers(
    jobs, capsys, monkeypatch
):
    script = jobs.script("""
        from paceline._exchange.hub import HubExchange

        stream = HubExchange._stream

        def strike_with_data_in_flight(exchange, header, data, step):
            for name in ("SIGKILL", "SIGSTOP"):
                if Path(f"{name}-{RANK}").exists() and step == 1 and claim(name):
                    exchange._socket.send(header + data[:1000])
                    os.kill(os.getpid(), getattr(signal, name))
                    header, data = b"", data[1000:]
            stream(exchange, header, data, step)

        HubExchange._stream = strike_with_data_in_flight
        train_cells(6000, 2, batch_size=1, step_s=0, hold="go")
    """)
    flags = ["--backend", "hub", "--listen", "127.0.0.1:0", "--heartbeat-timeout", 5]
    job = jobs.run(1, *flags, script)
    invitation = job.wait_for(
        lambda: re.search(r"join at (\S+), with (\S+)", job.out), "an address"
    )
    address, token_file = invitation.groups()
    assert (job.folder / "join-token").stat().st_mode & 0o077 == 0
    (jobs.home / "mailed").write_text((job.folder / "join-token").read_text(), "utf-16")
    joiners = jobs.paceline(
        "join", "--devices", "cpu,cpu", "--token-file", "mailed", address, script
    )

    host, _, port = address.partition(":")
    with contextlib.ExitStack() as strangers:
        for count in range(400):
            stranger = strangers.enter_context(socket.create_connection((host, int(port)), 60))
            if count % 100 == 0:
                stranger.sendall(os.urandom(3000))
        monkeypatch.setenv("PACELINE_TOKEN", "not the token of this run".replace(" ", "-"))
        assert paceline_command("join", "--devices", "cpu", address, script) == 1
        assert "wrong secret" in capsys.readouterr().err
        job.wait_for_work(0, 1, 2)
    assert paceline_command("status", "--json", "--token-file", token_file, address) == 0
    assert len(json.loads(capsys.readouterr().out)["members"]) == 3
    assert {alert["kind"] for alert in job.records("alert")} == {"refused", "joined"}

    jobs.touch("SIGSTOP-1")
    job.wait_for_record("departed", cause="silent")
    job.wait_for_work(0, 2)
    os.kill(job.pid(1), signal.SIGCONT)
    job.wait_for_work(0, 1, 2)
    job.coordinators()[0].kill()
    job.wait_for_record("alert", kind="coordinator")
    job.wait_for_work(0, 1, 2)
    jobs.touch("SIGKILL-0")  # From here on, no worker shares the coordinator's disk.
    job.wait_for_record("departed", cause="lost")
    jobs.touch("go")

    results = joiners.finish().results()
    job.finish()
    assert list(results) == [1, 2]
    assert_exactly_once(results)
    assert list(job.folder.glob("checkpoints/*-final")) and not (job.folder / "join-token").exists()
