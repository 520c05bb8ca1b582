"""Firewalls, tunnels and second networks, and what crosses the wire."""

import numpy

from support.checks import assert_exactly_once, assert_one_model
from support.jobs import wait_for

MODEL_BYTES = 2**19
ROUNDS = 10

# All weights are alike, and so are all their changes, which makes them easy to spot in a capture.
# The workers pause twice within the epoch, where no checkpoint is on its way.
UNIFORM = f"""
    model = nn.Linear({MODEL_BYTES // 4}, 1, bias=False)
    nn.init.constant_(model.weight, 1.2345678)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0123)
    with paceline.Run(model, optimizer, range(45), batch_size=1, epochs=1, policy="sync") as run:
        for epoch in run.epochs():
            for step, _ in enumerate(epoch):
                if step in (2, 2 + {ROUNDS}) and "pause" in sys.argv:
                    Path(f"paused-{{step}}-{{RANK}}").touch()
                    wait_until(f"go-{{step}}")
                optimizer.zero_grad()
                model.weight.sum().backward()
                optimizer.step()
    report(run, model)
"""


def shows_weights(capture):
    """Whether a number other than zero comes 16 times in a row."""
    data = numpy.fromfile(capture, numpy.uint8)
    repeats = (data[4:] == data[:-4]) & ((data[4:] | data[3:-1] | data[2:-2] | data[1:-3]) > 0)
    return b"\1" * 60 in repeats.tobytes()


def await_rounds_in(capture):
    wait_for(lambda: capture.stat().st_size > 2 * ROUNDS * MODEL_BYTES, "the capture")


def test_on_the_hub_a_host_uploads_one_model_a_round_and_none_in_clear(lab, jobs):
    box1, box2 = lab.box(), lab.box()
    box1.firewall(outgoing=[f"ip daddr {box.address} counter" for box in (lab.head, box2)])
    cluster = lab.cluster(lab.entry(box1, devices=["cpu", "cpu"]), box2)
    capture, counts = jobs.home / "hub.pcap", []

    with box1.capture(capture):
        job = lab.run(cluster, "--backend", "hub", jobs.script(UNIFORM), "pause")
        for step in (2, 2 + ROUNDS):
            paused = [jobs.home / f"paused-{step}-{rank}" for rank in range(3)]
            job.wait_for(lambda paused=paused: all(path.exists() for path in paused), "a pause")
            counts.append(box1.counted_bytes())
            jobs.touch(f"go-{step}")
        job.finish()
        await_rounds_in(capture)

    (to_head_before, _), (to_head, to_peer) = counts
    assert 1 <= (to_head - to_head_before) / (ROUNDS * MODEL_BYTES) < 1.5
    assert to_peer == 0
    assert not shows_weights(capture)
    assert list(job.results()) == [0, 1, 2]
    assert_one_model(job.results())


def test_launched_from_python_gloo_takes_the_named_interface_and_is_in_clear(lab, jobs):
    box1, box2 = lab.box(), lab.box()
    box1.firewall(incoming=[f"ip saddr {box2.address} drop"])
    jobs.script(UNIFORM)
    program = f"""
from paceline import Cluster, Host, launch
hosts = [Host(name, devices=["cpu"], interface="eth1") for name in ("box1", "box2")]
print("trained in", launch(Cluster(hosts), "train.py", dir={str(lab.folder)!r}, backend="gloo"))
"""
    capture = jobs.home / "gloo.pcap"

    with box1.capture(capture, interface="eth1"):
        job = lab.python("-c", program).finish()
        await_rounds_in(capture)

    assert f"trained in {lab.folder}\n" in job.out
    assert shows_weights(capture)
    assert list(job.results()) == [0, 1]
    assert_one_model(job.results())


def test_a_host_that_can_only_dial_out_turns_the_run_to_the_hub(lab, jobs):
    box1, box2 = lab.box(), lab.box()
    box2.dial_out_only()

    job = lab.run(lab.cluster(), jobs.script("train_cells(200)")).finish()

    assert (
        f"rank 0 on box1 ({box1.address}) cannot reach rank 1 on box2 ({box2.address}): no answer "
        "in 4 s. Weights go through the coordinator (backend hub)"
    ) in job.err
    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())


def test_gloo_by_request_fails_with_both_addresses(lab, jobs):
    box1, box2 = lab.box(), lab.box()
    box2.firewall(incoming=[f"ip saddr {box1.address} ct state new reject"])

    job = lab.run(lab.cluster(), "--backend", "gloo", jobs.script("train_cells(200)")).finish(1)

    assert f"box1 ({box1.address}) cannot reach rank 1 on box2 ({box2.address})" in job.err
    assert "or use backend hub" in job.err
    lab.assert_boxes_are_idle()


def test_a_tunnel_serves_a_host_that_can_reach_nothing(lab, jobs):
    box1, box2 = lab.box(), lab.box()
    box1.firewall(incoming=["tcp dport != 22 drop"], outgoing=["tcp sport != 22 drop"])
    with lab.ssh_config.open("a") as config:  # A forward of the user's, which fails.
        config.write("LocalForward /nowhere/notebook.sock localhost:8888\n")
    cluster = lab.cluster(lab.entry(box1, tunnel=True), box2)

    job = lab.run(cluster, jobs.script("train_cells(200)")).finish()

    assert job.records("note", text="weights travel over hub")
    assert not job.records("alert", kind="backend")
    assert list(job.results()) == [0, 1]
    assert_exactly_once(job.results())
    assert list(lab.folder.glob("checkpoints/*-final"))
    lab.assert_boxes_are_idle()
